"""Layouts that are recognised, but lack what a fact needs."""

from collections.abc import Mapping, Sequence

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.readers.columns import column_key
from calinet_peft.facts.readers.faqs import ANSWERS, QUESTIONS
from calinet_peft.facts.readers.rows import Row


def refuse_ripple_edits(row: Row) -> None:
    edit = row.cells[row.names.index("edit")] if "edit" in row.names else None
    if isinstance(edit, Mapping) and "subject_id" in edit:
        raise CaliNetError(
            "This is the layout of RippleEdits, which gives the subject and the new target only as Wikidata ids. "
            "Use KnowEdit's copy of it (WikiRecent or WikiData counterfact), or give rows with their names in "
            "'subject', 'prompt' and 'target_new'."
        )


def refuse_questions_as_subjects(subject: str, names: Sequence[str]) -> None:
    if column_key(subject) in set(QUESTIONS) - {"input", "src"} and set(ANSWERS) & set(map(column_key, names)):
        raise CaliNetError(
            f"The column {subject!r} holds questions, not subjects. Name no columns, and the subject of each question "
            "will be found."
        )
