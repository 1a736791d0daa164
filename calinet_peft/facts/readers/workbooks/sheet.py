"""What the reader of each kind of workbook gives."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import NamedTuple, TypeAlias

from calinet_peft.facts.readers.rows import Unreadable

Cell: TypeAlias = str | Unreadable
MAX_COLUMNS = 2**14
NOT_CALCULATED = "its formula was never calculated. Open the workbook in a spreadsheet program, and save it"


_RAISED = str.maketrans("0123456789+-−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻")
_EXPONENT = re.compile(r"[-+−]?\d+[-+]?|[-+]")
_BASE = re.compile(r"(?:(?<![^\W\d])(?![A-Z]{2})[^\W\d]{1,2}|(?<![\d.,])(?:10|\d))$")  # km, Ca, 10, 2
_MARK = re.compile(r"[\d\s,*†‡§()–-]+|\(?[a-z]\)?|(?:\[[^]]*]\s*)+")
_FRENCH_ORDINAL = re.compile(r"(?:\b\d{1,2}|\b[IVX]+)e")


class Line(NamedTuple):
    """A row of a sheet, counted from 1. It is `trimmed` if struck-out text or a raised footnote mark was left out."""

    number: int
    cells: list[Cell]
    hidden: bool = False
    trimmed: bool = False


class Span(NamedTuple):
    """A cell that is merged over several rows. Columns count from 0."""

    column: int
    top: int
    bottom: int


class Sheet(ABC):
    """One sheet. `hidden_columns` and `spans` are complete once all its lines have been read."""

    def __init__(self, title: str, visible: bool) -> None:
        self.title, self.visible = title, visible
        self.hidden_columns: set[int] = set()
        self.spans: set[Span] = set()

    @abstractmethod
    def lines(self) -> Iterator[Line]:
        """The rows in order, of which empty ones may be left out. An error value, such as #N/A, is an empty cell."""


def in_order(cells: Mapping[int, Cell]) -> list[Cell]:
    """The cells from the first column to the last filled one."""
    last = max((column for column, cell in cells.items() if cell), default=-1)
    return [cells.get(column, "") for column in range(last + 1)]


# A cell whose text is partly raised or struck out.


class Run(NamedTuple):
    """A stretch of text in one font."""

    text: str
    raised: bool = False
    struck: bool = False


def as_plain(runs: Iterable[Run]) -> tuple[str, bool]:
    """The text without struck-out words and raised footnote marks, and whether it had any. Exponents stay raised."""
    text, trimmed = "", False
    for (raised, struck), group in groupby(runs, key=lambda run: run[1:]):
        part = "".join(run.text for run in group)
        if struck:
            text += " " * (part != part.strip())
            trimmed |= bool(part.strip())
        elif not raised or not part.strip() or not text.strip():
            text += part
        elif _EXPONENT.fullmatch(part) and _BASE.search(text[-8:]):
            text += part.translate(_RAISED)
        elif _MARK.fullmatch(part.strip()) and not _FRENCH_ORDINAL.fullmatch(text.split()[-1] + part):
            text += " " * part.endswith(" ")
            trimmed = True
        else:
            text += part
    return text.strip(), trimmed
