"""What `prune` and `sweep_pruning` return."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from calinet_peft.analysis.probes.rows import ProbeRow, headlines
from calinet_peft.analysis.pruning.amounts import PrunedLayer
from calinet_peft.errors import counted
from calinet_peft.report.base import Loadable, Result
from calinet_peft.report.plots import probe_name
from calinet_peft.report.probing import Probing
from calinet_peft.report.text import noted, paragraphs, percent, printable, table
from calinet_peft.storage import PathLike


@dataclass(frozen=True)
class Pruning(Result):
    """A pruned model's folder, and where its zeros are.

    Attributes:
        amount: The share that was asked for.
        parameters: Those of the whole model.
        weights: Those of its fully connected layers, biases included.
        zeros: Those of them that are zero, including any that were before.
    """

    model_name: str
    folder: str
    amount: float
    parameters: int
    weights: int
    zeros: int
    layers: list[PrunedLayer]
    settings: dict[str, Any]
    notes: list[str]

    def __str__(self) -> str:
        least, most = (pick(self.layers, key=lambda layer: layer.sparsity) for pick in (min, max))
        lines = [
            f"Pruned {printable(self.model_name)} into {printable(self.folder)}, in {self.settings['dtype']}.",
            f"Of the {self.weights:,} weights in its {counted(len(self.layers), 'fully connected layer')}, "
            f"{self.zeros:,} ({percent(self.zeros / self.weights)}) are zero. "
            f"That is {percent(self.zeros / self.parameters)} of the whole model.",
        ]
        if percent(least.sparsity) != percent(most.sparsity):
            lines.append(
                f"The share runs from {percent(least.sparsity)} in {printable(least.name)} "
                f"to {percent(most.sparsity)} in {printable(most.name)}."
            )
        return paragraphs("\n".join(lines), noted(self.notes))


@dataclass(frozen=True, kw_only=True)
class SweepRow(ProbeRow):
    """A probe's figures at one amount.

    Attributes:
        relative_loss: The share of the unpruned model's `value` that is gone; below 0 for a gain. None if that
            model's is 0, or was not measured.
    """

    amount: float
    relative_loss: float | None

    @classmethod
    def of(cls, row: ProbeRow, amount: float, unpruned: ProbeRow) -> Self:
        loss = 1 - row.value / unpruned.value if unpruned.value and row.value is not None else None
        return cls(**asdict(row), amount=amount, relative_loss=loss)


@dataclass(frozen=True, repr=False)
class PruningSweep(Loadable):
    """What a model loses on each probe as it is pruned.

    Attributes:
        results: The rows of `probe` for each amount, starting with 0.
    """

    model_name: str
    results: list[SweepRow]
    settings: dict[str, Any]
    notes: list[str]

    def save_plot(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write an SVG, PNG or PDF file, with the amounts side by side on each probe."""
        Probing(list(self.results), self.settings, self.notes).save_plot(path, overwrite=overwrite)

    def __str__(self) -> str:
        amounts = list(dict.fromkeys(row.amount for row in self.results if row.amount))
        found = {(row.task, row.subset, row.amount): row for row in self.results}

        def cells(first: ProbeRow) -> list[str]:
            pruned = (_cell(found[first.task, first.subset, amount]) for amount in amounts)
            return [probe_name(first), first.kind, f"{first.count:,}", percent(first.value), *pruned]

        header = ["Probe", "Kind", "Items", "Unpruned", *(f"{amount * 100:g}% pruned" for amount in amounts)]
        rows = map(cells, headlines([row for row in self.results if not row.amount]))
        title = f"{printable(self.model_name)}: each score, and in brackets its change relative to the unpruned one"
        return paragraphs(title, table(header, rows, range(2, len(header))), noted(self.notes))

    def __repr__(self) -> str:
        tasks = ", ".join(dict.fromkeys(row.task for row in self.results))
        return f"<PruningSweep of {printable(self.model_name)} on {tasks}>"


def _cell(row: SweepRow) -> str:
    return percent(row.value) + ("" if row.relative_loss is None else f" ({-row.relative_loss:+z.1%})")
