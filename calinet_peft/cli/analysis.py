"""The commands of the two papers' studies: `explain`, `probe` and `prune`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from calinet_peft.analysis.probes.items import TASKS, task_name
from calinet_peft.analysis.probes.models import list_models
from calinet_peft.analysis.probes.reading import read_sets
from calinet_peft.analysis.pruning.amounts import SWEEP, checked_amount, checked_amounts
from calinet_peft.cli.app import app, library, runner
from calinet_peft.cli.options import Device, Dtype, Json, Model, Overwrite, Quiet, Seed, Templates
from calinet_peft.cli.outputs import Html, Outputs
from calinet_peft.cli.table_options import Columns, Sheet, Split, Subject, read_table, read_wordings
from calinet_peft.errors import CaliNetError
from calinet_peft.export.model_folder import ModelFolder
from calinet_peft.report.plots import plot_format

Data = Annotated[
    list[str] | None,
    Option(
        metavar="PATH",
        help="A set's file, folder or hf://datasets/OWNER/NAME, or a folder with a subfolder for each task. "
        "Repeat as TASK=PATH to give each task its own. By default, a small built-in sample.",
    ),
]
Limit = Annotated[int | None, Option(min=1, help="Draw at most this many items from each subset.")]
Vocabulary = Annotated[
    str | None,
    Option(metavar="FILE", help="For lama, rank only these words, one on each line; or 'answers' for the set's own."),
]
Plot = Annotated[Path | None, Option(metavar="FILE", help="Also save a plot, as .svg, .png or .pdf.")]


_TASKS = ("lama", "cats", "blimp")


def sources_of(data: list[str] | None) -> dict[str, str] | None:
    """Each task's path. One that names no task serves those that have none of their own."""
    paths: dict[str, str] = {}
    for value in data or ():
        name, marked, path = value.partition("=")
        name, path = (task_name(name), path) if marked and task_name(name) in TASKS else ("", value)
        if name in paths:
            raise CaliNetError(f"--data is given twice{name and ' for '}{name}. Give each task its own, as TASK=PATH.")
        paths[name] = path
    common = dict.fromkeys(TASKS, paths.pop("")) if "" in paths else {}
    return common | paths or None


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
    outputs.show(result, overwrite)


@app.command(short_help="Measure what models know of facts, commonsense and grammar.")
def probe(
    models: Annotated[
        list[str],
        Argument(
            metavar="MODEL...",
            help="Hub names or NAME@REVISION, model folders, adapters, or folders of checkpoint-N subfolders.",
        ),
    ],
    task: Annotated[list[str], Option(metavar="NAME", help=f"One of {', '.join(TASKS)}; repeat for more.")],
    data: Data = None,
    limit: Limit = None,
    vocabulary: Vocabulary = None,
    tokenizer: Annotated[
        str | None, Option(metavar="MODEL", help="Whose tokenizer to use, for checkpoints that were saved without.")
    ] = None,
    json_file: Json = None,
    plot: Plot = None,
    overwrite: Overwrite = False,
    seed: Seed = 0,
    device: Device = None,
    dtype: Dtype = None,
    quiet: Quiet = False,
) -> None:
    """Score each model on LAMA, CATs, BLiMP, SWAG, HellaSwag or PEP-3K, by subset and with confidence intervals."""
    if plot:
        plot_format(plot)
    probed_models, sets = list_models(models), read_sets(task, sources_of(data), limit, seed, vocabulary)
    inputs = [*(probed.model for probed in probed_models), tokenizer, *(file for each in sets for file in each.files)]
    outputs = Outputs(json_file, plot=plot, inputs=inputs)
    outputs.check(overwrite)
    library(quiet)
    from calinet_peft.api.probing import probe_sets

    result = probe_sets(probed_models, sets, tokenizer, device, dtype, progress=not quiet)
    outputs.show(result, overwrite)


@app.command(short_help="Set a model's smallest weights to zero, or see what that costs.")
def prune(
    model: Model,
    amount: Annotated[
        list[float] | None,
        Option(metavar="SHARE", help="The share of the weights to prune, such as 0.2. With --sweep, repeat for more."),
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="DIR", help="Where to save the pruned model.")
    ] = None,
    per_layer: Annotated[bool, Option("--per-layer", help="Prune that share of each layer.")] = False,
    sweep: Annotated[
        bool, Option("--sweep", help="Save no model, but probe it at each amount: by default 10, 20, 30 and 40%.")
    ] = False,
    task: Annotated[
        list[str] | None,
        Option(metavar="NAME", help=f"What to probe; repeat for more. By default {', '.join(_TASKS)}."),
    ] = None,
    data: Data = None,
    limit: Limit = None,
    vocabulary: Vocabulary = None,
    plot: Plot = None,
    json_file: Json = None,
    overwrite: Overwrite = False,
    seed: Seed = 0,
    device: Device = None,
    dtype: Dtype = None,
    quiet: Quiet = False,
) -> None:
    """Set the smallest weights of a model's fully connected layers to zero, and save it; or see what that costs.

    --task, --data, --limit, --vocabulary and --plot are for a sweep, and work as in `calinet probe`.
    """
    if not sweep:
        for flag, value in {"task": task, "data": data, "limit": limit, "vocabulary": vocabulary, "plot": plot}.items():
            if value:
                raise CaliNetError(f"--{flag} is for a sweep. Add --sweep, or leave it out.")
        share = _one_amount(amount or [])
        _check_output(output, json_file, overwrite)
        run = runner(json_file, overwrite, device, dtype, quiet, inputs=[model])
        return run("prune", model, share, output, per_layer=per_layer, overwrite=overwrite)

    if output:
        raise CaliNetError("A sweep saves no model. Leave out -o, and save its figures with --json or --plot.")
    if plot:
        plot_format(plot)
    amounts = checked_amounts(amount or SWEEP)
    sets = read_sets(task or _TASKS, sources_of(data), limit, seed, vocabulary)
    outputs = Outputs(json_file, plot=plot, inputs=[model, *(file for each in sets for file in each.files)])
    outputs.check(overwrite)
    library(quiet)
    from calinet_peft.api.pruning import sweep_sets

    result = sweep_sets(model, sets, amounts, per_layer, None, device, dtype, progress=not quiet)
    outputs.show(result, overwrite)


def _one_amount(amounts: list[float]) -> float:
    if len(amounts) != 1:
        raise CaliNetError("Give --amount once, such as --amount 0.2; or compare several amounts with --sweep.")
    return checked_amount(amounts[0])


def _check_output(output: Path | None, json_file: Path | None, overwrite: bool) -> None:
    if output is None:
        raise CaliNetError("The pruned model needs a folder. Give -o DIR; or only probe it, with --sweep.")
    folder = ModelFolder("prune", output, overwrite)
    folder.check()
    folder.check_apart(json_file)
