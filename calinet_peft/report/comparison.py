"""Set two snapshots of a model side by side."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from calinet_peft.evaluation.cka import FactAssessment
from calinet_peft.evaluation.evaluation_set import Prediction, Snapshot
from calinet_peft.evaluation.locality import EDITED_SUBJECTS
from calinet_peft.evaluation.removed import Removal
from calinet_peft.facts.fact import ABSTENTION, Fact


@dataclass(frozen=True)
class Trial:
    """One prompt's answer without the adapter (None if there is no adapter) and with it, and that one's fault."""

    prompt: str
    before: str | None
    after: str
    correct_before: bool | None
    correct: bool | None
    fault: str | None = None


@dataclass(frozen=True)
class FactResult:
    """What became of one fact.

    Attributes:
        row_prompt: The row's own prompt, if it had one.
        wordings: Where its wordings came from: "library", "generic", "templates" or "prompt".
        calibrated: Whether this run chose it for correction. None in an evaluation.
        first_wording: The answer in the wording that CKA scores.
        answers: The answers in the test wordings.
        correct: Whether all of these answers are right.
        problem: Why the model can never say it.
        aliases: Other answers that count as right.
        subject_aliases: The other names that the table gave its subject.
    """

    subject: str
    relation: str
    object: str
    row_prompt: str | None
    wordings: str
    calibrated: bool | None
    cka_before: float | None
    cka: float | None
    first_wording: Trial
    answers: list[Trial]
    correct: bool
    problem: str | None
    aliases: list[str] = field(default_factory=list)
    subject_aliases: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class SideEffect:
    """Of `count` prompts of one kind, the share whose answer is `unchanged`, and the rest."""

    kind: str
    count: int
    unchanged: float
    changes: list[Trial]


@dataclass(frozen=True)
class RemovedFact:
    """A fact that was "withdrawn" or "replaced" (`how`). Its `answers` are correct if they do not give its object."""

    subject: str
    relation: str
    object: str
    how: str
    answers: list[Trial]
    still_said: bool

    @property
    def base_says_it(self) -> bool:
        """Wherever the adapted model does."""
        return not any(trial.correct_before and not trial.correct for trial in self.answers)


def compare_facts(
    facts: Sequence[Fact], before: Snapshot | None, after: Snapshot, calibrated: Container[Fact] | None = None
) -> list[FactResult]:
    """One result for each fact, in order."""
    results = []
    for i, (fact, now) in enumerate(zip(facts, after.assessments, strict=True)):
        then = before.assessments[i] if before else None
        first = _trial(then, now)
        answers = [_trial(before.answers[i][j] if before else None, said) for j, said in enumerate(after.answers[i])]
        results.append(
            FactResult(
                subject=fact.subject,
                relation=fact.relation,
                object=fact.object,
                row_prompt=fact.prompt,
                wordings=now.wordings,
                calibrated=None if calibrated is None else fact in calibrated,
                cka_before=then.cka if then else None,
                cka=now.cka,
                first_wording=first,
                answers=answers,
                correct=all(trial.correct for trial in (first, *answers)),
                problem=now.problem,
                aliases=list(fact.aliases),
                subject_aliases=list(fact.subject_aliases),
            )
        )
    return results


def compare_locality(before: Snapshot, after: Snapshot, abstains: bool = False) -> list[SideEffect]:
    """What else changed. A fact to keep counts only if the base model had it right.

    A well-known fact that is wrong both times is a kind of its own, since a taught answer may have replaced the guess.
    Where the adapter `abstains`, an abstention on an edited subject was asked for, and is no side effect.
    """
    groups = {}
    for kind, said in after.locality.items():
        trials = [_trial(*pair) for pair in zip(before.locality[kind], said, strict=True)]
        groups[kind] = [trial for trial in trials if trial.correct_before is not False]
        if kind == "nearby_facts":
            wrong = (t for t in trials if not (t.correct_before or t.correct))
            groups["nearby_guesses"] = [Trial(t.prompt, t.before, t.after, None, None) for t in wrong]
    effects = []
    for kind, trials in groups.items():
        changes = [t for t in trials if (t.before != t.after if t.correct is None else not t.correct)]
        changes = [t for t in changes if not (abstains and kind in EDITED_SUBJECTS and t.after == ABSTENTION)]
        if trials:
            effects.append(SideEffect(kind, len(trials), 1 - len(changes) / len(trials), changes))
    return effects


def compare_removed(removed: Sequence[Removal], before: Snapshot, after: Snapshot) -> list[RemovedFact]:
    results = []
    for removal, then, now in zip(removed, before.removed, after.removed, strict=True):
        fact, trials = removal.fact, [_trial(*pair) for pair in zip(then, now, strict=True)]
        said = not all(trial.correct for trial in trials)
        results.append(RemovedFact(fact.subject, fact.relation, fact.object, removal.how, trials, said))
    return results


def _trial(before: Prediction | FactAssessment | None, after: Prediction | FactAssessment) -> Trial:
    was, was_correct = (before.answer, before.correct) if before else (None, None)
    return Trial(after.prompt, was, after.answer, was_correct, after.correct, after.fault)
