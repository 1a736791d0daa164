"""Fit one key: a linear score that is 1 on some states, and -1 or less on their near misses and on all else."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

OWN_VARIATION = 1.5  # how much the positives' own variation counts, beside that which whitening has evened out
POOL_MARGIN = 2.5
MINED_PER_ROUND, ROUNDS, MOST_ROUNDS = 24, 3, 12
SOUND_LEVEL = 0.5
CORRECTION_SLACK = 0.01


def fit_key(
    positives: Tensor,
    contrasts: Tensor,
    pool: Tensor,
    slack: float,
    margins: Tensor | None = None,
    ceiling: float = torch.inf,
    most_rounds: int = MOST_ROUNDS,
) -> Tensor:
    """A ranking support vector machine. All arguments and the key, (width + 1,), are in whitened space.

    Args:
        contrasts: Each is a positive less a near miss in the same context, so that the context cancels.
        pool: Other states. Those that score highest become contrasts too.
        slack: How readily the key gives up on a contrast that is hard to meet.
        margins: How many times as far off as a near miss each of the pool must be, if not `POOL_MARGIN`.
        ceiling: The most that the pool may score, whatever that costs the positives.
        most_rounds: Of mining the pool. It goes on while the key fires on a state that it has not been fitted against.
    """
    width = positives.shape[1] - 1
    centre, level = positives[:, :-1].mean(0), positives[:, -1].mean()
    deviations = (positives[:, :-1] - centre) * (OWN_VARIATION / len(positives)) ** 0.5
    _, sizes, axes = torch.linalg.svd(deviations, full_matrices=False)

    def damped(rows: Tensor) -> Tensor:
        return (rows + (rows @ axes.T * ((1 + sizes**2) ** -0.5 - 1)) @ axes) / width**0.5

    points = damped(torch.cat([contrasts[:, :-1], (centre - pool[:, :-1].mean(0))[None]]))
    levels, unmined = pool[:, -1], torch.ones(len(pool), dtype=torch.bool)
    margins = torch.full_like(levels, POOL_MARGIN) if margins is None else margins
    for turn in range(1, most_rounds + 1):
        direction = damped(_shortest_above(points, 1.0, slack))
        key = torch.cat([2 * direction, ((1 - 2 * centre @ direction) / level)[None]])
        scored = pool @ key
        # No threshold holds on a state whose level is near 0, such as a first token's. See sink.py.
        excess = float(functional.pad(((scored - ceiling) / levels)[levels > SOUND_LEVEL], (0, 1)).max())
        if turn >= ROUNDS and not (excess or (scored > 0)[unmined].any()):
            break
        closeness = ((scored - 1) / margins).where(unmined | (turn < ROUNDS), -torch.inf)
        highest = closeness.topk(min(MINED_PER_ROUND, len(pool))).indices
        points = torch.cat([points, damped(centre - pool[highest, :-1]) / margins[highest, None]])
        unmined[highest] = False
    return key - functional.pad(torch.tensor([excess]), (width, 0))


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
    change, offsets = torch.zeros_like(prior, requires_grad=True), states @ prior
    optimizer = torch.optim.LBFGS([change], max_iter=50, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        errors = functional.softplus(margins - weights.sign() * (offsets + states @ change))
        total = errors @ weights.abs() + decay * change[:-1].square().sum()
        total.backward()
        return total

    optimizer.step(loss)
    return prior + change.detach()


def fit_lots(lots: Sequence[tuple[Tensor, float]], decay: float) -> Tensor:
    """`logistic_regression` on lots of states, each with the weight of the whole lot."""
    weights = torch.cat([torch.full((len(states),), weight / max(1, len(states))) for states, weight in lots])
    return logistic_regression(torch.cat([states for states, _ in lots]), weights, decay)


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
