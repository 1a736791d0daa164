"""Tables with a row for each subject and a column for each property."""

import logging
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

from calinet_peft.errors import CaliNetError
from calinet_peft.facts import limits
from calinet_peft.facts.aliases import alias_columns_by_owner, aliases_in, is_list
from calinet_peft.facts.column_names import relations_of
from calinet_peft.facts.columns import column_key, count_known, quoted_names, subject_column
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.rows import Row, at, cell_text, listed_places
from calinet_peft.facts.selection import Selection

logger = logging.getLogger(__name__)

_TOTALS = ("total", "totals", "grandtotal", "sum")


class _Property(NamedTuple):
    column: str
    relation: str


class _Place(NamedTuple):
    """Where a row has a column, if it does, and that column's aliases."""

    position: int | None
    aliases: list[int]

    def cell(self, row: Row) -> Any:
        return None if self.position is None else row.cells[self.position]


def count_named(names: Sequence[str], selection: Selection) -> int:
    """How many of the user's columns are among these names. A header scores two or more."""
    wanted = [name for name, _ in _wanted(names, selection)]
    has_subject = _matches(names, selection.subject) if selection.subject else subject_column(names)
    others = sum(bool(_matches(names, name)) for name in wanted) if wanted else sum(map(bool, names)) > 1
    return bool(has_subject) + others


def is_wide(names: Sequence[str], selection: Selection) -> bool:
    """A table with relation and object columns is an ordinary one, even if its subject column had to be named."""
    return selection.columns is not None or (selection.subject is not None and count_known(["subject", *names]) < 3)


def position_of(names: Sequence[str], name: str) -> int:
    """Where the column that the user named stands."""
    found = _matches(names, name)
    if len(found) > 1:
        raise CaliNetError(f"{len(found)} columns are called {name!r}. Rename all but one.")
    if not found:
        close = get_close_matches(name, names, n=1) or [each for each in names if _key(name) in _key(each)]
        hint = f"Did you mean {close[0]!r}?" if close else "Give one of them."
        raise CaliNetError(f"There is no column {name!r}. The columns are {quoted_names(names)}. {hint}")
    return found[0]


def wide_facts(rows: Sequence[Row], selection: Selection) -> list[Fact]:
    """A fact for each filled cell, row by row. Empty cells and rows without a subject are skipped with a warning."""
    names = _all_names(rows)
    with at(rows[0].place):
        subject, properties = choose_columns(names, selection, rows)
    if len(rows) * len(properties) > limits.MAX_ROWS:
        raise CaliNetError(
            f"{len(rows):,} rows by {len(properties):,} columns is over the limit of {limits.MAX_ROWS:,} facts. "
            "Name fewer columns with --column."
        )
    _warn_of_unread(rows, subject, selection)

    @cache
    def layout(own: tuple[str, ...]) -> dict[str, _Place]:
        return _places(own, names, [subject, *(column for column, _ in properties)])

    facts, nameless = [], []
    gaps: dict[str, list[str]] = {}
    for row in rows:
        with at(row.place):
            where = layout(row.names)
            if not (about := cell_text(where[subject].cell(row), f"column {subject!r}")):
                nameless.append(row.place)
                continue
            if row is rows[-1] and column_key(about) in _TOTALS:
                logger.warning("%s: %r was read as a subject. If the row holds sums, remove it.", row.place, about)
            for column, relation in properties:
                answers = _answers(where[column].cell(row), column)
                with_aliases = where[column].aliases if len(answers) == 1 else []
                for answer in answers:
                    aliases = aliases_in(row, with_aliases, answer)
                    facts.append(Fact(about, relation, answer, origin=row.place, aliases=aliases))
                if not answers:
                    gaps.setdefault(column, []).append(row.place)
    for column, places in ({subject: nameless} | gaps).items():
        if places:
            what = "row" if column == subject else "cell"
            skipped = f"a {what}" if len(places) == 1 else f"{len(places):,} {what}s"
            logger.warning("Skipped %s where %r is empty (%s).", skipped, column, listed_places(places))
    return facts


def _all_names(rows: Sequence[Row]) -> tuple[str, ...]:
    """Keys vary between JSON rows, and headers between a folder's files. The first spelling of a name stands."""
    first: dict[str, list[str]] = {}
    for names in dict.fromkeys(row.names for row in rows):
        own: dict[str, list[str]] = {}
        for name in names:
            own.setdefault(_key(name), []).append(name)
        first |= {key: spellings for key, spellings in own.items() if len(spellings) > len(first.get(key, ()))}
    return tuple(dict.fromkeys(chain.from_iterable(first.values())))


