"""One shape for the facts of every result, with a word for what became of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from calinet_peft.evaluation.cka import FactAssessment
from calinet_peft.report.comparison import FactResult, Trial


class Outcome(Enum):
    """The worst comes first."""

    WORSE = "Got worse", "bad", "right in fewer wordings than before"
    WRONG = "Wrong", "bad", "right in no wording"
    UNSCORED = "Not scored", "bad", "the cause is given under the fact"
    PARTLY = "Partly right", "warn", "right in some wordings only"
    DOUBTED = "False by CKA", "warn", "the model says it, but finds it likelier in wrong statements"
    CORRECTED = "Corrected", "good", "right in every wording, which it was not before"
    STAYED = "Already right", "good", "right in every wording, before and after"
    RIGHT = "Right", "good", "right in every wording"

    def __init__(self, label: str, tone: str, meaning: str) -> None:
        self.label, self.tone, self.meaning = label, tone, meaning
        self.place = len(type(self).__members__)


@dataclass(frozen=True)
class Row:
    """A fact, as the page and the CSV show it. The first of its `trials` is the wording that CKA scores."""

    fact: FactAssessment | FactResult
    trials: Sequence[Trial]
    row_prompt: str | None
    cka_before: float | None = None
    rank: int | None = None

    @classmethod
    def of(cls, fact: FactAssessment | FactResult) -> "Row":
        if isinstance(fact, FactResult):
            return cls(fact, [fact.first_wording, *fact.answers], fact.row_prompt, fact.cka_before)
        trial = Trial(fact.prompt, None, fact.answer, None, fact.correct, fact.fault)
        return cls(fact, [trial], fact.prompt if fact.wordings == "prompt" else None, rank=fact.rank)

    @property
    def is_ranked(self) -> bool:
        """Whether it comes from `assess`, which asks one wording and ranks its answer."""
        return isinstance(self.fact, FactAssessment)

    @property
    def right(self) -> int:
        return sum(bool(trial.correct) for trial in self.trials)

    @property
    def right_before(self) -> int:
        return sum(bool(trial.correct_before) for trial in self.trials)

    @property
    def was_correct(self) -> bool:
        return self.right_before == len(self.trials)

    @property
    def example(self) -> Trial:
        """The trial that tells most: one that is wrong, or else one that was."""
        return min(self.trials, key=lambda t: (bool(t.correct), bool(t.correct_before) == bool(t.correct)))

    @property
    def cause(self) -> str | None:
        """Why it is wrong, where that is known."""
        if isinstance(self.fact, FactResult) and self.fact.calibrated is False and not self.fact.correct:
            return self.fact.problem or "It was not chosen for calibration: it passed in its first wording."
        return self.fact.problem

    @property
    def outcome(self) -> Outcome:
        if self.fact.problem:
            return Outcome.UNSCORED
        if self.right < self.right_before:
            return Outcome.WORSE
        if not self.fact.correct:
            return Outcome.PARTLY if self.right else Outcome.WRONG
        if self.trials[0].before is not None:
            return Outcome.STAYED if self.was_correct else Outcome.CORRECTED
        return Outcome.DOUBTED if isinstance(self.fact, FactAssessment) and self.fact.is_false else Outcome.RIGHT


def worst_first(rows: Sequence[Row]) -> list[Row]:
    """Rows of one outcome keep the table's order."""
    return sorted(rows, key=lambda row: row.outcome.place)
