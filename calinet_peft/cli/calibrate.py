"""The commands that find, correct and check facts: `assess`, `calibrate`, `evaluate` and `test`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from calinet_peft.api.choices import Contrast, RecipeName, Selection, Stack
from calinet_peft.cli.app import app, runner
from calinet_peft.cli.options import (
    Base,
    BaseEndpoint,
    Device,
    Dtype,
    Endpoint,
    Facts,
    Json,
    Keep,
    Model,
    Overwrite,
    Quiet,
    ReplyTokens,
    Seed,
    Templates,
)
from calinet_peft.cli.outputs import Csv, Html
from calinet_peft.cli.table_options import Columns, Sheet, Split, Subject, read_beside, read_table, read_wordings
from calinet_peft.facts.readers.cases import read_cases
from calinet_peft.report.text import printable
from calinet_peft.storage import check_folder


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
    test: Annotated[
        Path | None, Option(metavar="CASES", help="Your own tests, to run on the result. A failure exits with 1.")
    ] = None,
    write_tests: Annotated[
        Path | None, Option(metavar="FILE", help="Also save the run's own checks as tests, in .jsonl or .csv.")
    ] = None,
    recipe: Annotated[
        RecipeName,
        Option(help="Fact slots, or the paper's recipe, which protects nothing. Options for its slots choose it too."),
    ] = "auto",
    derive: Annotated[
        bool | None,
        Option(
            "--derive/--no-derive",
            help="Also teach surnames, yes or no, the reverse, an overview and two steps, as is the default.",
        ),
    ] = None,
    abstain: Annotated[
        bool | None,
        Option(
            "--abstain/--no-abstain",
            help="Make a chat model admit that it does not know whatever else is asked about the table's new subjects.",
        ),
    ] = None,
    select: Annotated[
        Selection | None,
        Option(help="Calibrate facts that fail CKA or are not said, or, like the paper, those that fail CKA."),
    ] = None,
    mask_subject: Annotated[
        bool | None,
        Option(
            "--mask-subject/--no-mask-subject", help="In the paper's recipe, teach the subject from the object too."
        ),
    ] = None,
    slots: Annotated[
        int | None, Option(min=1, help="The paper's slots for each FFN. By default, chosen from the facts.")
    ] = None,
    layer: Annotated[
        list[int] | None, Option(help="A layer for the paper's slots; repeat for more. By default, the last.")
    ] = None,
    stack: Annotated[Stack | None, Option(help="The stack of --layer in a seq2seq model.")] = None,
    activation: Annotated[
        str | None, Option(help="Of the paper's slots. By default the FFN's own, or gelu with --recipe paper.")
    ] = None,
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
    check_memory: Annotated[bool, Option(help="Stop early if the model or its training would not fit.")] = True,
    quiet: Quiet = False,
) -> None:
    """Assess the facts, train slots for the wrong ones, save and verify them. Given an adapter, add to it."""
    check_folder(output, overwrite)
    inputs = (model, facts, templates, keep, withdraw, test)
    files = {"html": html, "csv": csv, "tests": write_tests}
    run = runner(json_file, overwrite, device, dtype, quiet, **files, inputs=inputs, folder=output)
    choices = {"recipe": recipe, "select": select, "mask_subject": mask_subject, "seed": seed}
    choices |= {"derive": derive, "abstain": abstain}
    placement = {"num_slots": slots, "layers": layer or None, "stack": stack, "activation": activation}
    wordings = read_wordings(templates)
    rows = read_table(facts, subject, columns, sheet, split, wordings)
    tables = {"keep": read_beside(keep, "--keep", wordings), "withdraw": read_beside(withdraw, "--withdraw", wordings)}
    options = {
        "templates": wordings,
        "test": None if test is None else read_cases(test),
        **tables,
        **choices,
        **placement,
    }
    result = run("calibrate", model, rows, output=output, overwrite=overwrite, check_memory=check_memory, **options)
    if not quiet:
        print(f"Saved the adapter and its report in {printable(str(output))}", file=sys.stderr)
    if result.tests is not None and not result.tests.passed:
        raise Exit(1)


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


@app.command("test", short_help="Run your own tests on a model or an adapter.")
def run_tests(
    model: Model,
    cases: Annotated[
        str,
        Argument(
            metavar="CASES",
            help="A table with prompt or messages, and says, never_says or unchanged; - for standard input.",
        ),
    ],
    base: Base = None,
    max_tokens: ReplyTokens = 256,
    endpoint: Endpoint = None,
    base_endpoint: BaseEndpoint = None,
    sheet: Sheet = None,
    split: Split = None,
    json_file: Json = None,
    html: Html = None,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Also save the result as JUnit XML.")] = None,
    overwrite: Overwrite = False,
    seed: Seed = 0,
    device: Device = None,
    dtype: Dtype = None,
    quiet: Quiet = False,
) -> None:
    """Print each failure with its reply. Exit with 0 if all tests pass, 1 if any fails, and 2 on bad input."""
    run = runner(json_file, overwrite, device, dtype, quiet, html=html, junit=junit, inputs=(model, cases, base))
    served = {"endpoint": endpoint, "base_endpoint": base_endpoint}
    if not run("test", model, read_cases(cases, sheet, split), base=base, max_tokens=max_tokens, **served).passed:
        raise Exit(1)
