"""A value for each subject, trained through the layers above it.

A value acts only where its subject is named. So each is a small problem of its own, many share a batch, and each
stops when it is solved.
"""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from calinet_peft.facts.fact import Fact
from calinet_peft.hardware import fast_precision, unrounded
from calinet_peft.processes import add_up, by_main, own_share
from calinet_peft.progress import progress_bar
from calinet_peft.scoring.base import Example, Scorer
from calinet_peft.training.fitting import check_finite
from calinet_peft.training.groups import adding
from calinet_peft.training.head_starts import HeadStarts, waves
from calinet_peft.training.resuming import Stage
from calinet_peft.training.subject_keys import SubjectKeys
from calinet_peft.tuner.ffn import FFN


class Term(NamedTuple):
    """Its steps, their length in units of the stream's norm, and the loss above which a subject then gives up."""

    steps: int
    rate: float
    hopeless: float


TERMS = (Term(12, 0.55, 14.0), Term(8, 0.33, 5.0), Term(6, 0.3, 3.0), Term(6, 0.25, 2.0), Term(6, 0.2, 0.0))
SHORT_TERMS = (Term(4, 0.33, math.inf), Term(4, 0.4, 14.0), Term(5, 0.35, 8.0), *TERMS[2:])  # after a head start
SOLVED = 0.5  # a lesson's mean loss over the end of a term
TAG = 0.2  # values that give way to answer slots shrink by this, since they need only mark their subjects
MOMENTUM = 0.6
DAMPING = 2.0
LESSON_CURVATURE = 0.3
TEMPERATURE = 0.4
COHORT = 256
SMALLEST_STEP = 16  # lessons: a pass over fewer costs as much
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


