"""Fit keys that score 1 on some states, and -1 or less on their near misses and on all else.

Each is a ranking support vector machine. Many are fitted side by side, so that one product scores them all on a large
table's states.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from calinet_peft.editing.linear.solvers import SOUND_LEVEL, shortest_above
from calinet_peft.editing.linear.whitening import Whitening, scores

OWN_VARIATION = 1.5  # how much the positives' own variation counts, beside that which whitening has evened out
POOL_MARGIN = 2.5
MINED_PER_ROUND, ROUNDS, MOST_ROUNDS = 24, 3, 12
CLOSE_CALL = -0.5  # a state that scores higher has relatives outside the pool on which the key would fire
STATES_AT_ONCE = 4096


@dataclass(frozen=True)
class Pool:
    """Raw states on which no key may fire, and how many times as far off as a near miss they must be.

    Each pool is mined apart, or a large table's names would leave no room for the ordinary tokens.
    """

    states: Tensor
    margin: float = POOL_MARGIN

    def scores(self, keys: Tensor) -> Tensor:
        """Of keys for raw states, (keys, states). The states may lie on disk, and are never copied whole."""
        return torch.cat([scores(keys, part).T for part in self.states.split(STATES_AT_ONCE)], dim=1)


@dataclass(frozen=True)
class Ranking:
    """What one key is fitted to.

    Attributes:
        positives: Whitened.
        contrasts: Each is a positive less a near miss in the same context, so that the context cancels.
        exempt: For the first of the shared pools, the places of the states on which this key may fire.
        pools: More, for this key alone.
    """

    positives: Tensor
    contrasts: Tensor
    exempt: Sequence[Tensor] = ()
    pools: Sequence[Pool] = ()


def fit_rankings(
    rankings: Sequence[Ranking],
    pools: Sequence[Pool],
    whitening: Whitening,
    slack: float,
    ceiling: float = torch.inf,
    most_rounds: int = MOST_ROUNDS,
) -> list[Tensor]:
    """A key for raw states from each ranking.

    Args:
        pools: Those that all keys share, the ordinary tokens first. The states that score highest become contrasts too.
        slack: How readily a key gives up on a contrast that is hard to meet.
        ceiling: The most that a pool may score, whatever that costs the positives.
        most_rounds: Of mining. It goes on while a key comes close on a state that it has not been fitted against.
    """
    ordinary = whitening(pools[0].states.float().mean(0))
    left = machines = [_Machine(each, pools, whitening, ordinary) for each in rankings]
    for turn in range(1, most_rounds + 1):
        if not left:
            break
        keys = torch.stack([machine.solve(slack) for machine in left])
        scored = zip(left, *(pool.scores(keys) for pool in pools), strict=True)
        left = [machine for machine, *rows in scored if machine.mine(rows, ceiling, again=turn < ROUNDS)]
    return [machine.key for machine in machines]


class _Machine:
    """One key, and the points that it is being fitted to."""

    def __init__(self, ranking: Ranking, shared: Sequence[Pool], whitening: Whitening, ordinary: Tensor) -> None:
        self.ranking, self.whitening, self.pools = ranking, whitening, [*shared, *ranking.pools]
        self.centre = ranking.positives.mean(0)
        deviations = (ranking.positives - self.centre)[:, :-1] * (OWN_VARIATION / len(ranking.positives)) ** 0.5
        _, sizes, self.axes = torch.linalg.svd(deviations, full_matrices=False)
        self.damping = (1 + sizes**2) ** -0.5 - 1
        self.points = self._damped(torch.cat([ranking.contrasts, (self.centre - ordinary)[None]])[:, :-1])
        self.mined = [torch.empty(0, dtype=torch.long) for _ in self.pools]
        self.key = whitening.one

    def solve(self, slack: float) -> Tensor:
        direction = 2 * self._damped(shortest_above(self.points, 1.0, slack))
        threshold = (1 - self.centre[:-1] @ direction) / self.centre[-1]
        self.key = self.whitening.fold(torch.cat([direction, threshold[None]]))
        return self.key

    def mine(self, shared: Sequence[Tensor], ceiling: float, again: bool) -> bool:
        """Add each pool's highest states, given the key's scores on the shared ones. Returns whether to solve again.

        Args:
            again: Go on in any case, and let a state that is still among the highest count twice.
        """
        scored = [*shared, *(scores(self.key, pool.states) for pool in self.ranking.pools)]
        for rows, exempt in zip(scored, self.ranking.exempt, strict=False):
            rows[exempt] = -torch.inf
        excess = max(self._excess(pool, rows - ceiling) for pool, rows in zip(self.pools, scored, strict=True))
        self.key, close = self.key - excess * self.whitening.one, False
        for number, (pool, rows) in enumerate(zip(self.pools, scored, strict=True)):
            rows[self.mined[number][: 0 if again else None]] = -torch.inf
            highest, places = rows.topk(min(MINED_PER_ROUND, len(rows)))
            close, places = close or bool((highest > CLOSE_CALL).any()), places[highest.isfinite()]
            contrasts = (self.centre - self.whitening(pool.states[places]))[:, :-1]
            self.points = torch.cat([self.points, self._damped(contrasts) / pool.margin])
            self.mined[number] = torch.cat([self.mined[number], places])
        return again or close or excess > 0

    def _excess(self, pool: Pool, above: Tensor) -> float:
        """By how much the threshold must rise so that none of the pool's states is `above` the ceiling.

        No threshold holds on a state whose level is near 0, such as a first token's. See sink.py.
        """
        places = (above > 0).nonzero()[:, 0]
        levels = scores(self.whitening.one, pool.states[places])
        return max((above[places] / levels)[levels > SOUND_LEVEL].tolist(), default=0.0)

    def _damped(self, rows: Tensor) -> Tensor:
        return (rows + (rows @ self.axes.T * self.damping) @ self.axes) / rows.shape[-1] ** 0.5
