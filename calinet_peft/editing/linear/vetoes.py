"""Confine a key to the blanks of one form of prompt.

Where a blank is a token of its own, such as a mask or the start of a reply, its states lie close together. A key that
is fitted among them reads faint signals, and so scores wildly on every other token. A veto holds it down there.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from calinet_peft.editing.linear.solvers import logistic_regression
from calinet_peft.editing.linear.whitening import Whitening, scores

MARGIN, DECAY = 12.0, 0.1  # of the fit
OWN_DECAY = 0.003  # of the fit of one key's own veto
SAFETY = 1.2  # for the tokens that the sample lacks
LEVEL_RIDGE = 0.01
BLANK_LIKE = 0.4  # a token that the veto scores above minus this is taken for a blank


@dataclass(frozen=True)
class Veto:
    """A key for raw states that is 0 at the blanks and -1 or less on `others`, a sample of the other tokens' states.

    Attributes:
        blanks: It is fitted to the blanks alone, so the shortest key in its space varies least among them.
    """

    key: Tensor
    others: Tensor
    blanks: Whitening

    @classmethod
    def fit(cls, blanks: Whitening, others: Tensor) -> "Veto":
        key = _lowering(blanks, _centred(blanks, others), MARGIN, DECAY) / MARGIN
        return cls(key, others[scores(key, others) < -BLANK_LIKE], blanks)

    def confined(self, keys: Tensor, ceiling: float) -> Tensor:
        """These keys, (keys, width + 1), with as much of the veto as keeps each below `ceiling` on the other tokens."""
        excess = (scores(keys, self.others) - ceiling) / -scores(self.key, self.others)[:, None]
        return keys + SAFETY * functional.pad(excess, (0, 0, 0, 1)).amax(0)[:, None] * self.key

    def fitted_to(self, key: Tensor, margin: float, more: Tensor) -> Tensor:
        """A key that scores logits, with a veto of its own that holds it `margin` below 0 on the others and `more`.

        Any veto varies a little among the blanks, and blurs the key there. One that lowers the key only on the tokens
        where it is wild does so least.
        """
        more = more[scores(self.key, more) < -BLANK_LIKE]
        states = torch.cat([self._whitened, _centred(self.blanks, more)])
        excess = torch.cat([scores(key, self.others), scores(key, more)]) + margin
        return key + _lowering(self.blanks, states, excess, OWN_DECAY)

    @cached_property
    def _whitened(self) -> Tensor:
        return _centred(self.blanks, self.others)


def _centred(blanks: Whitening, states: Tensor) -> Tensor:
    """Whitened, with no column for a threshold, so that every key scores 0 on the mean blank."""
    return functional.pad(blanks(states)[:, :-1], (0, 1))


def _lowering(blanks: Whitening, states: Tensor, amounts: Tensor | float, decay: float) -> Tensor:
    """A key for raw states that scores each of these centred states about so far below 0, or further."""
    weights = torch.full((len(states),), -1 / max(1, len(states)))
    return blanks.fold(logistic_regression(states, weights, decay, margins=amounts))


def level_between(
    blanks: Tensor, on: Tensor | float, others: Tensor, off: float, weight: float, biased: bool
) -> Tensor:
    """A key for raw states that scores `on` at the blanks and `off` on the others, by least squares.

    Args:
        weight: That of the others, where the blanks' is 1.
    """
    whitening = Whitening.fit(torch.cat([blanks, others]), biased)
    first, second = whitening(blanks), whitening(others)
    wanted = torch.as_tensor(on).expand(len(first))
    moment = first.T @ first / len(first) + weight * second.T @ second / len(second)
    product = wanted @ first / len(first) + weight * off * second.mean(0)
    key = torch.linalg.solve(moment + LEVEL_RIDGE * torch.eye(len(moment)), product)
    return whitening.fold(key * wanted.mean() / (first @ key).mean())
