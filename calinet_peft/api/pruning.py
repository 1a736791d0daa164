"""`prune` saves a checkpoint whose smallest weights are zero, and `sweep_pruning` probes a model at several amounts."""

from collections.abc import Iterable, Sequence
from typing import Any

from calinet_peft.analysis.probes.items import ProbeSet
from calinet_peft.analysis.probes.measuring import score_sets
from calinet_peft.analysis.probes.reading import read_sets
from calinet_peft.analysis.pruning.amounts import SWEEP, checked_amount, checked_amounts
from calinet_peft.analysis.pruning.layers import count_zeros, load_prunable, notes_on_pruning
from calinet_peft.analysis.pruning.magnitudes import pruned
from calinet_peft.errors import CaliNetError
from calinet_peft.export.model_folder import ModelFolder
from calinet_peft.models.environment import environment_of
from calinet_peft.report.pruning import Pruning, PruningSweep, SweepRow
from calinet_peft.runtime.hardware import warn_if_slow
from calinet_peft.runtime.progress import showing_progress
from calinet_peft.storage import PathLike


def prune(
    model: Any,
    amount: float,
    output: PathLike,
    *,
    per_layer: bool = False,
    overwrite: bool = False,
    tokenizer: Any = None,
    device: str | None = None,
    dtype: str | None = None,
    progress: bool = True,
) -> Pruning:
    """Save a model, with its tokenizer, after setting the smallest weights of its fully connected layers to zero.

    Their biases count as weights. Embeddings, the projection onto the vocabulary, and norms are left alone.

    Args:
        model: A Hub name, a folder or a loaded model, which stays as it is. Not an adapter.
        amount: The share of those weights to prune, such as 0.2.
        output: The folder to make.
        per_layer: Take that share of each layer. By default one threshold serves the whole model.
        overwrite: Write into `output` even if it has files, and replace a model that was pruned into it.
        progress: Accepted as elsewhere. Pruning has no bar of its own.

    The other arguments are those of `assess`.
    """
    amount, destination = checked_amount(amount), ModelFolder("prune", output, overwrite)
    with destination.staged() as folder:
        loaded, layers = load_prunable(model, tokenizer, device, dtype)
        if destination.holds(loaded.name):
            raise CaliNetError(f"{output} is the model to prune, and would be lost. Choose another folder.")
        with pruned(layers, amount, per_layer):
            counts = count_zeros(layers)
            destination.fill(folder, loaded.base, loaded.tokenizer)
    return Pruning(
        model_name=loaded.name,
        folder=str(output),
        amount=amount,
        parameters=loaded.base.num_parameters(),
        weights=sum(layer.weights for layer in counts),
        zeros=sum(layer.zeros for layer in counts),
        layers=counts,
        settings={"per_layer": per_layer} | environment_of(loaded),
        notes=notes_on_pruning(loaded.base, counts, amount),
    )


def sweep_pruning(
    model: Any,
    task: str | Iterable[str],
    data: Any = None,
    *,
    amounts: Iterable[float] = SWEEP,
    per_layer: bool = False,
    tokenizer: Any = None,
    limit: int | None = None,
    seed: int = 0,
    vocabulary: Any = None,
    device: str | None = None,
    dtype: str | None = None,
    progress: bool = True,
) -> PruningSweep:
    """Probe a model unpruned and at each amount, on the same items, and give each probe's relative loss.

    No model is saved, and a loaded one is left as it was. `model` and `per_layer` are those of `prune`, and the
    other arguments those of `probe`.
    """
    amounts = checked_amounts(amounts)
    sets = read_sets(task, data, limit, seed, vocabulary)
    return sweep_sets(model, sets, amounts, per_layer, tokenizer, device, dtype, progress)


def sweep_sets(
    model: Any,
    sets: Sequence[ProbeSet],
    amounts: Sequence[float],
    per_layer: bool,
    tokenizer: Any,
    device: str | None,
    dtype: str | None,
    progress: bool,
) -> PruningSweep:
    """The sweep, over sets that have been read and amounts that have been checked."""
    loaded, layers = load_prunable(model, tokenizer, device, dtype)
    warn_if_slow(loaded.base)
    with showing_progress(progress):
        unpruned = score_sets(loaded, sets, loaded.name)
        rows = [SweepRow.of(row, 0.0, row) for row in unpruned.rows]
        notes = [*(note for each in sets for note in each.notes), *unpruned.notes]
        for amount in amounts:
            with pruned(layers, amount, per_layer):
                notes += notes_on_pruning(loaded.base, count_zeros(layers), amount)
                scored = score_sets(loaded, sets, f"{loaded.name}, {amount * 100:g}% pruned")
            rows += [SweepRow.of(row, amount, first) for row, first in zip(scored.rows, unpruned.rows, strict=True)]
    settings = {"per_layer": per_layer, "tasks": {each.task: dict(each.settings) for each in sets}}
    return PruningSweep(loaded.name, rows, settings | environment_of(loaded), list(dict.fromkeys(notes)))
