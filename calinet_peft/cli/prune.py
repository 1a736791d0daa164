"""`calinet prune`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from calinet_peft.analysis.probes.reading import read_sets
from calinet_peft.analysis.pruning.amounts import SWEEP, checked_amount, checked_amounts
from calinet_peft.cli.app import app, library, runner
from calinet_peft.cli.options import Device, Dtype, Json, Model, Overwrite, Quiet, Seed
from calinet_peft.cli.outputs import Outputs
from calinet_peft.cli.probe_options import Data, Limit, Plot, Vocabulary, sources_of
from calinet_peft.errors import CaliNetError
from calinet_peft.export.model_folder import ModelFolder
from calinet_peft.report.plots import plot_format

_TASKS = ("lama", "cats", "blimp")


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
    from calinet_peft.api.pruning_sweep import sweep_sets

    result = sweep_sets(model, sets, amounts, per_layer, None, device, dtype, progress=not quiet)
    print(result, flush=True)
    outputs.save(result, overwrite)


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
