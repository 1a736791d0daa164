"""What the reader of each kind of workbook gives."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

from calinet_peft.facts.readers.rows import Unreadable

Cell: TypeAlias = str | Unreadable
MAX_COLUMNS = 2**14
NOT_CALCULATED = "its formula was never calculated. Open the workbook in a spreadsheet program, and save it"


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
