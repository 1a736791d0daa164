"""Which side effects give an answer of the table where it does not belong."""

from collections.abc import Iterable
from typing import NamedTuple

from calinet_peft.evaluation.mentions import Lexicon
from calinet_peft.report.comparison import SideEffect, Trial

OPENING_WORDS = 5  # give a long answer away, in a reply of which only the start was read
LEAK, LOSS = "Leak", "Loss"


class Change(NamedTuple):
    """An answer that changed. Its `mark` is `LEAK`, `LOSS`, or empty for a mere change of words."""

    trial: Trial
    mark: str


def classified(effects: Iterable[SideEffect], taught: Iterable[str]) -> dict[str, list[Change]]:
    """For each kind of prompt its changes, leaks first. A leak has a `taught` answer that it did not have before."""
    answers = Lexicon(" ".join(answer.split()[:OPENING_WORDS]) for answer in taught)

    def mark(trial: Trial) -> str:
        known = {mention.answer for text in (trial.prompt, trial.before or "") for mention in answers.find(text)}
        if any(mention.answer not in known for mention in answers.find(trial.after)):
            return LEAK
        return LOSS if trial.correct_before else ""

    def ordered(trials: Iterable[Trial]) -> list[Change]:
        return sorted((Change(trial, mark(trial)) for trial in trials), key=lambda c: (LEAK, LOSS, "").index(c.mark))

    return {effect.kind: ordered(effect.changes) for effect in effects}
