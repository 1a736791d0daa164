"""A value for each subject, trained through the layers above it.

A value acts only where its subject is named. So each is a small problem of its own, and many share a batch.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from calinet_peft.facts.fact import Fact
from calinet_peft.hardware import fast_precision, unrounded
from calinet_peft.processes import add_up, own_share
from calinet_peft.scoring.base import Example, Scorer
from calinet_peft.training.fitting import check_finite
from calinet_peft.training.groups import adding
from calinet_peft.training.subject_keys import SubjectKeys
from calinet_peft.tuner.ffn import FFN

MOMENTUM = 0.6
DAMPING = 2.0
LESSON_CURVATURE = 0.3
TEMPERATURE = 0.4
BATCH_TOKENS = 768


@dataclass(frozen=True)
class Regimen:
    """How hard a value trains.

    Attributes:
        care: How many anchors it takes for each lesson.
        firmness: The weight of an anchor's loss.
        terms: How many terms it takes, even if it has learned its facts sooner.
        faintest: It practises at this strength and up, which leaves a margin for new wordings.
        preambles: The share of lessons that follow unrelated text.
        slips: The share of lessons that lose a small word.
        yields_above: The loss after the first term past which answer slots would serve it better.
    """

    care: float
    firmness: float
    terms: int
    faintest: float
    preambles: float
    slips: float
    yields_above: float = math.inf


@dataclass(frozen=True)
class Course:
    """What one subject's value trains on.

    Attributes:
        lessons: Its facts, without end.
        anchors: Other questions about it, without end.
        load: How many lessons it takes at each step.
        only_fact: Its one fact, if it may take a head start from other subjects' values.
    """

    lessons: Iterator[Example]
    anchors: Iterator[Example]
    load: int
    regimen: Regimen
    only_fact: Fact | None = None


class Exercise(NamedTuple):
    """A lesson or an anchor, for the subject whose number is `owner`."""

    owner: int
    example: Example
    anchor: bool
    faintest: float = 1.0
    weight: float = 1.0


class ValueTrainer:
    """Trains `values`, (subjects, width), which are in units of the residual stream's norm, `scale`."""

    def __init__(self, scorer: Scorer, ffn: FFN, keys: SubjectKeys, scale: float, generator: torch.Generator) -> None:
        self.scorer, self.ffn, self.keys, self.scale, self.generator = scorer, ffn, keys, scale, generator
        self.values = torch.zeros_like(keys.keys)
        self.momentum = torch.zeros_like(self.values)
        self.curvature = self.values.new_zeros(ffn.width, ffn.width)
        with fast_precision(scorer.model):
            self.logits = scorer.hurried()

    def step(self, cohort: list[int], exercises: Sequence[Exercise], rate: float, age: int) -> Tensor:
        """Move the cohort's values, which have taken `age` steps. Returns each one's mean loss on its lessons.

        The step is a natural gradient: directions that sway the answers about every subject are damped, so a value
        prefers those that sway only its own fact.
        """
        losses, gradients = self._shared_gradients(exercises)
        check_finite(losses, gradients)
        owners = torch.tensor([e.owner for e in exercises], device=losses.device)
        is_lesson = losses.new_tensor([not e.anchor for e in exercises])

        units = functional.normalize(gradients, dim=1)
        self.curvature += (units.T * (1 - is_lesson * (1 - LESSON_CURVATURE))) @ units
        identity = torch.eye(self.ffn.width, device=losses.device)
        damped = self.curvature / (DAMPING * self.curvature.diag().mean()).clamp(min=1e-9) + identity
        summed = torch.zeros_like(self.values).index_add_(0, owners, gradients)[cohort]
        directions = functional.normalize(torch.linalg.solve(damped, summed.T).T, dim=1)
        self.momentum[cohort] = self.momentum[cohort].lerp(directions, 1 - MOMENTUM)
        self.values[cohort] -= rate / (1 - MOMENTUM ** (age + 1)) * self.momentum[cohort]

        total, count = (owners.bincount(weights)[cohort] for weights in (losses * is_lesson, is_lesson))
        return total / count

    def _shared_gradients(self, exercises: Sequence[Exercise]) -> tuple[Tensor, Tensor]:
        """Each exercise's loss, and its gradient for its own subject's value. Processes split them, but draw alike."""
        faintness = torch.tensor([1 - e.faintest for e in exercises])
        for batch in self.scorer.batches([e.example for e in exercises], budget=BATCH_TOKENS):
            faintness[batch] *= torch.rand(len(batch), generator=self.generator)
        own = sorted(own_share(sorted(range(len(exercises)), key=lambda i: exercises[i].anchor)))
        losses, gradients = self.values.new_zeros(len(exercises)), self.values.new_zeros(len(exercises), self.ffn.width)
        with fast_precision(self.scorer.model), unrounded(self.scorer.model.get_output_embeddings()):
            losses[own], gradients[own] = self._gradients([exercises[i] for i in own], faintness[own])
        add_up(losses, gradients)
        return losses, gradients

    def _gradients(self, exercises: Sequence[Exercise], faintness: Tensor) -> tuple[Tensor, Tensor]:
        examples = [e.example for e in exercises]
        before = self._without_values(exercises)
        losses, gradients = self.values.new_zeros(len(examples)), self.values.new_zeros(len(examples), self.ffn.width)
        for batch in self.scorer.batches(examples, budget=BATCH_TOKENS):
            with torch.enable_grad():
                logits, nudges = self._with_values([exercises[i] for i in batch], faintness[batch])
                parts = logits.float().log_softmax(1).split([len(examples[i].labels) for i in batch])
                found = torch.stack(
                    [
                        _disturbance(part, before[i]) if i in before else _surprise(part, examples[i])
                        for i, part in zip(batch, parts, strict=True)
                    ]
                )
                weights = found.new_tensor([exercises[i].weight for i in batch])
                gradients[batch] = torch.autograd.grad(found, nudges, weights)[0]
            losses[batch] = found.detach()
        return losses, gradients

    @torch.no_grad()
    def _without_values(self, exercises: Sequence[Exercise]) -> dict[int, Tensor]:
        """The log-probabilities that each anchor should keep, by its place among the exercises."""
        places = [i for i, e in enumerate(exercises) if e.anchor]
        examples = [exercises[i].example for i in places]
        found: dict[int, Tensor] = {}
        for batch in self.scorer.batches(examples, budget=BATCH_TOKENS):
            chosen = [examples[i] for i in batch]
            parts = self.logits(chosen).float().log_softmax(1).split([len(e.labels) for e in chosen])
            found.update(zip((places[i] for i in batch), parts, strict=True))
        return found

    def _with_values(self, batch: Sequence[Exercise], faintness: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the change to each row's own value from which they can be differentiated."""
        owners = [e.owner for e in batch]
        nudges = (-faintness.to(self.values.device)[:, None] * self.values[owners]).requires_grad_()

        def delta(states: Tensor) -> Tensor:
            firing, awake = self.keys.firing(states.view(len(batch), -1, self.ffn.width), self.ffn.gated, owners)
            own = firing[range(len(batch)), :, torch.searchsorted(awake, awake.new_tensor(owners))]
            return (firing @ self.values[awake] + own[..., None] * nudges[:, None]) * self.scale

        with adding(self.ffn, delta):
            return self.logits([e.example for e in batch]), nudges


def _surprise(log_probs: Tensor, lesson: Example) -> Tensor:
    return functional.nll_loss(log_probs, torch.tensor(lesson.labels, device=log_probs.device), reduction="sum")


def _disturbance(log_probs: Tensor, before: Tensor) -> Tensor:
    """The KL divergence from the unedited model. Both are sharpened, since the top tokens are those that get said."""
    now, then = ((each / TEMPERATURE).log_softmax(1) for each in (log_probs, before))
    return functional.kl_div(now, then, reduction="sum", log_target=True)
