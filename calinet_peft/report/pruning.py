"""What `prune` returns."""

from dataclasses import dataclass
from typing import Any

from calinet_peft.errors import counted
from calinet_peft.report.base import Result
from calinet_peft.report.text import noted, paragraphs, percent, printable


@dataclass(frozen=True)
class PrunedLayer:
    """A fully connected layer: how many weights it has, biases included, and how many of them are now zero."""

    name: str
    weights: int
    zeros: int

    @property
    def sparsity(self) -> float:
        return self.zeros / self.weights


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
