"""The space in which keys are fitted: an FFN's inputs, centred, with the variation that does not matter evened out.

The map is linear, so it folds into the keys at the end.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

EIGENVALUE_FLOOR = 0.1  # of the mean eigenvalue: keeps the sample's faintest directions from being amplified
VARIANCE_FLOOR = 1e-2  # of the median: a key's weight on a coordinate that hardly varies must still fit in float16
NUISANCE_SHARE = 0.95  # of the variation that is evened out
ONE_RIDGE = 0.5  # keeps the fit to 1 on the large and steady directions, which slots' own values hardly move


@dataclass(frozen=True)
class Whitening:
    """An affine map from states (..., width) to (..., width + 1).

    In the first `width` columns, nuisance variation has a variance of about 1. The last is about 1, for thresholds to
    multiply. Where the FFN has no bias the map has none either, and that column is a least-squares fit to 1.
    """

    weight: Tensor
    bias: Tensor

    @classmethod
    def fit(cls, states: Tensor, biased: bool, nuisance: Tensor | None = None) -> "Whitening":
        """From a sample of states, and from differences between states that should score alike. Both are (n, width)."""
        states = states.cpu().double()
        width, mean = states.shape[1], states.mean(0)
        identity, one = torch.eye(width, dtype=torch.double), torch.zeros_like(mean)
        if not biased:
            moment = states.T @ states / len(states)
            one = torch.linalg.solve(moment + ONE_RIDGE * moment.diag().mean() * identity, mean)
            one /= one @ mean
        centring = identity - one.outer(mean)

        def covariance(rows: Tensor) -> Tensor:
            return centring.T @ (rows.T @ rows / len(rows)) @ centring

        spread = covariance(states - mean * biased)
        if nuisance is not None:
            spread = spread.lerp(covariance(nuisance.cpu().double()), NUISANCE_SHARE)
        scale = spread.diag().clamp(min=VARIANCE_FLOOR * spread.diag().median()).sqrt()
        eigenvalues, axes = torch.linalg.eigh(spread / scale.outer(scale))
        matrix = axes / scale[:, None] / (eigenvalues + EIGENVALUE_FLOOR).sqrt()
        weight = torch.cat([centring @ matrix, one[:, None]], dim=1)
        bias = torch.cat([-mean @ matrix, torch.ones(1)]) * biased
        return cls(weight.float(), bias.float())

    def __call__(self, states: Tensor) -> Tensor:
        return states.float() @ self.weight.to(states.device) + self.bias.to(states.device)

    def fold(self, keys: Tensor) -> Tensor:
        """Keys of this space as keys for raw states. Both are (..., width + 1), and end in a bias."""
        return keys @ torch.cat([self.weight, self.bias[None]]).T.to(keys.device)

    @property
    def one(self) -> Tensor:
        """The key that scores about 1 on every raw state."""
        return torch.cat([self.weight[:, -1], self.bias[-1:]])


def scores(keys: Tensor, states: Tensor) -> Tensor:
    """Of keys for raw states, (keys, width + 1) or one alone, on states (..., width)."""
    keys = keys.to(states.device)
    return states.float() @ keys[..., :-1].movedim(0, -1) + keys[..., -1]


def within_groups(states: Tensor, groups: Tensor) -> Tensor:
    """Each state, less the mean of its group."""
    states, groups = states.float(), groups.unique(return_inverse=True)[1]
    counts = groups.bincount()
    means = states.new_zeros(len(counts), states.shape[1]).index_add_(0, groups, states) / counts[:, None]
    return (states - means[groups])[counts[groups] > 1] if (counts > 1).any() else states - states.mean(0)
