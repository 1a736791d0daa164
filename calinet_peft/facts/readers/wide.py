"""Tables with a row for each subject and a column for each property."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

from calinet_peft.errors import CaliNetError, at, listed, listed_places
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.readers import limits
from calinet_peft.facts.readers.aliases import alias_columns_by_owner, aliases_in
from calinet_peft.facts.readers.cells import is_placeholder
from calinet_peft.facts.readers.columns import column_key
from calinet_peft.facts.readers.refusals import Refusals
from calinet_peft.facts.readers.rows import Row
from calinet_peft.facts.readers.selection import Selection
from calinet_peft.facts.readers.sparql import check_labelled
from calinet_peft.facts.readers.values import KEEP_AS_TYPED, Values, is_verbatim
from calinet_peft.facts.readers.wide_columns import choose_columns, name_key, naming_columns, position_of

logger = logging.getLogger(__name__)


_TOTAL = re.compile(r"(?:grand|sub)?totals?|sum|average")
_FIGURE = re.compile(r"[-+(]?[$€£¥]? ?\d[\d,.' ]*[%$€£)]?")
_YEAR = re.compile(r"1[5-9]\d\d|20[0-4]\d")


class _Place(NamedTuple):
    """Where a row has a column, if it does, and that column's aliases."""

    position: int | None
    aliases: list[int]

    def cell(self, row: Row) -> Any:
        return None if self.position is None else row.cells[self.position]


def wide_facts(rows: Sequence[Row], selection: Selection, values: Values, refusals: Refusals) -> list[Fact]:
    """A fact for each object, row by row. Empty cells and rows without a subject are skipped with a warning."""
    names = _all_names(rows)
    with at(rows[0].place):
        subject, properties = choose_columns(names, selection, rows)
        check_labelled(rows[0], subject)
    if len(rows) * len(properties) > limits.MAX_ROWS:
        raise CaliNetError(
            f"{len(rows):,} rows by {len(properties):,} columns is over the limit of {limits.MAX_ROWS:,} facts. "
            "Name fewer columns with --column."
        )
    _warn_of_unread(rows, selection)
    naming = naming_columns(names, subject, properties)

    @cache
    def layout(own: tuple[str, ...]) -> dict[str, _Place]:
        return _places(own, names, [subject, *naming, *(column for column, _ in properties)])

    rows = without_totals(rows, lambda row: layout(row.names)[subject].cell(row))
    columns = {
        name: values.column(relation, [layout(row.names)[name].cell(row) for row in rows])
        for name, relation in properties
    }
    facts: list[Fact] = []
    gaps: dict[str, list[tuple[str, object]]] = {subject: []}
    for row in rows:
        where = layout(row.names)
        with refusals.at(row.place):
            if not (about := values.text(row, where[subject].cell(row), f"column {subject!r}")):
                gaps[subject].append((row.place, where[subject].cell(row)))
                continue
            positions = [position for name in naming if (position := where[name].position) is not None]
            others = aliases_in(row, positions, [about], values)
            for name, column in columns.items():
                if objects := values.objects(row, cell := where[name].cell(row), column, f"column {name!r}"):
                    aliases = aliases_in(row, where[name].aliases, objects, values)
                    facts += (Fact(about, column.relation, text, None, row.place, aliases, others) for text in objects)
                else:
                    gaps.setdefault(name, []).append((row.place, cell))
    for name, cells in gaps.items():
        if cells:
            _warn_of_gaps(name, "row" if name == subject else "cell", cells)
    return facts


def _warn_of_gaps(column: str, what: str, cells: Sequence[tuple[str, object]]) -> None:
    skipped = f"a {what}" if len(cells) == 1 else f"{len(cells):,} {what}s"
    typed = list(dict.fromkeys(repr(cell.strip()) for _, cell in cells if isinstance(cell, str) and cell.strip()))
    placeholders = f" A placeholder ({listed(typed)}) counts as empty. {KEEP_AS_TYPED}" if typed else ""
    places = listed_places([place for place, _ in cells])
    logger.warning("Skipped %s where %r is empty (%s).%s", skipped, column, places, placeholders)


def _all_names(rows: Sequence[Row]) -> tuple[str, ...]:
    """Keys vary between JSON rows, and headers between a folder's files. The first spelling of a name stands."""
    first: dict[str, list[str]] = {}
    for names in dict.fromkeys(row.names for row in rows):
        own: dict[str, list[str]] = {}
        for name in names:
            own.setdefault(name_key(name), []).append(name)
        first |= {key: spellings for key, spellings in own.items() if len(spellings) > len(first.get(key, ()))}
    return tuple(dict.fromkeys(chain.from_iterable(first.values())))


def _places(own: Sequence[str], names: Sequence[str], wanted: Iterable[str]) -> dict[str, _Place]:
    """Find some of the table's `names` among a row's `own`, which may spell them otherwise."""
    aliases, usual = alias_columns_by_owner(own), set(names)
    respelt = {name_key(name): name for name in own if name not in usual}
    found = {name: name if name in own else respelt.get(name_key(name)) for name in wanted}
    return {
        name: _Place(None if each is None else position_of(own, each), aliases.get(column_key(name), []))
        for name, each in found.items()
    }


def _warn_of_unread(rows: Sequence[Row], selection: Selection) -> None:
    """Who names no columns expects all to be learnt."""
    if selection.columns is not None:
        return
    unnamed = cache(lambda names: [i for i, name in enumerate(names) if not name.strip()])
    if places := [row.place for row in rows if any(str(row.cells[i] or "").strip() for i in unnamed(row.names))]:
        logger.warning("Skipped the cells that have no column name (%s).", listed_places(places))


# The rows in which a wide table adds up its other rows.


def without_totals(rows: Sequence[Row], subject_of: Callable[[Row], object]) -> list[Row]:
    """Leave out each row that is called Total and holds only figures. A firm of that name has words or a year too."""
    kept, skipped = [], []
    for row in rows:
        subject = subject_of(row)
        if isinstance(subject, str) and _TOTAL.fullmatch(column_key(subject)) and _holds_sums(row, subject):
            skipped.append(row.place)
        else:
            kept.append(row)
    if skipped:
        logger.warning("Skipped the totals (%s). %s", listed_places(skipped), KEEP_AS_TYPED)
    return kept


def _holds_sums(row: Row, subject: str) -> bool:
    texts = (str(cell).strip() for cell in row.cells if cell is not None and cell != subject)
    figures = [text for text in texts if text and not is_placeholder(text)]
    return not is_verbatim(row) and all(map(_FIGURE.fullmatch, figures)) and not all(map(_YEAR.fullmatch, figures))
