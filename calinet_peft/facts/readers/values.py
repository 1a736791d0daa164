"""From the cells of a table to the subjects and objects that they mean."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache

from calinet_peft.errors import listed
from calinet_peft.facts.readers import timestamps
from calinet_peft.facts.readers.cells import (
    REPORT_COLUMN,
    as_list,
    check_one_object,
    is_placeholder,
    na_is_missing,
    split_objects,
    without_marks,
)
from calinet_peft.facts.readers.columns import column_key
from calinet_peft.facts.readers.rows import Row, cell_text

logger = logging.getLogger(__name__)

VERBATIM = "verbatim"
KEEP_AS_TYPED = f"To keep a row as it is typed, write true in a column called {VERBATIM}."
_YES = ("true", "yes", "1", "1.0", "x")


def is_verbatim(row: Row) -> bool:
    """Whether a row's values are final: it says so, or it comes from a report or a published set."""
    position = _verbatim_column(row.names)
    return position is not None and (position < 0 or str(row.cells[position]).strip().lower() in _YES)


@lru_cache(maxsize=256)
def _verbatim_column(names: tuple[str, ...]) -> int | None:
    """Negative where every row is verbatim."""
    if REPORT_COLUMN in names or ("obj_label" in names and "uuid" in names):
        return -1
    return next((position for position, name in enumerate(names) if column_key(name) == VERBATIM), None)


class Column:
    """The objects of one relation. Some can be read only in the light of the others."""

    def __init__(self, relation: str, cells: Sequence[object], many: bool) -> None:
        self.relation, self.many, self._cells = relation, many, cells
        self.holds_dates = timestamps.holds_dates(relation)

    @cached_property
    def na_is_missing(self) -> bool:
        return na_is_missing(self.relation, self._texts)

    @cached_property
    def time_unit(self) -> int | None:
        return timestamps.unit_of(self._texts, self.holds_dates)

    @property
    def _texts(self) -> list[str]:
        return [str(cell).strip() for cell in self._cells if isinstance(cell, str | int | float)]


class Values:
    """Reads cells, and remembers the footnote marks that it removed.

    Args:
        allows_many: Whether a subject may have several objects in a relation.
    """

    def __init__(self, allows_many: Callable[[str], bool]) -> None:
        self._allows_many = allows_many
        self._unmarked: dict[str, str] = {}

    def column(self, relation: str, cells: Sequence[object]) -> Column:
        return Column(relation, cells, self._allows_many(relation))

    def text(self, row: Row, cell: object, label: str) -> str:
        """One value without footnote marks. A placeholder gives ""."""
        typed = cell_text(cell, label)
        if is_verbatim(row):
            return typed
        if (text := without_marks(typed)) != typed:
            self._unmarked.setdefault(typed, f"{typed!r} as {text!r} in {row.place}")
        return "" if is_placeholder(text) else text

    def objects(self, row: Row, cell: object, column: Column, label: str) -> list[str]:
        """The objects in a cell: none if it is empty, and several if it holds a list."""
        if is_verbatim(row):
            items = None if isinstance(cell, str) else as_list(cell)
            return [text for item in ([cell] if items is None else items) if (text := cell_text(item, label))]
        if (items := as_list(cell)) is None:
            items = [cell]
            if isinstance(cell, str) and column.many and not is_placeholder(cell_text(cell, label)):
                items = [*split_objects(cell, column.relation)]
            elif isinstance(cell, str) and "\n" in cell:
                check_one_object(cell, column.relation)
        texts = (self._object(self.text(row, item, label), column) for item in items)
        return list(dict.fromkeys(filter(None, texts)))

    def warn(self) -> None:
        if self._unmarked:
            changes = listed(list(self._unmarked.values()), 5)
            logger.warning("Removed footnote marks, and read %s. %s", changes, KEEP_AS_TYPED)

    @staticmethod
    def _object(text: str, column: Column) -> str:
        if text == "NA" and column.na_is_missing:
            return ""
        if timestamps.is_count(text) and (column.holds_dates or column.time_unit):
            return timestamps.from_count(text, column.time_unit)
        if column.holds_dates:
            timestamps.refuse_serial(text)
        return timestamps.without_padding(text, column.holds_dates)
