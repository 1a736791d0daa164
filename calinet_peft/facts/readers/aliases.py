"""Other right spellings of a fact's object, and other names for its subject."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.readers.cells import as_list
from calinet_peft.facts.readers.columns import column_key
from calinet_peft.facts.readers.rows import Row
from calinet_peft.facts.readers.values import Values

_ALIASES = r"(?:alias(?:es)?|synonyms?)\d*"
_OF_OBJECT = rf"(?:obj|object|answer|tail|target)?{_ALIASES}|(?:accepted|alternative|other)answers?\d*"
_OF_SUBJECT = rf"subject{_ALIASES}|(?:subject)?othernames?\d*"


@lru_cache(maxsize=256)
def alias_columns(names: tuple[str, ...]) -> list[int]:
    """The positions of the columns that hold aliases of the object."""
    return [position for position, name in enumerate(names) if re.fullmatch(_OF_OBJECT, column_key(name))]


@lru_cache(maxsize=256)
def subject_alias_columns(names: tuple[str, ...]) -> list[int]:
    """The positions of the columns that hold other names for the subject."""
    return [position for position, name in enumerate(names) if re.fullmatch(_OF_SUBJECT, column_key(name))]


def alias_columns_by_owner(names: Sequence[str]) -> dict[str, list[int]]:
    """In a wide table: for a column's `column_key`, the positions of those that hold its aliases."""
    owned: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        if found := re.fullmatch(f"(.+){_ALIASES}", column_key(name)):
            owned.setdefault(found[1], []).append(position)
    return owned


def aliases_in(row: Row, positions: Sequence[int], objects: Sequence[str], values: Values) -> tuple[str, ...]:
    """The aliases of a row's object, or of its subject, each once and without that itself."""
    if not positions:
        return ()
    found = (values.text(row, item, "alias") for position in positions for item in _items(row.cells[position]))
    aliases = tuple(alias for alias in dict.fromkeys(found) if alias and alias not in objects)
    if aliases and len(objects) > 1:
        raise CaliNetError("The row has aliases, and several objects that they may belong to. Give each object a row.")
    return aliases


def _items(value: object) -> Iterable[object]:
    """Text is split at | or ; and never at a comma, which many names hold. Wikidata keeps aliases by language."""
    if isinstance(value, Mapping):
        return [item for each in value.values() for item in as_list(each) or [each]]
    if (items := as_list(value)) is not None:
        return items
    return re.split(r"\|" if "|" in value else r"[;\n]", value) if isinstance(value, str) else [value]
