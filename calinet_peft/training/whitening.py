"""The space in which keys are trained: an FFN's inputs, centred and decorrelated.

A few directions dominate raw states, and tell little about the subject. Whitening evens them out. It is linear,
so it folds into the keys at the end.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from calinet_peft.training.shelves import ROWS_AT_ONCE

REWORDING_SHARE = 0.8  # directions in which mere wording moves a state are damped most
EIGENVALUE_FLOOR = 0.1  # of the mean eigenvalue: keeps rounding noise from being amplified


@dataclass(frozen=True)
class Whitening:
    """An affine map from states (..., width) to (..., width + 1).

    The first `width` columns are whitened, with a norm of about 1. The last is about 1, for thresholds to multiply.
    Where the FFN has no bias the map has none either, and that column is a least-squares fit to 1.
    """

    weight: Tensor
    bias: Tensor

    @classmethod
    def fit(cls, states: Tensor, rewordings: Tensor, biased: bool, floor: float = EIGENVALUE_FLOOR) -> "Whitening":
        """From a sample of states, and from how a fact's state moves when it is reworded. Both are (n, width)."""
        width = states.shape[1]
        mean = states.mean(0).cpu().double()  # double precision on the CPU: MPS has none
        covariance = torch.zeros(width, width, dtype=torch.double)
        for rows in states.split(ROWS_AT_ONCE):
            centred = rows - mean.to(rows)
            covariance += (centred.T @ centred).cpu().double() / len(states)
        identity = torch.eye(width, dtype=torch.double)

        one = torch.zeros(width, dtype=torch.double)
        if not biased:
            moment = covariance + mean.outer(mean)
            one = torch.linalg.solve(moment + 1e-6 * moment.diag().mean() * identity, mean)
            centring = identity - one.outer(mean)
            covariance = centring.T @ moment @ centring

        nuisance = covariance.lerp((rewordings.T @ rewordings).cpu().double() / len(rewordings), REWORDING_SHARE)
        spread = nuisance.diag().clamp(min=1e-6 * nuisance.diag().mean()).sqrt()
        eigenvalues, axes = torch.linalg.eigh(nuisance / spread.outer(spread))
        matrix = axes / spread[:, None] / (eigenvalues + floor * eigenvalues.mean()).sqrt()
        matrix /= (covariance @ matrix * matrix).sum().sqrt()

        shift = -mean @ matrix
        weight = torch.cat([matrix + one.outer(shift), one[:, None]], dim=1)
        bias = torch.cat([shift, torch.ones(1)]) * biased
        return cls(weight.float().to(states.device), bias.float().to(states.device))

    def __call__(self, states: Tensor) -> Tensor:
        return states.to(self.weight) @ self.weight + self.bias

    def fold(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Keys of this space, (slots, width + 1), as weights and biases that read raw states."""
        return keys @ self.weight.T, keys @ self.bias
