"""Tables of questions and answers, such as an FAQ or an Alpaca file, which need not say what each is about."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.readers.aliases import alias_columns, subject_alias_columns
from calinet_peft.facts.readers.cells import as_list, is_placeholder
from calinet_peft.facts.readers.columns import column_key, count_known, has_column, is_misspelling, subject_column
from calinet_peft.facts.readers.edit_layouts import layout_of
from calinet_peft.facts.readers.question_subjects import find_name, find_subject
from calinet_peft.facts.readers.refusals import Refusals
from calinet_peft.facts.readers.rows import Row, cell_text
from calinet_peft.facts.readers.values import VERBATIM
from calinet_peft.facts.template import BLANK, as_question

logger = logging.getLogger(__name__)

# As `column_key` gives them. Of several, the first is taken.
QUESTIONS = ("question", "questions", "q", "prompt", "instruction", "query", "src", "input")
ANSWERS = (
    *("targetnew", "alt", "object", "answer", "answers", "a"),
    *("output", "response", "completion", "reply", "target"),
)
_MAY_BE_STATEMENTS = ("prompt", "input")
_PLACE_OF_SUBJECT = re.compile(r"\[X\]|\{(?:subject|0)?\}")


@lru_cache(maxsize=256)
def faq_columns(names: tuple[str, ...]) -> tuple[int, int] | None:
    """The positions of the question and the answer, or None for a table that is not an FAQ or has every column."""
    if layout_of(names) or has_column(names, "relation") or any(is_misspelling(name, "subject") for name in names):
        return None
    if count_known(names) >= 3 and count_known([*names, "subject"]) == count_known(names):
        return None
    keys = list(map(column_key, names))
    question, answer = (next((keys.index(key) for key in kind if key in keys), None) for kind in (QUESTIONS, ANSWERS))
    return None if question is None or answer is None else (question, answer)


def with_subjects(rows: Iterable[Row], refusals: Refusals) -> Iterator[Row]:
    """Each question and answer as a row with a subject, a prompt and an object. Other rows stay as they are."""
    guessed = []
    for row in rows:
        if (positions := faq_columns(row.names)) is None:
            yield row
            continue
        with refusals.at(row.place):
            _refuse_twins(row, positions)
            question, topic = _question(row, positions[0])
            column = subject_column(row.names)
            if not (subject := cell_text(row.cells[row.names.index(column)], "subject") if column else ""):
                subject = _subject(question, topic)
                guessed.append((subject, question))
            answer, *aliases = _answers(row.cells[positions[1]])
            kept = [i for i, name in enumerate(row.names) if column_key(name) == VERBATIM]
            kept += alias_columns(row.names) + subject_alias_columns(row.names)
            names = ("subject", "prompt", "object", "aliases", *(row.names[i] for i in kept))
            yield Row(row.place, names, (subject, question, answer, aliases, *(row.cells[i] for i in kept)))
    if guessed and not refusals:
        logger.warning(
            "Guessed the subject of %s: %r in %r%s. To correct one, save what `calinet facts` prints, edit it, "
            "and give that file.",
            "a question" if len(guessed) == 1 else f"{len(guessed):,} questions",
            *guessed[0],
            ", and so on" * (len(guessed) > 1),
        )


def _refuse_twins(row: Row, positions: tuple[int, int]) -> None:
    keys = list(map(column_key, row.names))
    for position in positions:
        if keys.count(keys[position]) > 1:
            raise CaliNetError(f"Two columns are called {row.names[position]!r}. Rename or remove one.")


def _question(row: Row, position: int) -> tuple[str, str]:
    """The whole question, and the part of it that is Alpaca's input."""
    keys = list(map(column_key, row.names))
    text, topic = cell_text(row.cells[position], "question"), ""
    if keys[position] == "instruction" and "input" in keys:
        topic = cell_text(row.cells[keys.index("input")], "input")
        topic = "" if is_placeholder(topic) or column_key(topic) == "noinput" else topic
    if topic:
        text = " ".join(as_question(part) or re.sub(r"(?<![.!:。])$", ".", part) for part in (text, topic) if part)
    if not column_key(text) or is_placeholder(text):
        raise CaliNetError("The row has no question. Complete it, or remove it.")
    if BLANK in text or as_question(text) or keys[position] in _MAY_BE_STATEMENTS:
        return text, topic
    return f"{text.rstrip('.!:。 ')}?", topic


def _subject(question: str, topic: str) -> str:
    if marker := _PLACE_OF_SUBJECT.search(question):
        raise CaliNetError(
            f"The question has {marker[0]} in the place of a subject, but the row gives none. Add a column called "
            "subject, or name the column that holds it with --subject."
        )
    if topic and len(topic.split()) <= 3 and not as_question(topic):
        return topic.rstrip(".!:。") or find_subject(question)
    return (topic and find_name(topic)) or find_subject(question)


def _answers(cell: object) -> list[object]:
    """The answer and then its aliases, since data sets of questions list the answers that they accept."""
    if isinstance(cell, Mapping):
        cell = cell.get("text", cell.get("str", cell))
    if (items := as_list(cell)) is not None:
        return items or [""]
    is_prose = isinstance(cell, str) and re.search(r"[.!?:]\s|。", cell)  # so its lines are not several answers
    return [cell_text(cell, "answer") if is_prose else cell]


def refuse_questions_as_subjects(subject: str, names: Sequence[str]) -> None:
    if column_key(subject) in set(QUESTIONS) - {"input", "src"} and set(ANSWERS) & set(map(column_key, names)):
        raise CaliNetError(
            f"The column {subject!r} holds questions, not subjects. Name no columns, and the subject of each question "
            "will be found."
        )
