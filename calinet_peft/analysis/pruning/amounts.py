"""Shares of weights to prune, and counts of zeros. This imports no torch, so a command refuses a bad share at once."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real

from calinet_peft.errors import CaliNetError

SWEEP = (0.1, 0.2, 0.3, 0.4)


def checked_amount(amount: object) -> float:
    """The amount as a float. 1 is refused: it would leave nothing, so it more likely means 1%."""
    if isinstance(amount, Real) and not isinstance(amount, bool) and 0 <= float(amount) < 1:
        return float(amount)
    raise CaliNetError(
        f"The amount is {amount!r}. Give the share of the weights as a number from 0 to below 1, such as 0.2 for 20%."
    )


def checked_amounts(amounts: Iterable[float]) -> list[float]:
    """Those of a sweep, in order and each once. 0 is left out, since every sweep starts there."""
    if isinstance(amounts, str) or not isinstance(amounts, Iterable):
        raise CaliNetError(f"`amounts` is {amounts!r}. Give a list, such as {list(SWEEP)}.")
    if not (checked := sorted(set(map(checked_amount, amounts)) - {0})):
        raise CaliNetError("The sweep has nothing to compare the unpruned model with. Give an amount above 0.")
    return checked


@dataclass(frozen=True)
class PrunedLayer:
    """A fully connected layer: how many weights it has, biases included, and how many of them are now zero."""

    name: str
    weights: int
    zeros: int

    @property
    def sparsity(self) -> float:
        return self.zeros / self.weights
