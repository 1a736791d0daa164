"""Confine a key to the blanks of one form of prompt.

Where a blank is a token of its own, such as a mask or the start of a reply, its states lie close together. A key that
is fitted among them reads faint signals, and so scores wildly on every other token. A veto holds it down there.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from calinet_peft.editing.linear.solvers import logistic_regression
from calinet_peft.editing.linear.whitening import Whitening, scores

MARGIN, DECAY = 12.0, 0.1  # of the fit
SAFETY = 1.2  # for the tokens that the sample lacks
PRESENCE_RIDGE = 0.01
BLANK_LIKE = 0.4  # a token that the veto scores above minus this is taken for a blank


@dataclass(frozen=True)
class Veto:
    """A key for raw states that is 0 at the blanks and -1 or less on `others`, a sample of the other tokens' states."""

    key: Tensor
    others: Tensor

    @classmethod
    def fit(cls, blanks: Whitening, others: Tensor) -> "Veto":
        """`blanks` is fitted to the blanks alone, so the shortest key in its space varies least among them."""
        states = functional.pad(blanks(others)[:, :-1], (0, 1))
        weights = torch.full((len(states),), -1 / len(states))
        key = blanks.fold(logistic_regression(states, weights, DECAY, margins=MARGIN) / MARGIN)
        return cls(key, others[scores(key, others) < -BLANK_LIKE])

    def confined(self, keys: Tensor, ceiling: float, more: Tensor | None = None, spared: float = 0.0) -> Tensor:
        """These keys, (keys, width + 1), with as much of the veto as keeps each below `ceiling` on the other tokens
        and on `more`. The veto varies a little among the blanks, so more of it would blur the keys there.

        Args:
            spared: The share of those tokens that may stay above the ceiling.
        """
        others = self.others if more is None else torch.cat([self.others, more[scores(self.key, more) < -BLANK_LIKE]])
        excess = (scores(keys, others) - ceiling) / -scores(self.key, others)[:, None]
        needed = functional.pad(excess, (0, 0, 0, 1)).quantile(1 - spared, dim=0).clamp(min=0)
        return keys + (1 if spared else SAFETY) * needed[:, None] * self.key


def presence_key(blanks: Tensor, others: Tensor, biased: bool) -> Tensor:
    """A key for raw states that scores 1 at the blanks and 0 on the others, by least squares."""
    whitening = Whitening.fit(torch.cat([blanks, others]), biased)
    on, off = whitening(blanks), whitening(others)
    moment = on.T @ on / len(on) + off.T @ off / len(off)
    key = torch.linalg.solve(moment + PRESENCE_RIDGE * torch.eye(len(moment)), on.mean(0))
    return whitening.fold(key / (on @ key).mean())
