"""`calinet evaluate`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from calinet_peft.cli.app import app, runner
from calinet_peft.cli.options import Device, Dtype, Endpoint, Facts, Json, Keep, Model, Overwrite, Quiet, Seed
from calinet_peft.cli.outputs import Csv, Html
from calinet_peft.cli.table_options import Columns, Sheet, Split, Subject, read_beside, read_table, read_wordings


@app.command(short_help="Measure a model or an adapter on some facts.")
def evaluate(
    model: Model,
    facts: Facts,
    templates: Annotated[
        Path | None, Option(metavar="FILE", help="A table of wordings to test in, in place of the built-in ones.")
    ] = None,
    keep: Keep = None,
    endpoint: Endpoint = None,
    subject: Subject = None,
    columns: Columns = None,
    sheet: Sheet = None,
    split: Split = None,
    json_file: Json = None,
    html: Html = None,
    csv: Csv = None,
    overwrite: Overwrite = False,
    seed: Seed = 0,
    device: Device = None,
    dtype: Dtype = None,
    quiet: Quiet = False,
) -> None:
    """Measure exact match, F1, false rate and perplexities; for an adapter, beside its base model's."""
    run = runner(json_file, overwrite, device, dtype, quiet, html=html, csv=csv, inputs=(model, facts, templates, keep))
    wordings = read_wordings(templates)
    rows = read_table(facts, subject, columns, sheet, split, wordings)
    kept = read_beside(keep, "--keep", wordings)
    run("evaluate", model, rows, templates=wordings, keep=kept, seed=seed, endpoint=endpoint)
