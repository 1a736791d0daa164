"""`calinet probe`."""

from typing import Annotated

from typer import Argument, Option

from calinet_peft.analysis.probes.items import TASKS
from calinet_peft.analysis.probes.models import line_up
from calinet_peft.analysis.probes.reading import read_sets
from calinet_peft.cli.app import app, library
from calinet_peft.cli.options import Device, Dtype, Json, Overwrite, Quiet, Seed
from calinet_peft.cli.outputs import Outputs
from calinet_peft.cli.probe_options import Data, Limit, Plot, Vocabulary, sources_of
from calinet_peft.report.plots import plot_format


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
    entrants, sets = line_up(models), read_sets(task, sources_of(data), limit, seed, vocabulary)
    inputs = [*(entrant.model for entrant in entrants), tokenizer, *(file for each in sets for file in each.files)]
    outputs = Outputs(json_file, plot=plot, inputs=inputs)
    outputs.check(overwrite)
    library(quiet)
    from calinet_peft.api.probing import probe_sets

    result = probe_sets(entrants, sets, tokenizer, device, dtype, progress=not quiet)
    print(result, flush=True)
    outputs.save(result, overwrite)
