"""Which column of a table holds which part of a fact."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from functools import lru_cache

from calinet_peft.errors import CaliNetError

# Names as `column_key` gives them.
_NAMES = {
    "subject": ("subject", "subjects", "subj", "head", "headentity", "sublabel", "subjectlabel"),
    "relation": ("relation", "relations", "rel", "relationship", "predicate", "relationlabel"),
    "object": ("object", "objects", "tail", "tailentity", "objlabel", "objectlabel"),
    "prompt": ("prompt", "prompts"),
}
# These often name something else, so they count only where a table has none of the above.
_LOOSE_NAMES = {
    "subject": ("entity", "sub"),
    "relation": ("property", "attribute", "relationid", "predicateid", "pred"),
    "object": ("answer", "value", "target", "obj", "targetnew"),
    "prompt": ("question", "template"),
}
_EXPECTED = "Expected subject, relation and object (a prompt column can stand in for relation)"
_MOST_LISTED = 60


def column_key(name: str) -> str:
    """The form in which column names are compared: " Sub_Label " gives "sublabel"."""
    return re.sub(r"[\W_]+", "", name).casefold()


def is_misspelling(name: str, word: str) -> bool:
    """Whether a name is a slip of the keyboard away from a word."""
    key = column_key(name)
    return key != word and abs(len(key) - len(word)) <= 1 and SequenceMatcher(None, key, word).ratio() >= 0.8


def count_known(names: Sequence[str]) -> int:
    """How many parts of a fact these names cover. A header scores higher than a title or a row."""
    return sum(bool(positions) for positions in _candidates(names).values())


def has_column(names: Sequence[str], part: str) -> bool:
    """Whether one of these names can only mean this part of a fact."""
    return any(column_key(name) in _NAMES[part] for name in names)


def subject_column(names: Sequence[str]) -> str | None:
    """The first of these names that means the subject. In a wide table, "Head" is as likely a property."""
    found = (names[position] for position in _candidates(names)["subject"])
    return next((name for name in found if column_key(name) not in ("head", "sub")), None)


@lru_cache(maxsize=256)
def lacks_relation(names: tuple[str, ...]) -> bool:
    """Whether none of these names means the relation, or a prompt."""
    candidates = _candidates(names)
    return not candidates["relation"] and not candidates["prompt"]


def with_subject(names: Sequence[str], position: int) -> tuple[str, ...]:
    """The names, changed so that this column alone means the subject."""
    alike = _candidates(names)["subject"]
    return tuple("subject" if i == position else "" if i in alike else name for i, name in enumerate(names))


def quoted_names(names: Sequence[str]) -> str:
    """Names for a message."""
    found = ", ".join(repr(name[:60]) for name in names[:_MOST_LISTED]) or "nothing"
    return found + (f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else "")


def find_columns(names: Sequence[str]) -> dict[str, int]:
    """The position of "subject", of "object", and of "relation" or "prompt" or both."""
    candidates = _candidates(names)
    for part, positions in candidates.items():
        if len(positions) > 1:
            alike = " and ".join(repr(names[position]) for position in positions)
            raise CaliNetError(f"The columns {alike} each mean {part}. Keep one, and rename or remove the rest.")
    columns = {part: positions[0] for part, positions in candidates.items() if positions}
    absent = [part for part in _NAMES if part not in columns]
    missing = [part for part in absent if part != "prompt" and not (part == "relation" and "prompt" in columns)]
    if missing:
        raise CaliNetError(
            f"No column for {', '.join(missing)}. {_EXPECTED}; found {quoted_names(names)}. Add or correct the column "
            "names. If the table has a column for each property, give --subject COLUMN and --column COLUMN."
        )
    for part in absent:
        for name in names:
            if is_misspelling(name, part):
                raise CaliNetError(f"The column {name!r} looks like a misspelling of {part!r}. Rename it.")
    return columns


def _candidates(names: Sequence[str]) -> dict[str, list[int]]:
    keys = [column_key(name) for name in names]
    if "targetnew" in keys:  # the others then hold the old answer
        keys = ["" if key in ("answer", "target") else key for key in keys]
    return {
        part: [position for position, key in enumerate(keys) if key in _NAMES[part]]
        or [position for position, key in enumerate(keys) if key in _LOOSE_NAMES[part]]
        for part in _NAMES
    }
