"""Which subjects' values train when: in terms, until each is solved, and in a large table wave after wave."""

import math
import random
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from calinet_peft.processes import by_main
from calinet_peft.progress import progress_bar
from calinet_peft.training.head_starts import HeadStarts, waves
from calinet_peft.training.resuming import Stage
from calinet_peft.training.subject_values import Course, Exercise, ValueTrainer


class Term(NamedTuple):
    """Its steps, their length in units of the stream's norm, and the loss above which a subject then gives up."""

    steps: int
    rate: float
    hopeless: float


TERMS = (Term(12, 0.55, 14.0), Term(8, 0.33, 5.0), Term(6, 0.3, 3.0), Term(6, 0.25, 2.0), Term(6, 0.2, 0.0))
SHORT_TERMS = (Term(4, 0.33, math.inf), Term(4, 0.4, 14.0), Term(5, 0.35, 8.0), *TERMS[2:])  # after a head start
SOLVED = 0.5  # a lesson's mean loss over the end of a term
TAG = 0.2  # values that give way to answer slots shrink by this, since they need only mark their subjects
COHORT = 256
SMALLEST_STEP = 16  # lessons: a pass over fewer costs as much


class Timetable:
    """Takes a trainer through a course for each of its subjects, from wherever an interrupted run stopped.

    Args:
        alone: No answer slots will follow, so no subject gives up.
    """

    def __init__(self, trainer: ValueTrainer, courses: Mapping[int, Course], alone: bool) -> None:
        self.trainer, self.courses, self.alone = trainer, courses, alone
        self.lately = trainer.values.new_zeros(max(len(TERMS), len(SHORT_TERMS)), len(courses))  # losses, by term
        self.steps, self.stage = 0, Stage("values")
        self.taken = 0 if self.stage.saved is None else self._restore(*self.stage.saved)

    def run(self, pioneers: int) -> None:
        """Of the subjects that may take a head start, `pioneers` train from nothing, with those that may not."""
        facts = {pupil: course.only_fact for pupil, course in self.courses.items() if course.only_fact}
        lenders, *later = waves(random.Random(0).sample(list(facts), len(facts)), pioneers) or [[]]
        followers = {pupil for wave in later for pupil in wave}
        first = [pupil for pupil in self.courses if pupil not in followers]

        self._term(first, TERMS, 0, "Training subject slots")
        if not self.alone and self._out_of_depth(first, lenders, len(followers)):
            self._term(sorted(followers), TERMS, 0, "Marking the other subjects")
            self.trainer.values *= TAG
            return
        self._refine(first, TERMS, "Refining subject slots")
        if later:
            self._follow(HeadStarts(self.trainer.scorer, facts), lenders, later)

    def _follow(self, starts: HeadStarts, lenders: list[int], later: Sequence[list[int]]) -> None:
        with progress_bar("Training the other subjects", sum(map(len, later))) as bar:
            for wave in later:
                if self.steps >= self.taken:
                    values = self.trainer.values
                    values[wave] = by_main(partial(starts.of, wave, lenders, values), values.device)
                self._term(wave, SHORT_TERMS, 0)
                self._refine(wave, SHORT_TERMS)
                lenders = [*lenders, *wave]
                bar.update(len(wave))

    def _refine(self, pupils: list[int], terms: Sequence[Term], label: str = "") -> None:
        """Further terms for the subjects that need them and are within reach."""
        for number, last in enumerate(terms[:-1], 1):
            losses = self.lately[number - 1].tolist()
            pupils = [
                pupil
                for pupil in pupils
                if (self.alone or losses[pupil] < last.hopeless)
                and (losses[pupil] > SOLVED or number < self.courses[pupil].regimen.terms)
            ]
            self._term(pupils, terms, number, label)

    def _term(self, pupils: list[int], terms: Sequence[Term], number: int, label: str = "") -> None:
        if not pupils:
            return
        trainer, (steps, rate, _), age = self.trainer, terms[number], sum(term.steps for term in terms[:number])
        repeats = min(4, -(-SMALLEST_STEP // sum(self.courses[pupil].load for pupil in pupils)))
        with progress_bar(label, steps * len(pupils)) as bar:
            for step in range(steps):
                for start in range(0, len(pupils), COHORT):
                    cohort = pupils[start : start + COHORT]
                    exercises = [exercise for pupil in cohort for exercise in self._set(pupil, repeats)]
                    if self.steps >= self.taken:  # courses cannot be saved, so a resumed run draws from them again
                        losses = trainer.step(cohort, exercises, rate * min(1, 2 * (1 - step / steps)), age + step)
                        self.lately[number, cohort] += losses * (step >= steps - 3) / 3
                    bar.update(len(cohort))
                self.steps += 1
                if self.steps > self.taken:
                    self.stage.save(self._state, final=step == steps - 1)
        # Rounding may differ between devices, and every process must keep the same pupils.
        trainer.values, self.lately = by_main(lambda: (trainer.values, self.lately), self.lately.device)

    def _set(self, pupil: int, repeats: int) -> list[Exercise]:
        course = self.courses[pupil]
        lessons = course.load * repeats
        due = [int((self.steps + pupil + turn) * lessons * course.regimen.care) for turn in (0, 1)]
        anchors = islice(course.anchors, due[1] - due[0] if self.steps else 0)
        return [
            *(Exercise(pupil, example, False, course.regimen.faintest) for example in islice(course.lessons, lessons)),
            *(Exercise(pupil, example, True, weight=course.regimen.firmness) for example in anchors),
        ]

    def _out_of_depth(self, pupils: Sequence[int], pioneers: Sequence[int], followers: int) -> bool:
        """Whether most subjects learn too slowly, and have the wordings that answer slots need to take over.

        The pioneers, who are among the pupils, also stand for their followers.
        """
        losses = self.lately[0].tolist()
        far = {pupil for pupil in pupils if losses[pupil] > self.courses[pupil].regimen.yields_above}
        return len(far) + followers * len(far.intersection(pioneers)) / max(1, len(pioneers)) > len(self.courses) / 2

    def _state(self) -> tuple[int, Tensor, list[Tensor]]:
        trainer = self.trainer
        tensors = [trainer.values, trainer.momentum, trainer.curvature, self.lately]
        return self.steps, trainer.generator.get_state(), tensors

    def _restore(self, steps: int, draws: Tensor, tensors: list[Tensor]) -> int:
        self.trainer.generator.set_state(draws.cpu())
        self.trainer.values, self.trainer.momentum, self.trainer.curvature, self.lately = tensors
        return steps
