"""Fit one key: a linear score that is 1 on some states, and -1 or less on their near misses and on all else."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from calinet_peft.editing.linear.whitening import Whitening

OWN_VARIATION = 1.5  # how much the positives' own variation counts, beside that which whitening has evened out
POOL_MARGIN = 2.5
MINED_PER_ROUND, ROUNDS, MOST_ROUNDS = 24, 3, 12
SOUND_LEVEL = 0.5
CORRECTION_SLACK = 0.01
LOGISTIC_STEPS, HISTORY, SETTLED = 50, 20, 1e-7  # of L-BFGS

Map = Callable[[Tensor], Tensor]


class Lot(NamedTuple):
    """States of one kind. The `weight` is that of them all, and is negative if a key must stay below 0 on them."""

    states: Tensor
    weight: float
    margin: float = 0.0


@dataclass(frozen=True)
class Pool:
    """Whitened states on which a key must not fire.

    Attributes:
        common: Those that all keys share. A large table has many, so they are never copied.
        margins: How many times as far off as a near miss each of them must be. A 0 leaves it out.
        own: More for one key, which must be `POOL_MARGIN` times as far off.
    """

    common: Tensor
    margins: Tensor
    own: Tensor

    @classmethod
    def of(cls, states: Tensor, margin: float = POOL_MARGIN) -> "Pool":
        return cls(states, torch.full((len(states),), margin), states[:0])

    def scores(self, key: Tensor) -> Tensor:
        return torch.cat([(self.common @ key).where(self.margins > 0, -torch.inf), self.own @ key])

    def rows(self, places: Tensor) -> Tensor:
        """The places must be in ascending order."""
        common = places < len(self.common)
        return torch.cat([self.common[places[common]], self.own[places[~common] - len(self.common)]])

    def mean(self) -> Tensor:
        counted = (self.margins > 0).float()
        return (counted @ self.common + self.own.sum(0)) / (counted.sum() + len(self.own))


def fit_key(
    positives: Tensor,
    contrasts: Tensor,
    pool: Pool,
    slack: float,
    ceiling: float = torch.inf,
    most_rounds: int = MOST_ROUNDS,
) -> Tensor:
    """A ranking support vector machine. All arguments and the key, (width + 1,), are in whitened space.

    Args:
        contrasts: Each is a positive less a near miss in the same context, so that the context cancels.
        pool: Other states. Those that score highest become contrasts too.
        slack: How readily the key gives up on a contrast that is hard to meet.
        ceiling: The most that the pool may score, whatever that costs the positives.
        most_rounds: Of mining the pool. It goes on while the key fires on a state that it has not been fitted against.
    """
    width = positives.shape[1] - 1
    centre, level = positives[:, :-1].mean(0), positives[:, -1].mean()
    deviations = (positives[:, :-1] - centre) * (OWN_VARIATION / len(positives)) ** 0.5
    _, sizes, axes = torch.linalg.svd(deviations, full_matrices=False)

    def damped(rows: Tensor) -> Tensor:
        return (rows + (rows @ axes.T * ((1 + sizes**2) ** -0.5 - 1)) @ axes) / width**0.5

    points = damped(torch.cat([contrasts[:, :-1], (centre - pool.mean()[:-1])[None]]))
    margins = functional.pad(pool.margins, (0, len(pool.own)), value=POOL_MARGIN)
    levels, unmined = torch.cat([pool.common[:, -1], pool.own[:, -1]]), margins > 0
    # Each margin's states are mined apart, or a large table's names would leave no room for the ordinary tokens.
    kinds = [margins == POOL_MARGIN, margins != POOL_MARGIN]
    for turn in range(1, most_rounds + 1):
        direction = damped(_shortest_above(points, 1.0, slack))
        key = torch.cat([2 * direction, ((1 - 2 * centre @ direction) / level)[None]])
        scored = pool.scores(key)
        # No threshold holds on a state whose level is near 0, such as a first token's. See sink.py.
        excess = max(0.0, float(((scored - ceiling) / levels).where(levels > SOUND_LEVEL, 0).max()))
        if turn >= ROUNDS and not (excess or ((scored > 0) & unmined).any()):
            break
        closest = ((scored - 1) / margins).where(unmined | (turn < ROUNDS), -torch.inf)
        highest = torch.cat([_highest(closest.where(kind, -torch.inf)) for kind in kinds]).sort().values
        points = torch.cat([points, damped(centre - pool.rows(highest)[:, :-1]) / margins[highest, None]])
        unmined[highest] = False
    return key - functional.pad(torch.tensor([excess]), (width, 0))


def _highest(closeness: Tensor) -> Tensor:
    found, places = closeness.topk(min(MINED_PER_ROUND, len(closeness)))
    return places[found.isfinite()]


def least_correction(raised: Tensor, lowered: Tensor, amounts: Tensor) -> Tensor:
    """The shortest key that raises some whitened states' scores, and lowers others', by at least these amounts."""
    points = torch.cat([raised, -lowered]) / raised.shape[1] ** 0.5
    return _shortest_above(points, amounts, CORRECTION_SLACK) / raised.shape[1] ** 0.5


def _shortest_above(points: Tensor, least: Tensor | float, slack: float) -> Tensor:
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