class _Exercise(NamedTuple):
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
        self.lately = self.values.new_zeros(len(SHORT_TERMS), len(self.values))  # the losses at the end of each term
        self.steps = self.taken = 0  # `taken` by the interrupted run that this one resumes
        with fast_precision(scorer.model):
            self.logits = scorer.hurried()

    def train(self, courses: Mapping[int, Course], alone: bool, pioneers: int) -> None:
        """Train some subjects from nothing. Those that can borrow from them follow in waves, each with a head start.

        Args:
            alone: No answer slots will follow, so no subject gives up.
            pioneers: How many of the subjects that could borrow go first.
        """
        self.stage = Stage("values")
        self.taken = 0 if self.stage.saved is None else self._restore(*self.stage.saved)
        facts = {pupil: course.only_fact for pupil, course in courses.items() if course.only_fact}
        lenders, *later = waves(random.Random(0).sample(list(facts), len(facts)), pioneers) or [[]]
        followers = {pupil for wave in later for pupil in wave}
        first = {pupil: course for pupil, course in courses.items() if pupil not in followers}

        with progress_bar("Training subject slots", TERMS[0].steps * len(first)) as bar:
            self._term(first, 0, TERMS, bar)
        if not alone and self._out_of_depth(first, self.lately[0]):
            if followers:
                with progress_bar("Marking the other subjects", TERMS[0].steps * len(followers)) as bar:
                    self._term({pupil: courses[pupil] for pupil in sorted(followers)}, 0, TERMS, bar)
            self.values *= TAG
            return
        self._refine(first, TERMS, alone, "Refining subject slots")
        if later:
            self._follow(courses, HeadStarts(self.scorer, facts), lenders, later, alone)

    def _follow(
        self, courses: Mapping[int, Course], starts: HeadStarts, lenders: list[int], later: list[list[int]], alone: bool
    ) -> None:
        with progress_bar("Training the other subjects", sum(map(len, later))) as bar:
            for wave in later:
                if self.steps >= self.taken:
                    self.values[wave] = by_main(partial(starts.of, wave, lenders, self.values), self.values.device)
                own = {pupil: courses[pupil] for pupil in wave}
                self._term(own, 0, SHORT_TERMS, None)
                self._refine(own, SHORT_TERMS, alone, "")
                lenders = [*lenders, *wave]
                bar.update(len(wave))

    def _refine(self, courses: Mapping[int, Course], terms: Sequence[Term], alone: bool, label: str) -> None:
        """Further terms for the subjects that need them and are within reach."""
        for number, (last, term) in enumerate(pairwise(terms), 1):
            losses = self.lately[number - 1].tolist()
            courses = {
                pupil: course
                for pupil, course in courses.items()
                if (alone or losses[pupil] < last.hopeless)
                and (losses[pupil] > SOLVED or number < course.regimen.terms)
            }
            if not courses:
                return
            with progress_bar(label, term.steps * len(courses)) as bar:
                self._term(courses, number, terms, bar)

    def _term(self, courses: Mapping[int, Course], number: int, terms: Sequence[Term], bar: tqdm | None) -> None:
        (steps, rate, _), age = terms[number], sum(term.steps for term in terms[:number])
        pupils = list(courses)
        repeats = min(4, -(-SMALLEST_STEP // sum(course.load for course in courses.values())))
        for step in range(steps):
            length = rate * min(1, 2 * (1 - step / steps)) / (1 - MOMENTUM ** (age + step + 1))
            for start in range(0, len(pupils), COHORT):
                cohort = pupils[start : start + COHORT]
                exercises = [e for pupil in cohort for e in self._set(pupil, courses[pupil], repeats)]
                if self.steps >= self.taken:  # courses cannot be saved, so a resumed run draws from them again
                    self.lately[number, cohort] += self._step(cohort, exercises, length) * (step >= steps - 3) / 3
                if bar is not None:
                    bar.update(len(cohort))
            self.steps += 1
            if self.steps > self.taken:
                self.stage.save(self._state, final=step == steps - 1)
        # Rounding may differ between devices, and every process must keep the same pupils.
        self.values, self.lately = by_main(lambda: (self.values, self.lately), self.values.device)

    def _state(self) -> tuple[int, Tensor, list[Tensor]]:
        return self.steps, self.generator.get_state(), [self.values, self.momentum, self.curvature, self.lately]

    def _restore(self, steps: int, draws: Tensor, tensors: list[Tensor]) -> int:
        self.generator.set_state(draws.cpu())
        self.values, self.momentum, self.curvature, self.lately = tensors
        return steps

    def _out_of_depth(self, courses: Mapping[int, Course], losses: Tensor) -> bool:
        """Whether most subjects learn too slowly, and have the wordings that answer slots need to take over."""
        far = [losses[pupil].item() > course.regimen.yields_above for pupil, course in courses.items()]
        return sum(far) > len(far) / 2

    def _set(self, pupil: int, course: Course, repeats: int) -> list[_Exercise]:
        lessons = course.load * repeats
        due = [int((self.steps + pupil + turn) * lessons * course.regimen.care) for turn in (0, 1)]
        anchors = islice(course.anchors, due[1] - due[0] if self.steps else 0)
        return [
            *(_Exercise(pupil, example, False, course.regimen.faintest) for example in islice(course.lessons, lessons)),
            *(_Exercise(pupil, example, True, weight=course.regimen.firmness) for example in anchors),
        ]

    def _step(self, cohort: list[int], exercises: Sequence[_Exercise], length: float) -> Tensor:
        """Move the cohort's values. Returns each one's mean loss on its lessons.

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
        self.values[cohort] -= length * self.momentum[cohort]

        total, count = (owners.bincount(weights)[cohort] for weights in (losses * is_lesson, is_lesson))
        return total / count

    def _shared_gradients(self, exercises: Sequence[_Exercise]) -> tuple[Tensor, Tensor]:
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

    def _gradients(self, exercises: Sequence[_Exercise], faintness: Tensor) -> tuple[Tensor, Tensor]:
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
    def _without_values(self, exercises: Sequence[_Exercise]) -> dict[int, Tensor]:
        """The log-probabilities that each anchor should keep, by its place among the exercises."""
        places = [i for i, e in enumerate(exercises) if e.anchor]
        examples = [exercises[i].example for i in places]
        found: dict[int, Tensor] = {}
        for batch in self.scorer.batches(examples, budget=BATCH_TOKENS):
            chosen = [examples[i] for i in batch]
            parts = self.logits(chosen).float().log_softmax(1).split([len(e.labels) for e in chosen])
            found.update(zip((places[i] for i in batch), parts, strict=True))
        return found

    def _with_values(self, batch: Sequence[_Exercise], faintness: Tensor) -> tuple[Tensor, Tensor]:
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
