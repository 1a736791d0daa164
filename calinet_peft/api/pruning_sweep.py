"""`sweep_pruning`: probe a model at several amounts of pruning."""

from collections.abc import Iterable, Sequence
from typing import Any

from calinet_peft.analysis.probes.items import ProbeSet
from calinet_peft.analysis.probes.reading import read_sets
from calinet_peft.analysis.pruning.amounts import SWEEP, checked_amounts
from calinet_peft.analysis.pruning.magnitudes import pruned
from calinet_peft.api.probing import score_sets
from calinet_peft.api.pruning import count_zeros, load_prunable, notes_on_pruning
from calinet_peft.models.environment import environment_of
from calinet_peft.report.pruning_sweep import PruningSweep, SweepRow
from calinet_peft.runtime.hardware import warn_if_slow
from calinet_peft.runtime.progress import showing_progress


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
