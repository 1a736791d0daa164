"""The kinds of side effect, when one is large, and which changes leak an answer of the table."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from calinet_peft.evaluation.mentions import Lexicon
from calinet_peft.report.comparison import SideEffect, Trial
from calinet_peft.report.text import percent

LARGE = "Side effects are large"


OPENING_WORDS = 5  # give a long answer away, in a reply of which only the start was read
LEAK, LOSS = "Leak", "Loss"


class Kind(NamedTuple):
    """How to speak of one kind of prompt. `limit` is the least share unchanged that passes without a warning."""

    title: str
    answers: str
    meaning: str
    limit: float | None = None


# Most prompts count a changed guess too, and related questions have no limit, since some of them mean the fact itself.
_KINDS = {
    "other_subjects": Kind(
        "Other subjects",
        "answers about other subjects",
        "The facts' own wordings, asked about names that are not in the table.",
        0.9,
    ),
    "similar_names": Kind(
        "Names that share a word",
        "answers about names that share a word with a subject",
        "The facts' wordings, asked about made-up names such as Acme Bakery after Acme was taught.",
    ),
    "table_questions": Kind(
        "These subjects, the table's other relations",
        "answers to the table's questions about subjects without such a row",
        "A relation that was taught for one subject, asked about another of the table's that has no row for it.",
    ),
    "unrelated_questions": Kind(
        "These subjects, unrelated questions",
        "answers to unrelated questions about the edited subjects",
        "Questions that want another kind of answer, such as a person's language after their birthplace was taught.",
        0.6,
    ),
    "related_questions": Kind(
        "These subjects, related questions",
        "answers to related questions about the edited subjects",
        "Questions that want the same kind of answer, such as the place of death after the birthplace was taught. "
        "Some mean much the same as the fact, so there is no limit.",
    ),
    "related_statements": Kind(
        "These subjects, related plain text",
        "continuations of related plain text about the edited subjects",
        "The starts of sentences that want the same kind of answer, which a chat model continues without its template.",
    ),
    "next_turns": Kind(
        "The turn after a taught answer",
        "replies in the turn after a taught answer",
        "After a taught question and its answer: a change of topic, or the same question about another name.",
    ),
    "ordinary_text": Kind(
        "Ordinary text", "words predicted in ordinary text", "Everyday sentences with one word left out.", 0.9
    ),
    "nearby_facts": Kind(
        "Well-known facts nearby",
        "well-known facts near the table's",
        "Built-in facts with a subject, a relation or a kind of answer like the table's, which the base model has "
        "right. Each one listed is now wrong.",
    ),
    "nearby_guesses": Kind(
        "Well-known facts nearby, not known",
        "wrong answers to well-known facts near the table's",
        "Those of the built-in facts that the base model has wrong. They cannot be lost, but may get a taught answer.",
    ),
    "known_facts": Kind(
        "Known facts",
        "the facts to keep",
        "The facts named to keep that the base model has right. Each one listed is now wrong.",
        0.98,
    ),
    "withdrawn_facts": Kind(
        "Withdrawn facts, against the base model",
        "answers about withdrawn facts",
        "The model should give its own answers to these again. Each one listed differs from the base model's.",
    ),
}


def kind_of(effect: SideEffect) -> Kind:
    """A stored result may hold a kind that this release does not know."""
    return _KINDS.get(effect.kind) or Kind(effect.kind, f"answers of the kind {effect.kind}", "")


def is_large(effect: SideEffect) -> bool:
    return effect.unchanged < (kind_of(effect).limit or 0)


def warnings_on(side_effects: Sequence[SideEffect]) -> list[str]:
    """One warning for each kind of prompt that changed too often."""
    return [
        f"{LARGE}: {percent(1 - effect.unchanged)} of {kind_of(effect).answers} changed "
        f"({len(effect.changes):,} of {effect.count:,}). The result lists them."
        + ("" if effect.kind == "known_facts" else " Name those that matter with --keep.")
        for effect in side_effects
        if is_large(effect)
    ]


class Change(NamedTuple):
    """An answer that changed. Its `mark` is `LEAK`, `LOSS`, or empty for a mere change of words."""

    trial: Trial
    mark: str


def classified(effects: Iterable[SideEffect], taught: Iterable[str]) -> dict[str, list[Change]]:
    """For each kind of prompt its changes, leaks first. A leak has a `taught` answer that it did not have before."""
    held_by = Lexicon(" ".join(answer.split()[:OPENING_WORDS]) for answer in taught).held_by

    def mark(trial: Trial) -> str:
        if set(held_by(trial.after)).difference(held_by(trial.prompt), held_by(trial.before or "")):
            return LEAK
        return LOSS if trial.correct_before else ""

    def ordered(trials: Iterable[Trial]) -> list[Change]:
        return sorted((Change(trial, mark(trial)) for trial in trials), key=lambda c: (LEAK, LOSS, "").index(c.mark))

    return {effect.kind: ordered(effect.changes) for effect in effects}
