"""Rates and AUC, each with its 95% confidence interval."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from math import sqrt
from statistics import NormalDist
from typing import NamedTuple

_Z = NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def rate(flags: Sequence[bool]) -> Estimate | None:
    """The share that is true, with Wilson's interval. None if there are no flags."""
    return rate_of(sum(flags), len(flags))


def rate_of(hits: int, count: int) -> Estimate | None:
    """The same from counts. None unless they make a share."""
    return _with_interval(hits / count, lambda p: p * (1 - p) / count) if count >= max(1, hits) else None


def auc(positives: Sequence[float], negatives: Sequence[float]) -> Estimate | None:
    """The chance that a positive outscores a negative; a tie counts half. None unless there are some of each.

    The interval is Wilson's construction on the variance of Hanley and McNeil, with both groups at their mean size.
    """
    if not positives or not negatives:
        return None
    ordered, pairs = sorted(negatives), len(positives) * len(negatives)
    wins = sum(bisect_left(ordered, score) + bisect_right(ordered, score) for score in positives) / 2
    others = (len(positives) + len(negatives)) / 2 - 1
    return _with_interval(
        wins / pairs, lambda a: a * (1 - a) * (1 + others * ((1 - a) / (2 - a) + a / (1 + a))) / pairs
    )


def _with_interval(found: float, variance: Callable[[float], float]) -> Estimate:
    """The true values under which `found` is no surprise. Unlike found ± error, it has a width at 0 and at 1."""

    def edge(outside: float) -> float:
        inside = found
        for _ in range(40):
            middle = (inside + outside) / 2
            inside, outside = (
                (middle, outside) if abs(middle - found) <= _Z * sqrt(variance(middle)) else (inside, middle)
            )
        return inside

    return Estimate(found, edge(0.0), edge(1.0))
