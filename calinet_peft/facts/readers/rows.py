"""What every format is read into: rows that know their place, and cells as clean text."""

import datetime
import numbers
import re
import reprlib
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import islice
from types import MappingProxyType
from typing import NamedTuple, TypeVar

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.readers import limits

_T = TypeVar("_T")
# Soft hyphens, zero-width spaces and marks of direction, as text pasted from a web page or a PDF has them. The two
# joiners are part of the spelling in Persian, in Indian scripts and in emoji, so they go only after other letters.
_INVISIBLE = re.compile(
    r"[\xad\u061c\u180e\u200b\u200e\u200f\u202a-\u202e\u2060-\u2064\u2066-\u2069\ufeff]|\x1b\[[\d;]*m"
    r"|(?<![\u0600-\u1cff\u2100-\ufefe\U0001f000-\U0001faff])[\u200c\u200d]+"
)
_NOT_TEXT = re.compile(r"[\x00\ud800-\udfff]")  # NUL, and half of a surrogate pair
HIDDEN = "is hidden"
_PANDAS_MISSING = ("NAType", "NaTType")


class Record(NamedTuple):
    """A value from a JSON file or a Python iterable, and where it stood."""

    place: str
    value: object


class Row(NamedTuple):
    """Cells under their column names. Unlike a dict, it keeps a name that comes twice.

    Attributes:
        aside: The columns that a wide table gives only when they are named, each with the reason, such as `HIDDEN`.
    """

    place: str
    names: tuple[str, ...]
    cells: tuple[object, ...]
    aside: Mapping[str, str] = MappingProxyType({})


@dataclass(frozen=True)
class Unreadable:
    """A cell whose value cannot be told. It is an error only in a column that is read."""

    why: str


def numbered(values: Iterable[object]) -> Iterator[Record]:
    """Give the items of a Python iterable their places: "row 1", "row 2"."""
    return (Record(f"row {number}", value) for number, value in enumerate(values, 1))


def within_limit(rows: Iterable[_T], name: str) -> list[_T]:
    """Collect rows, and stop as soon as there are too many."""
    if isinstance(rows, Sized):
        check_count(len(rows), name)
    collected = list(islice(rows, limits.MAX_ROWS + 1))
    check_count(len(collected), name)
    return collected


def check_count(rows: int, name: str) -> None:
    if rows > limits.MAX_ROWS:
        raise CaliNetError(f"{name} is over the limit of {limits.MAX_ROWS:,} rows. Split it.")


def folded_text(text: str) -> str:
    """In NFC, without invisible characters and a terminal's colours, and with its white space folded."""
    if not text.isascii() or "\x1b" in text:
        text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text))
    return " ".join(text.split())


def cell_text(value: object, column: str) -> str:
    """A cell as `folded_text`. A missing value gives ""."""
    text = folded_text(value if isinstance(value, str) else _spell(value, column))
    check_text(text, column)
    if len(text) > limits.MAX_CELL_CHARACTERS:
        raise CaliNetError(
            f"The {column} has {len(text):,} characters, over the limit of {limits.MAX_CELL_CHARACTERS:,}. Shorten it."
        )
    return text


def check_text(text: str, column: str) -> None:
    if broken := _NOT_TEXT.search(text):
        raise CaliNetError(f"The {column} {reprlib.repr(text)} holds {broken[0]!r}, which is not text. Retype it.")


def _spell(value: object, column: str) -> str:
    if value is None or type(value).__name__ in _PANDAS_MISSING:
        return ""
    if isinstance(value, Unreadable):
        raise CaliNetError(f"The {column} cannot be read: {value.why}.")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, numbers.Number):
        # pandas writes a gap as NaN, and turns the whole numbers of that column into floats.
        text = str(value)
        if isinstance(value, numbers.Real):
            return "" if text == "nan" else text.removesuffix(".0")
        return text
    if isinstance(value, datetime.date | datetime.time):
        return str(value).removesuffix(" 00:00:00")
    raise CaliNetError(f"The {column} is {reprlib.repr(value)}, not text or a number. Give one plain value.")
