"""A key for each subject: it scores 1 on the subject's last token in any sentence, and about 0 on all else."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from calinet_peft.processes import by_main, shared
from calinet_peft.training.mentions import NOBODY, Readings
from calinet_peft.training.shelves import by_rows
from calinet_peft.training.whitening import Whitening

RAMP = (0.58, 0.72)  # the scores at which a subject's value starts to be added, and is added whole
RIVALS_A_ROUND, ROUNDS = 24, 3
TWIN_COSINE = 0.98  # no key could tell such a token from the subject's own
CROWD = 2_000  # subjects, past which the chance firings of all their keys add up


@dataclass(frozen=True)
class Restraint:
    """What keeps keys short. A long one leans on faint directions, which unseen text sets off by chance.

    Attributes:
        rival_score: The most that other tokens should score.
        slack: How readily a key gives up on a token that is hard to place.
        eigenvalue_floor: As for `Whitening.fit`.
    """

    rival_score: float
    slack: float
    eigenvalue_floor: float


USUAL = Restraint(rival_score=0.2, slack=0.1, eigenvalue_floor=0.5)
IN_A_CROWD = Restraint(rival_score=0.25, slack=0.12, eigenvalue_floor=1.5)


@dataclass(frozen=True)
class SubjectKeys:
    """Keys in whitened space, (subjects, width)."""

    whitening: Whitening
    keys: Tensor

    def firing(self, states: Tensor, gated: bool, wanted: list[int]) -> tuple[Tensor, Tensor]:
        """From 0 to about 1, (..., some subjects), as the saved slots will compute it; and which subjects, in order.

        They are the `wanted` ones, and any other that fires.
        """
        whitened, (low, high) = self.whitening(states), RAMP
        scores, ones = whitened[..., :-1] @ self.keys.T, whitened[..., -1:]
        awake = (scores > low * ones).flatten(0, -2).any(0)
        awake[wanted] = True
        scores = scores[..., awake]
        step = ((scores - low * ones).relu() - (scores - high * ones).relu()) / (high - low)
        return step * ones if gated else step, awake.nonzero()[:, 0]


def fit_keys(readings: Readings, subjects: Sequence[str], biased: bool) -> SubjectKeys:
    """Fit each key to its subject's states, then turn it away from the other tokens that score highest."""
    restraint = IN_A_CROWD if len(subjects) > CROWD else USUAL
    named = readings.owners != NOBODY
    owners, own_states = readings.owners[named], by_rows(lambda rows, own: rows[own], readings.states, named)
    counts = owners.bincount(minlength=len(subjects))
    centres = own_states.new_zeros(len(subjects), own_states.shape[1]).index_add_(0, owners, own_states)
    centres /= counts.clamp(min=1)[:, None]
    rewordings, device = by_rows(lambda rows, own: rows - centres[own], own_states, owners), centres.device
    whitening = by_main(lambda: Whitening.fit(readings.states, rewordings, biased, restraint.eigenvalue_floor), device)
    whitened = by_rows(whitening, readings.states)
    own_rows = named.nonzero()[:, 0][owners.argsort(stable=True)].split(counts.tolist())
    last_tokens = [{readings.tokens[row] for row in rows.tolist()} for rows in own_rows]

    def is_mention(subject: int, row: int) -> bool:
        return readings.tokens[row] in last_tokens[subject] and subjects[subject] in readings.texts[row]

    def fit(parts: Sequence[range]) -> list[Tensor]:
        return [_fit_some(whitened, part, [own_rows[i] for i in part], is_mention, restraint) for part in parts]

    parts = [range(start, min(start + 128, len(subjects))) for start in range(0, len(subjects), 128)]
    return SubjectKeys(whitening, torch.cat(shared(fit, parts, device)))


def _fit_some(
    whitened: Tensor,
    subjects: range,
    own_rows: list[Tensor],
    is_mention: Callable[[int, int], bool],
    restraint: Restraint,
) -> Tensor:
    """Scores are in units of each state's last column, which is what thresholds multiply."""
    states, ones = whitened[:, :-1], whitened[:, -1]
    rows = pad_sequence([*own_rows, own_rows[0].new_zeros(1)], batch_first=True, padding_value=-1)[:-1]
    signs = (rows >= 0).float()
    own = functional.normalize(states[rows] * signs[..., None], dim=2)
    keys = _widest_margin(states[rows] * signs[..., None], signs * ones[rows], restraint.slack)
    for _ in range(ROUNDS):
        scores = (keys @ states.T - RAMP[0] * ones).scatter_(1, rows % len(states), -torch.inf)
        best, rivals = scores.topk(min(RIVALS_A_ROUND, len(states)))
        found = zip(subjects, rivals.tolist(), strict=True)
        same = torch.tensor([[is_mention(subject, row) for row in some] for subject, some in found], device=best.device)
        twins = (functional.normalize(states[rivals], dim=2) @ own.mT > TWIN_COSINE).any(2)
        counted = best.isfinite() & ~twins & ~same
        rows, signs = torch.cat([rows, rivals], dim=1), torch.cat([signs, -counted.float()], dim=1)
        least = ((signs > 0).float() - (signs < 0) * restraint.rival_score) * ones[rows]
        keys = _widest_margin(states[rows] * signs[..., None], least, restraint.slack)
    return keys


def _widest_margin(points: Tensor, least: Tensor, slack: float) -> Tensor:
    """The shortest keys with `points · key >= least`, or nearly so: a support vector machine for each, by its dual."""
    kernel = points @ points.mT + slack * torch.eye(points.shape[1], device=points.device)
    rate = 1 / kernel.abs().sum(2)
    weights = ahead = torch.zeros_like(least)
    for step in range(150):
        moved = (ahead + rate * (least - (kernel @ ahead[..., None])[..., 0])).clamp(min=0)
        weights, ahead = moved, moved + (moved - weights) * step / (step + 3)
    return (weights[:, None] @ points)[:, 0]
