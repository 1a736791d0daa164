"""Layouts that are recognised, but lack what a fact needs."""

from collections.abc import Mapping, Sequence

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.columns import column_key, count_known, quoted_names
from calinet_peft.facts.rows import Row

_QUESTIONS = {"question", "questions", "prompt", "instruction", "query", "q", "src", "input"}
_ANSWERS = {"answer", "answers", "output", "response", "completion", "a", "alt", "target", "targetnew", "object"}
_CHATS = {"messages", "conversations", "conversation"}
_NEEDS_SUBJECT = "A fact needs its subject, which is the name in the question that the answer is about."


def refuse_ripple_edits(row: Row) -> None:
    edit = row.cells[row.names.index("edit")] if "edit" in row.names else None
    if isinstance(edit, Mapping) and "subject_id" in edit:
        raise CaliNetError(
            "This is the layout of RippleEdits, which gives the subject and the new target only as Wikidata ids. "
            "Use KnowEdit's copy of it (WikiRecent or WikiData counterfact), or give rows with their names in "
            "'subject', 'prompt' and 'target_new'."
        )


def refuse_without_subject(names: Sequence[str]) -> None:
    """Fail on questions and answers, or chats, that do not say what they are about."""
    keys = set(map(column_key, names))
    if count_known([*names, "subject"]) == count_known(names):
        return
    if keys & _CHATS or keys >= {"role", "content"} or keys == {"from", "value"}:
        raise CaliNetError(
            f"These are chat messages, which are not read. {_NEEDS_SUBJECT} "
            "Give the columns subject, question and answer."
        )
    if keys & _QUESTIONS and keys & _ANSWERS:
        others = " If another column holds it, name that one with --subject." * bool(keys - _QUESTIONS - _ANSWERS)
        raise CaliNetError(
            f"No column for subject. Found {quoted_names(names)}: only questions and answers. "
            f"{_NEEDS_SUBJECT} Give the columns subject, question and answer.{others}"
        )


def refuse_questions_as_subjects(subject: str, names: Sequence[str]) -> None:
    if column_key(subject) in _QUESTIONS - {"input", "src"} and _ANSWERS & set(map(column_key, names)):
        raise CaliNetError(
            f"The column {subject!r} holds questions, not subjects. {_NEEDS_SUBJECT} Add a column called subject."
        )
