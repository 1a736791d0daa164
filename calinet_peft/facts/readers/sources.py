"""From a file or Python objects to rows under their column names."""

import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from calinet_peft.errors import CaliNetError, at
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.readers.cells import unguarded
from calinet_peft.facts.readers.chats import holds_chat
from calinet_peft.facts.readers.columns import count_known, find_columns, lacks_relation, with_subject
from calinet_peft.facts.readers.edit_layouts import layout_of
from calinet_peft.facts.readers.faqs import faq_columns, refuse_questions_as_subjects
from calinet_peft.facts.readers.folders import read_folder
from calinet_peft.facts.readers.hub_datasets import is_address, read_dataset
from calinet_peft.facts.readers.json_records import is_json, read_records, unwrapped
from calinet_peft.facts.readers.lama import relation_of_file, with_relations
from calinet_peft.facts.readers.parquet import is_parquet, read_parquet
from calinet_peft.facts.readers.refusals import Refusals
from calinet_peft.facts.readers.rows import Record, Row, numbered, within_limit
from calinet_peft.facts.readers.selection import Selection
from calinet_peft.facts.readers.sparql import is_result
from calinet_peft.facts.readers.tables import find_header, read_rows
from calinet_peft.facts.readers.text import File, as_text, read_file
from calinet_peft.facts.readers.values import VERBATIM
from calinet_peft.facts.readers.wide_columns import check_columns, count_named, is_wide, position_of
from calinet_peft.facts.readers.workbooks import is_workbook, read_workbook

FactSource: TypeAlias = str | os.PathLike[str] | Iterable[Fact | Mapping[str, Any] | Sequence[Any]]
"""A path ("-" is standard input), a Hub address, or rows: Facts, dicts, triples, a `Dataset` or a DataFrame."""

TRIPLE = ("subject", "relation", "object")
_IN_MEMORY = "The table"
_WHOLE = Selection()


class Layout(NamedTuple):
    """How to know a table's header.

    Attributes:
        score: How many of the wanted columns a list of names holds.
        required: Fails if a column is lacking. Gives the positions that every row fills, or None if any may be empty.
    """

    score: Callable[[Sequence[str]], int]
    required: Callable[[Sequence[str]], list[int] | None]


def rows_of(source: FactSource, refusals: Refusals, selection: Selection = _WHOLE) -> tuple[str, Iterable[Row]]:
    """The source's name, as messages quote it, and its rows, less those that are added to `refusals`."""
    if not isinstance(source, str | os.PathLike):
        selection.refuse("sheet", _IN_MEMORY)
        selection.refuse("split", _IN_MEMORY)
        return _IN_MEMORY, _rows_of_objects(source, selection, refusals)
    return _rows_at(os.fspath(source), selection, lambda file: _rows_of_file(file, selection, refusals))


def rows_of_table(
    source: Any, layout: Layout, refusals: Refusals, sheet: str | None, split: str | None
) -> tuple[str, Iterable[Row]]:
    """The same for a table that holds no facts. Each record in it must name its columns."""
    selection = Selection(sheet=sheet, split=split)

    def named(records: Iterable[Record]) -> Iterator[Row]:
        for place, value in records:
            if isinstance(value, Mapping):
                yield Row(place, tuple(map(str, value)), tuple(value.values()))
            else:
                refusals.add(place, f"{reprlib.repr(value)} is not a row. Give each row as a dict (a JSON object).")

    if isinstance(source, str | os.PathLike):
        return _rows_at(os.fspath(source), selection, lambda f: _rows_as_stored(f, layout, named, selection, refusals))
    if isinstance(source, Mapping | bytes) or hasattr(source, "read") or not isinstance(source, Iterable):
        raise CaliNetError(f"Cannot read rows from {reprlib.repr(source)}. Pass a path, a list of dicts or a Dataset.")
    if hasattr(source, "itertuples") or hasattr(source, "with_format"):
        return rows_of(source, refusals, selection)
    return _IN_MEMORY, named(numbered(within_limit(source, _IN_MEMORY)))


def _rows_at(location: str, selection: Selection, read: Callable[[File], Iterable[Row]]) -> tuple[str, Iterable[Row]]:
    if is_address(location) or (location != "-" and os.path.isdir(os.path.expanduser(location))):
        files = (read_dataset if is_address(location) else read_folder)(location, selection.split)
        return location, within_limit((row for file in files for row in read(file)), location)
    file = read_file(location)
    selection.refuse("split", file.name)
    return file.name, read(file)


def columns_of(names: Sequence[str], selection: Selection) -> dict[str, int]:
    """The position of each part of a fact, in a table that has one fact a row."""
    if selection.subject:
        refuse_questions_as_subjects(selection.subject, names)
        names = with_subject(names, position_of(names, selection.subject))
    return find_columns(names)


def _rows_of_file(file: File, selection: Selection, refusals: Refusals) -> Iterable[Row]:
    layout = Layout(partial(_score, selection=selection), partial(_required, name=file.name, selection=selection))
    of_records = partial(_rows_of_records, selection=selection, refusals=refusals)
    rows = unguarded(_rows_as_stored(file, layout, of_records, selection, refusals))
    return rows if selection.names_columns else with_relations(file.name, rows)


