"""The commands. Each checks its outputs first, and imports torch only once it needs a model."""

import json
import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from calinet_peft.cli.app import app, runner
from calinet_peft.cli.options import Device, Dtype, Facts, Json, Keep, Model, Overwrite, Quiet, Seed, Templates
from calinet_peft.cli.report_options import Csv, Html, Outputs
from calinet_peft.cli.table_options import Columns, Sheet, Split, Subject, read_beside, read_table
from calinet_peft.facts.review import warn_of_conflicts
from calinet_peft.facts.template_files import read_templates
from calinet_peft.report.text import printable
from calinet_peft.storage import check_folder, write_json


@app.command("facts", short_help="Print the facts of a table as they are read.")
def facts_command(
    facts: Facts,
    templates: Annotated[
        Path | None, Option(metavar="FILE", help="Also check these wordings, and heed what they mark as many.")
    ] = None,
    subject: Subject = None,
    columns: Columns = None,
    sheet: Sheet = None,
    split: Split = None,
    json_file: Json = None,
    overwrite: Overwrite = False,
    seed: Seed = 0,
) -> None:
    """Print the facts as read, in JSON Lines. Loads no model."""
    Outputs(json_file, inputs=(facts, templates)).check(overwrite)
    table = read_table(facts, subject, columns, sheet, split)
    warn_of_conflicts(table, None if templates is None else read_templates(templates))
    rows = [fact.to_dict() for fact in table]
    if json_file:
        write_json(json_file, {"facts": rows}, overwrite)
    for row in rows:
        line = json.dumps(row, ensure_ascii=False)
        print(line if line.isprintable() or printable(line) == line else json.dumps(row))


@app.command(short_help="Find the facts that a model has wrong.")
def assess(
    model: Model,
    facts: Facts,
    templates: Templates = None,
    first_token: Annotated[
        bool, Option("--first-token", help="Score only the answer's first token, as the paper's authors did.")
    ] = False,
    contrast: Annotated[
        Literal["relation", "object"], Option(help="What CKA replaces to make a wrong statement.")
    ] = "relation",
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
    rows = read_table(facts, subject, columns, sheet, split)
    run("assess", model, rows, templates=templates, first_token=first_token, contrast=contrast)


@app.command(short_help="Correct them with an adapter, and verify it.")
def calibrate(
    model: Model,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="Where to save the adapter and its report.")],
    facts: Annotated[
        str | None,
        Argument(metavar="FACTS", help="The table to teach; - for standard input. Optional with --withdraw."),
    ] = None,
    templates: Templates = None,
    keep: Keep = None,
    withdraw: Annotated[
        Path | None, Option(metavar="FILE", help="Facts to take out of the adapter, laid out like FACTS.")
    ] = None,
    recipe: Annotated[
        Literal["auto", "subject", "answer", "paper"],
        Option(help="Both kinds of slot as the facts need them, one kind alone, or the paper's plain recipe."),
    ] = "auto",
    quick: Annotated[bool, Option("--quick", help="Spend less work on leaving other answers alone.")] = False,
    select: Annotated[
        Literal["failing", "cka"] | None,
        Option(help="Calibrate facts that fail CKA or are not said, or, like the paper, those that fail CKA."),
    ] = None,
    mask_subject: Annotated[
        bool | None,
        Option("--mask-subject/--no-mask-subject", help="Also teach the subject from the object, as the paper does."),
    ] = None,
    slots: Annotated[
        int | None, Option(min=1, help="Answer slots for each FFN. By default, chosen from the facts.")
    ] = None,
    layer: Annotated[
        list[int] | None, Option(help="A layer to put slots in; repeat for more. By default, chosen from the model.")
    ] = None,
    stack: Annotated[
        Literal["encoder", "decoder"] | None, Option(help="The stack of --layer in a seq2seq model.")
    ] = None,
    activation: Annotated[str | None, Option(help="Such as the paper's gelu. By default, the FFN's own.")] = None,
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
    """Assess the facts, train slots for the wrong ones, save and verify them. Given an adapter, add to it."""
    check_folder(output, overwrite)
    inputs = (model, facts, templates, keep, withdraw)
    run = runner(json_file, overwrite, device, dtype, quiet, html=html, csv=csv, inputs=inputs, folder=output)
    choices = {"recipe": recipe, "quick": quick, "select": select, "mask_subject": mask_subject, "seed": seed}
    placement = {"num_slots": slots, "layers": layer or None, "stack": stack, "activation": activation}
    rows = read_table(facts, subject, columns, sheet, split)
    tables = {"keep": read_beside(keep, "--keep"), "withdraw": read_beside(withdraw, "--withdraw")}
    options = {"templates": templates, **tables, **choices, **placement}
    run("calibrate", model, rows, output=output, overwrite=overwrite, **options)
    if not quiet:
        print(f"Saved the adapter and its report in {printable(str(output))}", file=sys.stderr)


@app.command(short_help="Measure a model or an adapter on some facts.")
def evaluate(
    model: Model,
    facts: Facts,
    templates: Annotated[
        Path | None, Option(metavar="FILE", help="A table of wordings to test in, in place of the built-in ones.")
    ] = None,
    keep: Keep = None,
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
    rows = read_table(facts, subject, columns, sheet, split)
    run("evaluate", model, rows, templates=templates, keep=read_beside(keep, "--keep"), seed=seed)


@app.command(short_help="Ask a model, with and without its adapter.")
def ask(
    model: Model,
    prompt: Annotated[
        str, Argument(metavar="PROMPT", help="A sentence with [Y] for the blank, a sentence start, or a question.")
    ],
    max_tokens: Annotated[int, Option(min=1, help="The longest answer to allow for.")] = 12,
    json_file: Json = None,
    overwrite: Overwrite = False,
    seed: Seed = 0,
    device: Device = None,
    dtype: Dtype = None,
    quiet: Quiet = False,
) -> None:
    """Print the model's answer, with and without its adapter."""
    run = runner(json_file, overwrite, device, dtype, quiet, inputs=(model,))
    run("ask", model, prompt, max_tokens=max_tokens)
