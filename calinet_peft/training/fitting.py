"""The training loop: the loss on the facts, plus a penalty for firing on anchors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from calinet_peft.errors import CaliNetError
from calinet_peft.progress import progress_bar
from calinet_peft.training.objectives import Objective, jittered
from calinet_peft.training.slots import Slots

KEY_RATE = 0.003
VALUE_RATE = 0.03
ANCHOR_WEIGHT = 2.0
ANCHOR_NOISE = 0.5
ANCHOR_BATCH = 512
REVIEWS, THOROUGH_REVIEWS = 12, (3, 7)


class AnchorPenalty:
    """The mean disturbance over all anchors, estimated mostly from those that are close to firing."""

    def __init__(self, slots: Slots, whitened: Tensor) -> None:
        self.slots = slots
        self.whitened = whitened
        self.rerank()

    @torch.no_grad()
    def rerank(self) -> None:
        risk = torch.cat([self.slots.disturbance(rows, margin=0.2) for rows in self.whitened.split(4096)]).cpu()
        check_finite(risk)
        chances = 0.7 * risk / risk.sum().clamp(min=1e-9) + 0.3 / len(risk)
        self.chances = chances / chances.sum()

    def __call__(self, generator: torch.Generator) -> Tensor:
        rows = torch.multinomial(self.chances, ANCHOR_BATCH, replacement=True, generator=generator)
        weights = (1 / (self.chances[rows] * len(self.chances))).to(self.whitened.device)
        states = jittered(self.whitened[rows.to(self.whitened.device)], ANCHOR_NOISE, generator)
        return (self.slots.disturbance(states) * weights).mean()


def fit(objective: Objective, penalties: Sequence[AnchorPenalty], generator: torch.Generator) -> None:
    """Train the penalties' slots in place."""
    steps = objective.steps
    groups = [
        {"params": [parameter], "lr": rate}
        for slots in (penalty.slots for penalty in penalties)
        for parameter, rate in (
            (slots.keys, KEY_RATE),
            (slots.thresholds, KEY_RATE / 3),
            (slots.values, VALUE_RATE / slots.values.shape[1] ** 0.5),
        )
    ]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / 10, 2 * (1 - step / steps))
    )
    with progress_bar("Training slots", steps) as bar, torch.enable_grad():
        for step in range(1, steps + 1):
            loss = objective.loss(generator) + ANCHOR_WEIGHT * sum(penalty(generator) for penalty in penalties)
            check_finite(loss)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            review, since = divmod(step, -(-steps // REVIEWS))
            if since == 0 and step < steps:
                objective.review(thorough=review in THOROUGH_REVIEWS)
                for penalty in penalties:
                    penalty.rerank()
            bar.update()


def check_finite(*tensors: Tensor) -> None:
    """Stop a run whose numbers have blown up."""
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise CaliNetError(
            "Training diverged: it met values that are not finite. Nothing was saved. Run the model in float32 "
            "(--dtype float32), with the default activation."
        )
