"""From a file or Python objects to rows under their column names."""

import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.columns import count_known, find_columns
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.json_records import is_json, read_records
from calinet_peft.facts.rows import Record, Row, at, numbered, within_limit
from calinet_peft.facts.tables import find_header, read_rows
from calinet_peft.facts.text import TextFile, read_text

FactSource: TypeAlias = str | os.PathLike[str] | Iterable[Fact | Mapping[str, Any] | Sequence[Any]]
"""A path ("-" is standard input), or rows: Facts, dicts, triples, a `datasets.Dataset` or a DataFrame."""

TRIPLE = ("subject", "relation", "object")
_IN_MEMORY = "The table"


def rows_of(source: FactSource) -> tuple[str, Iterable[Row]]:
    """The source's name, as messages quote it, and its rows."""
    if isinstance(source, str | os.PathLike):
        file = read_text(source)
        return file.name, _rows_of_file(file)
    return _IN_MEMORY, _rows_of_objects(source)


def _rows_of_file(file: TextFile) -> Iterable[Row]:
    if is_json(file):
        return _rows_of_records(within_limit(read_records(file), file.name))
    header = find_header(file, count_known)
    if header is None:
        return []
    with at(file.place(header.line)):
        columns = find_columns(header.names)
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
    names: tuple[str, ...] = TRIPLE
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
        elif index == 0 and count_known([str(cell) for cell in value]) >= len(TRIPLE):
            names = tuple(map(str, value))  # a header, as csv.reader gives it
        elif len(value) == len(names):
            yield Row(place, names, tuple(value))
        else:
            raise CaliNetError(
                f"{place}: The row has {len(value)} values, not {len(names)}. Give ({', '.join(names)}), or a dict."
            )