def _places(own: Sequence[str], names: Sequence[str], wanted: Iterable[str]) -> dict[str, _Place]:
    """Find some of the table's `names` among a row's `own`, which may spell them otherwise."""
    aliases, usual = alias_columns_by_owner(own), set(names)
    respelt = {_key(name): name for name in own if name not in usual}
    found = {name: name if name in own else respelt.get(_key(name)) for name in wanted}
    return {
        name: _Place(None if each is None else position_of(own, each), aliases.get(column_key(name), []))
        for name, each in found.items()
    }


def _warn_of_unread(rows: Sequence[Row], subject: str, selection: Selection) -> None:
    """Who names no columns expects all to be learnt."""
    if selection.columns is not None:
        return
    names = rows[0].names
    for position in alias_columns_by_owner(names).get(column_key(subject), ()):
        logger.warning("Skipped the column %r: a fact is taught for one spelling of its subject.", names[position])
    unnamed = cache(lambda names: [i for i, name in enumerate(names) if not name.strip()])
    if places := [row.place for row in rows if any(str(row.cells[i]).strip() for i in unnamed(row.names))]:
        logger.warning("Skipped the cells that have no column name (%s).", listed_places(places))


def check_columns(names: Sequence[str], selection: Selection) -> None:
    """Fail if a header lacks a column that the user named."""
    _subject(names, selection)
    for name, _ in _wanted(names, selection):
        position_of(names, name)


def choose_columns(names: tuple[str, ...], selection: Selection, rows: Sequence[Row]) -> tuple[str, list[_Property]]:
    """The subject's column, and the columns to learn: by default, all others that have a name."""
    subject = _subject(names, selection)
    wanted = {names[position_of(names, name)]: relation for name, relation in _wanted(names, selection)}
    if subject in wanted:
        raise CaliNetError(f"The column {subject!r} holds the subjects, so it cannot be learnt. Name another.")
    if not wanted:
        aliases = alias_columns_by_owner(names)
        apart = {subject, *(names[position] for name in names for position in aliases.get(column_key(name), ()))}
        aside = {_key(name): why for row in rows for name, why in row.aside.items()}
        wanted = {name: None for name in names if name.strip() and name not in apart}
        for name in [name for name in wanted if _key(name) in aside]:
            logger.warning(
                "Left out the column %r, which %s. To learn it, name it with --column.", name, aside[_key(name)]
            )
            del wanted[name]
    if not wanted:
        raise CaliNetError(f"The table has only the column {subject!r} to read. Add a column for each property.")
    unstated = [name for name, relation in wanted.items() if relation is None]
    guessed = dict(zip(unstated, relations_of([cell_text(name, "column name") for name in unstated]), strict=True))
    return subject, [_Property(name, relation or guessed[name]) for name, relation in wanted.items()]


def _subject(names: Sequence[str], selection: Selection) -> str:
    name = selection.subject or subject_column(names)
    if name is None:
        raise CaliNetError(f"Name the column of subjects with --subject. The columns are {quoted_names(names)}.")
    return names[position_of(names, name)]


def _wanted(names: Sequence[str], selection: Selection) -> list[tuple[str, str | None]]:
    """Each column with the relation stated for it. A comma or = is part of a name only if a column has that name."""

    def parsed(text: str) -> tuple[str, str | None]:
        name, equals, relation = text.rpartition("=")
        return (text, None) if not equals or _matches(names, text) else (name, _relation(name, relation))

    if isinstance(selection.columns, Mapping):
        return [(name, _relation(name, relation)) for name, relation in selection.columns.items()]
    wanted = []
    for text in selection.named_columns:
        whole = _matches(names, parsed(text)[0])
        parts = [] if whole else [part for part in text.split(",") if part.strip()]
        wanted += [parsed(part.strip()) for part in parts or [text]]
    return wanted


def _relation(column: str, relation: object) -> str:
    if not (text := cell_text(relation, "relation")):
        raise CaliNetError(f'The relation for the column {column!r} is empty. Write "{column}=RELATION".')
    return text


def _matches(names: Sequence[str], name: str) -> list[int]:
    """The columns with this very name, or failing that with the same letters and digits."""
    wanted = _key(name)
    return [i for i, each in enumerate(names) if each == name] or [i for i, n in enumerate(names) if _key(n) == wanted]


def _key(name: str) -> str:
    return column_key(unicodedata.normalize("NFC", name)) or name.strip()


def _answers(value: Any, column: str) -> list[str]:
    """A list, as JSON and Parquet can hold, gives a fact for each item."""
    items: Iterable[object] = value if is_list(value) else [value]
    return [text for item in items if (text := cell_text(item, f"column {column!r}"))]