def _rows_as_stored(
    file: File,
    layout: Layout,
    of_records: Callable[[Iterable[Record]], Iterable[Row]],
    selection: Selection,
    refusals: Refusals,
) -> Iterable[Row]:
    score, required = layout
    if is_workbook(file):
        return read_workbook(file, selection.sheet, score, required)
    selection.refuse("sheet", file.name)
    if is_parquet(file):
        return read_parquet(file)
    text = as_text(file)
    if is_json(text):
        records = within_limit(read_records(text, refusals), text.name)
        return of_records(unwrapped(text.name, records, score))
    header = find_header(text, score)
    if header is None:
        return []
    with at(text.place(header.line)):
        positions = required(header.names)
    return read_rows(text, header, positions, refusals)


def _score(names: Sequence[str], selection: Selection) -> int:
    found = count_named(names, selection) if selection.names_columns else _count_parts(tuple(names))
    return max(found, 2 * (len(names) > 1 and is_result(names)), 3 * (layout_of(tuple(names)) is not None))


def _count_parts(names: tuple[str, ...]) -> int:
    return max(count_known(names), 2 * bool(faq_columns(names) or holds_chat(names)))


def _required(names: Sequence[str], name: str, selection: Selection) -> list[int] | None:
    """The positions that every row fills, or None where any may be empty. Fails if the header lacks a column."""
    if is_result(names) or (layout_of(tuple(names)) and not selection.names_columns):
        return None
    if not selection.names_columns and (faq_columns(tuple(names)) or holds_chat(tuple(names))):
        return list(faq_columns(tuple(names)) or ()) or None
    if is_wide(names, selection):
        check_columns(names, selection)
        return None
    implied = ["relation"] if relation_of_file(name) and lacks_relation(tuple(names)) else []
    columns = columns_of([*names, *implied], selection)
    optional = ("relation", "prompt") if "prompt" in columns else ()
    return [columns[part] for part in columns if part not in optional]


def _rows_of_objects(source: Any, selection: Selection, refusals: Refusals) -> Iterable[Row]:
    if isinstance(source, Mapping):
        raise CaliNetError(
            f"Expected rows of facts, but got a {type(source).__name__} with the keys {reprlib.repr(list(source))}. "
            'Pass one split of a DatasetDict, such as data["train"], or a list with a dict for each fact.'
        )
    if isinstance(source, bytes) or hasattr(source, "read") or not isinstance(source, Iterable):
        raise CaliNetError(f"Cannot read facts from {reprlib.repr(source)}. Pass a path, a list of rows or a Dataset.")
    if hasattr(source, "itertuples"):
        return _rows_of_data_frame(source, selection.subject)
    if hasattr(source, "with_format"):
        return _rows_of_records(_records_of_dataset(source), selection, refusals)
    return _rows_of_records(numbered(within_limit(source, _IN_MEMORY)), selection, refusals)


def _rows_of_data_frame(frame: Any, subject: str | None) -> Iterator[Row]:
    if subject is not None and subject in frame.index.names and subject not in frame:
        frame = frame.reset_index()
    names = tuple(map(str, frame.columns))
    for number, cells in enumerate(within_limit(frame.itertuples(index=False, name=None), _IN_MEMORY), 1):
        yield Row(f"row {number}", names, cells)


def _records_of_dataset(dataset: Any) -> Iterator[Record]:
    """A ClassLabel column holds numbers that stand for names, and -1 for none."""
    features = dataset.features or {}
    labels = {name: dict(enumerate(kind.names)) for name, kind in features.items() if hasattr(kind, "int2str")}
    rows = within_limit(dataset.with_format(None), _IN_MEMORY)
    return numbered(row | {name: labels[name].get(row[name]) for name in labels} for row in rows)


def _is_header(cells: tuple[str, ...]) -> bool:
    return count_known(cells) >= len(TRIPLE) or (len(cells) != len(TRIPLE) and faq_columns(cells) is not None)


def _rows_of_records(records: Iterable[Record], selection: Selection, refusals: Refusals) -> Iterator[Row]:
    names: tuple[str, ...] = TRIPLE
    for index, (place, value) in enumerate(records):
        if isinstance(value, Fact):
            cells = value.to_dict() | {VERBATIM: True}
            yield Row(value.origin or place, tuple(cells), tuple(cells.values()))
        elif isinstance(value, Mapping):
            yield Row(place, tuple(map(str, value)), tuple(value.values()))
        elif not isinstance(value, tuple | list):
            remedy = "Give each fact as a dict (a JSON object) or as (subject, relation, object)."
            refusals.add(place, f"{reprlib.repr(value)} is not a row. {remedy}")
        elif index == 0 and (selection.names_columns or _is_header(tuple(map(str, value)))):
            names = tuple(map(str, value))  # a header, as csv.reader gives it
        elif len(value) == len(names):
            yield Row(place, names, tuple(value))
        else:
            refusals.add(
                place, f"The row has {len(value)} values, not {len(names)}. Give ({', '.join(names)}), or a dict."
            )
