"""The training loop: the loss on the facts, plus a penalty for firing on anchors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from calinet_peft.processes import add_up, own_generator, portion, process_count, shared
from calinet_peft.progress import progress_bar
from calinet_peft.training.objectives import Objective, Stateful, jittered
from calinet_peft.training.resuming import DeadEndError, Stage
from calinet_peft.training.shelves import ROWS_AT_ONCE
from calinet_peft.training.slots import Slots

KEY_RATE = 0.003
VALUE_RATE = 0.03
ANCHOR_WEIGHT = 2.0
# Our text is a tiny sample. Without a margin on it, slots fire on about one token in a hundred of other text.
TEXT_WEIGHT, TEXT_MARGIN = 8.0, 0.3
ANCHOR_NOISE = 0.5
ANCHOR_BATCH = 512
REVIEWS, THOROUGH_REVIEWS = 12, (3, 7)


class AnchorPenalty:
    """The mean disturbance over all anchors, estimated mostly from those that are close to firing.

    Args:
        margin: How far below its threshold each slot must stay.
    """

    def __init__(self, slots: Slots, whitened: Tensor, weight: float = ANCHOR_WEIGHT, margin: float = 0.0) -> None:
        self.slots, self.whitened, self.weight, self.margin = slots, whitened, weight, margin
        self.rerank()

    @torch.no_grad()
    def rerank(self) -> None:
        def risks(batches: Sequence[Tensor]) -> list[Tensor]:
            return [self.slots.disturbance(rows, self.margin + 0.2).cpu() for rows in batches]

        risk = torch.cat(shared(risks, self.whitened.split(4096)))
        check_finite(risk)
        chances = 0.7 * risk / risk.sum().clamp(min=1e-9) + 0.3 / len(risk)
        self.chances = chances / chances.sum()

    def __call__(self, generator: torch.Generator) -> Tensor:
        rows = torch.multinomial(self.chances, portion(ANCHOR_BATCH), replacement=True, generator=generator)
        weights = (1 / (self.chances[rows] * len(self.chances))).to(self.whitened.device)
        states = jittered(self.whitened[rows.to(self.whitened.device)], ANCHOR_NOISE, generator)
        return self.weight * (self.slots.disturbance(states, self.margin) * weights).mean()

    def state_dict(self) -> dict[str, Any]:
        return {"chances": self.chances}

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        self.chances = state["chances"].cpu()


def fit(objective: Objective, penalties: Sequence[AnchorPenalty], generator: torch.Generator) -> None:
    """Train the penalties' slots in place."""
    steps = objective.steps
    groups = [
        {"params": [parameter], "lr": rate}
        for slots in dict.fromkeys(penalty.slots for penalty in penalties)
        for parameter, rate in (
            (slots.keys, KEY_RATE),
            (slots.thresholds, KEY_RATE / 3),
            (slots.values, VALUE_RATE / slots.values.shape[1] ** 0.5),
        )
    ]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
    schedule = LambdaLR(optimizer, lambda step: min(1, (step + 1) / 10, 2 * (1 - step / steps)))

    def loss(own: torch.Generator) -> Tensor:
        return objective.loss(own) + sum(penalty(own) for penalty in penalties)

    def review(step: int) -> None:
        number, since = divmod(step, -(-steps // REVIEWS))
        if since == 0 and step < steps:
            check_finite(*(parameter for group in optimizer.param_groups for parameter in group["params"]))
            objective.review(thorough=number in THOROUGH_REVIEWS)
            for penalty in penalties:
                penalty.rerank()

    descend(loss, schedule, steps, generator, review, [objective, *penalties])


def descend(
    loss: Callable[[torch.Generator], Tensor],
    schedule: LambdaLR,
    steps: int,
    generator: torch.Generator,
    after_step: Callable[[int], None] = lambda step: None,
    changing: Sequence[Stateful] = (),
) -> None:
    """Step the schedule's optimizer, on the mean of the processes' losses, from wherever an earlier run stopped."""
    optimizer, stage = schedule.optimizer, Stage("slots")
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    parts: list[Stateful] = [optimizer, schedule, *changing]

    def state() -> tuple[Tensor, list[Tensor], list[dict[str, Any]]]:
        return generator.get_state(), parameters, [part.state_dict() for part in parts]

    if stage.saved is not None:
        draws, weights, states = stage.saved
        generator.set_state(draws.cpu())
        for parameter, weight in zip(parameters, weights, strict=True):
            parameter.data.copy_(weight)
        for part, saved in zip(parts, states, strict=True):
            part.load_state_dict(saved)

    with progress_bar("Training slots", steps, schedule.last_epoch) as bar, torch.enable_grad():
        for step in range(schedule.last_epoch + 1, steps + 1):
            check_finite(found := loss(own_generator(generator)))
            optimizer.zero_grad()
            (found / process_count()).backward()
            add_up(*(parameter.grad for parameter in parameters))
            optimizer.step()
            schedule.step()
            after_step(step)
            stage.save(state, final=step == steps)
            bar.update()


def check_finite(*tensors: Tensor) -> None:
    """Stop a run whose numbers have blown up."""
    if not all(rows.isfinite().all() for tensor in tensors for rows in torch.atleast_1d(tensor).split(ROWS_AT_ONCE)):
        raise DeadEndError(
            "Training diverged: it met values that are not finite. Nothing was saved. Run the model in float32 "
            "(--dtype float32), with the default activation."
        )
