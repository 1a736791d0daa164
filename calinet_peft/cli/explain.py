"""`calinet explain`."""

from typing import Annotated

from typer import Argument, Option

from calinet_peft.cli.app import app, library
from calinet_peft.cli.options import Device, Dtype, Json, Overwrite, Quiet, Seed, Templates
from calinet_peft.cli.outputs import Html, Outputs
from calinet_peft.cli.table_options import Columns, Sheet, Split, Subject, read_table, read_wordings


@app.command(short_help="Show what an adapter's slots hold.")
def explain(
    adapter: Annotated[str, Argument(metavar="ADAPTER", help="An adapter's folder or Hub name, or a plain model.")],
    facts: Annotated[
        str | None, Argument(metavar="FACTS", help="The facts to run. By default, those that the adapter lists.")
    ] = None,
    prompt: Annotated[
        str | None, Option(help="Show this prompt's top tokens layer by layer. Write [Y] for a blank.")
    ] = None,
    value: Annotated[
        list[str] | None,
        Option(metavar="LAYER:NEURON", help="Show one of the model's own values, such as 5:120; repeat for more."),
    ] = None,
    meanings: Annotated[
        bool, Option("--meanings", help="Count the values that mean people, places and so on. Downloads a model.")
    ] = False,
    ner_model: Annotated[
        str | None, Option(metavar="MODEL", help="Count meanings with this model in place of dslim/bert-base-NER.")
    ] = None,
    top: Annotated[int, Option(min=1, max=30, help="How many tokens to show.")] = 10,
    templates: Templates = None,
    subject: Subject = None,
    columns: Columns = None,
    sheet: Sheet = None,
    split: Split = None,
    json_file: Json = None,
    html: Html = None,
    overwrite: Overwrite = False,
    seed: Seed = 0,
    device: Device = None,
    dtype: Dtype = None,
    quiet: Quiet = False,
) -> None:
    """Show each slot's value as tokens, the facts that fire it, and how a prompt's answer forms."""
    outputs = Outputs(json_file, html, inputs=(adapter, facts, templates))
    outputs.check(overwrite)
    wordings = read_wordings(templates)
    rows = read_table(facts, subject, columns, sheet, split, wordings)
    asked = {"prompt": prompt, "values": value or (), "meanings": meanings, "ner_model": ner_model, "top": top}
    running = {"seed": seed, "device": device, "dtype": dtype, "progress": not quiet}
    result = library(quiet).explain(adapter, rows, templates=wordings, **asked, **running)
    print(result, flush=True)
    outputs.save(result, overwrite)
