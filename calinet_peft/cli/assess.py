"""`calinet assess`."""

from typing import Annotated

from typer import Option

from calinet_peft.api.choices import Contrast
from calinet_peft.cli.app import app, runner
from calinet_peft.cli.options import Device, Dtype, Facts, Json, Model, Overwrite, Quiet, Seed, Templates
from calinet_peft.cli.outputs import Csv, Html
from calinet_peft.cli.table_options import Columns, Sheet, Split, Subject, read_table, read_wordings


@app.command(short_help="Find the facts that a model has wrong.")
def assess(
    model: Model,
    facts: Facts,
    templates: Templates = None,
    first_token: Annotated[
        bool, Option("--first-token", help="Score only the answer's first token, as the paper's authors did.")
    ] = False,
    contrast: Annotated[Contrast, Option(help="What CKA replaces to make a wrong statement.")] = "relation",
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
    """Score each fact by CKA and by rank, and show the model's own answer."""
    run = runner(json_file, overwrite, device, dtype, quiet, html=html, csv=csv, inputs=(model, facts, templates))
    wordings = read_wordings(templates)
    rows = read_table(facts, subject, columns, sheet, split, wordings)
    run("assess", model, rows, templates=wordings, first_token=first_token, contrast=contrast)
