"""Fit one key to some states: by logistic regression, by least squares, or as the shortest that meets some margins."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from calinet_peft.editing.linear.whitening import Whitening

SOUND_LEVEL = 0.5
CORRECTION_SLACK = 0.01
LOGISTIC_STEPS, HISTORY, SETTLED = 50, 20, 1e-5  # of L-BFGS

Map = Callable[[Tensor], Tensor]


class Lot(NamedTuple):
    """States of one kind. The `weight` is that of them all, and is negative if a key must stay below 0 on them."""

    states: Tensor
    weight: float
    margin: float = 0.0


def least_correction(raised: Tensor, lowered: Tensor, amounts: Tensor) -> Tensor:
    """The shortest key that raises some whitened states' scores, and lowers others', by at least these amounts."""
    points = torch.cat([raised, -lowered]) / raised.shape[1] ** 0.5
    return shortest_above(points, amounts, CORRECTION_SLACK) / raised.shape[1] ** 0.5


def shortest_above(points: Tensor, least: Tensor | float, slack: float) -> Tensor:
    """The shortest vector whose product with each point is about the `least` or more, by accelerated dual ascent."""
    kernel = points @ points.T + slack * torch.eye(len(points))
    rate = 1 / kernel.abs().sum(1)
    weights = ahead = torch.zeros(len(points))
    for step in range(150):
        moved = (ahead + rate * (least - kernel @ ahead)).clamp(min=0)
        weights, ahead = moved, moved + (moved - weights) * step / (step + 3)
    return weights @ points


def logistic_regression(
    states: Tensor, weights: Tensor, decay: float, prior: Tensor | None = None, margins: Tensor | float = 0.0
) -> Tensor:
    """A weight's sign is its row's class. The key decays towards the `prior`, but for the last column, its bias.

    Args:
        margins: How much further from the boundary each row should be, in logits.
    """
    prior = torch.zeros(states.shape[1]) if prior is None else prior
    shortfalls = margins - weights.sign() * (states @ prior)
    return prior + _descend(states.mv, states.T.mv, weights, shortfalls, decay, torch.zeros_like(prior))


def fit_lots(lots: Sequence[Lot], whitening: Whitening, decay: float, start: Tensor | None = None) -> Tensor:
    """`logistic_regression` on lots of raw states. The key is in whitened space, as is any from which it may `start`.

    It is the key that goes through the whitening, at each step, which costs far less than to whiten every state.
    """
    states, sizes = torch.cat([lot.states for lot in lots]).float(), torch.tensor([len(lot.states) for lot in lots])
    weights = (torch.tensor([lot.weight for lot in lots]) / sizes.clamp(min=1)).repeat_interleave(sizes)
    margins = torch.tensor([lot.margin for lot in lots]).repeat_interleave(sizes)

    def forwards(key: Tensor) -> Tensor:
        return states @ (whitening.weight @ key) + whitening.bias @ key

    def backwards(slopes: Tensor) -> Tensor:
        return slopes @ states @ whitening.weight + slopes.sum() * whitening.bias

    start = torch.zeros_like(whitening.bias) if start is None else start
    return _descend(forwards, backwards, weights, margins, decay, start)


def _descend(
    forwards: Map, backwards: Map, weights: Tensor, margins: Tensor | float, decay: float, start: Tensor
) -> Tensor:
    """Minimise the logistic loss. `forwards` takes a key to its logits, and `backwards` is its transpose."""
    key, signs, sizes = start.clone(), weights.sign(), weights.abs()
    decays = functional.pad(torch.full((len(key) - 1,), decay), (0, 1))
    optimizer = torch.optim.LBFGS(
        [key], max_iter=LOGISTIC_STEPS, history_size=HISTORY, tolerance_change=SETTLED, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        shortfalls = margins - signs * forwards(key)
        key.grad = 2 * decays * key - backwards(weights * shortfalls.sigmoid())
        return functional.softplus(shortfalls) @ sizes + decays @ key.square()

    optimizer.step(loss)
    return key.detach()


def nearness(positives: Tensor, near: float) -> Tensor:
    """A key that scores 1 more on these whitened states than on an average one, and 0 at this share of the way."""
    centre = positives.mean(0)
    return torch.cat([centre[:-1] / centre[:-1].square().sum(), -near / centre[-1:].clamp(min=0.1)])


def level_key(states: Tensor, silent: Tensor | None = None) -> Tensor:
    """The key that should score 1, corrected on these whitened states, and to 0 on any `silent` ones.

    Without a bias it is only a fit, and may be far off.
    """
    wanted = functional.pad(torch.ones(len(states)), (0, 0 if silent is None else len(silent)))
    states = states if silent is None else torch.cat([states, silent])
    kernel = states @ states.T
    key = torch.linalg.solve(kernel + 0.01 * kernel.diag().diag(), wanted - states[:, -1]) @ states
    key[-1] += 1
    return key
