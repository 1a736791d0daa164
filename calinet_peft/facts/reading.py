"""Read facts from a file or from Python objects."""

import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.columns import count_known, find_columns
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.json_records import is_json, read_records
from calinet_peft.facts.rows import Record, Row, cell_text, numbered, within_limit
from calinet_peft.facts.tables import find_header, read_rows
from calinet_peft.facts.template import template_of_row
from calinet_peft.facts.text import TextFile, read_text

FactSource: TypeAlias = str | os.PathLike[str] | Iterable[Fact | Mapping[str, Any] | Sequence[Any]]
"""A path ("-" is standard input), or rows: Facts, dicts, triples, a `datasets.Dataset` or a DataFrame."""

_TRIPLE = ("subject", "relation", "object")
_IN_MEMORY = "The table"


def read_facts(source: FactSource) -> list[Fact]:
    """Read every row as a fact, in input order, duplicates included.

    Args:
        source: The path of a CSV, TSV, JSON Lines or JSON file ("-" is standard input); an iterable of Facts,
            dicts or (subject, relation, object) tuples; a `datasets.Dataset`; or a pandas DataFrame.

    Raises:
        CaliNetError: There are no facts, or a row cannot be read for certain.
    """
    if isinstance(source, str | os.PathLike):
        file = read_text(source)
        name, rows = file.name, _rows_of_file(file)
    else:
        name, rows = _IN_MEMORY, _rows_of_objects(source)
    facts = _to_facts(rows)
    if not facts:
        raise CaliNetError(f"{name} is empty: it has no facts. Add a row with a subject, a relation and an object.")
    return facts


def _rows_of_file(file: TextFile) -> Iterable[Row]:
    if is_json(file):
        return _rows_of_records(within_limit(read_records(file), file.name))
    header = find_header(file, count_known)
    if header is None:
        return []
    columns = _columns_at(file.place(header.line), header.names)
    optional = ("relation", "prompt") if "prompt" in columns else ()
    return read_rows(file, header, required=[columns[part] for part in columns if part not in optional])


def _rows_of_objects(source: Any) -> Iterable[Row]:
    if isinstance(source, Mapping):
        raise CaliNetError(
            f"Expected rows of facts, but got a {type(source).__name__} with the keys {reprlib.repr(list(source))}. "
            'Pass one split of a DatasetDict, such as data["train"], or a list with a dict for each fact.'
        )
    if isinstance(source, bytes) or hasattr(source, "read") or not isinstance(source, Iterable):
        raise CaliNetError(f"Cannot read facts from {reprlib.repr(source)}. Pass a path, a list of rows or a Dataset.")
    if hasattr(source, "itertuples"):
        return _rows_of_data_frame(source)
    if hasattr(source, "with_format"):
        return _rows_of_dataset(source)
    return _rows_of_records(numbered(within_limit(source, _IN_MEMORY)))


def _rows_of_data_frame(frame: Any) -> Iterator[Row]:
    names = tuple(map(str, frame.columns))
    for number, cells in enumerate(within_limit(frame.itertuples(index=False, name=None), _IN_MEMORY), 1):
        yield Row(f"row {number}", names, cells)


def _rows_of_dataset(dataset: Any) -> Iterator[Row]:
    """A ClassLabel column holds numbers that stand for names, and -1 for none."""
    features = dataset.features or {}
    labels = {name: dict(enumerate(kind.names)) for name, kind in features.items() if hasattr(kind, "int2str")}
    rows = within_limit(dataset.with_format(None), _IN_MEMORY)
    return _rows_of_records(numbered(row | {name: labels[name].get(row[name]) for name in labels} for row in rows))


def _rows_of_records(records: Iterable[Record]) -> Iterator[Row]:
    names: tuple[str, ...] = _TRIPLE
    for index, (place, value) in enumerate(records):
        if isinstance(value, Fact):
            cells = value.to_dict()
            yield Row(value.origin or place, tuple(cells), tuple(cells.values()))
        elif isinstance(value, Mapping):
            yield Row(place, tuple(map(str, value)), tuple(value.values()))
        elif not isinstance(value, tuple | list):
            raise CaliNetError(
                f"{place}: {reprlib.repr(value)} is not a row. "
                "Give each fact as a dict (a JSON object) or as (subject, relation, object)."
            )
        elif index == 0 and count_known([str(cell) for cell in value]) >= len(_TRIPLE):
            names = tuple(map(str, value))  # a header, as csv.reader gives it
        elif len(value) == len(names):
            yield Row(place, names, tuple(value))
        else:
            raise CaliNetError(
                f"{place}: The row has {len(value)} values, not {len(names)}. Give ({', '.join(names)}), or a dict."
            )


def _to_facts(rows: Iterable[Row]) -> list[Fact]:
    facts = []
    columns: dict[tuple[str, ...], dict[str, int]] = {}
    for row in rows:
        if row.names not in columns:
            columns[row.names] = _columns_at(row.place, row.names)
        try:
            facts.append(_to_fact(row, columns[row.names]))
        except CaliNetError as error:
            raise CaliNetError(f"{row.place}: {error}") from None
    return facts


def _columns_at(place: str, names: Sequence[str]) -> dict[str, int]:
    try:
        return find_columns(names)
    except CaliNetError as error:
        raise CaliNetError(f"{place}: {error}") from None


def _to_fact(row: Row, columns: dict[str, int]) -> Fact:
    cells = {part: cell_text(row.cells[position], part) for part, position in columns.items()}
    prompt = cells.get("prompt") or None
    missing = [part for part in _TRIPLE if not cells.get(part) and not (part == "relation" and prompt)]
    if missing:
        lacks = " and no ".join(missing)
        raise CaliNetError(f"The row {reprlib.repr(list(row.cells))} has no {lacks}. Complete the row, or remove it.")
    if prompt:
        template_of_row(prompt, cells["subject"])
    return Fact(cells["subject"], cells.get("relation", ""), cells["object"], prompt, origin=row.place)
