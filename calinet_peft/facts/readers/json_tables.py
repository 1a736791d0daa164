"""JSON files that hold a whole table in one object, as pandas and many services write them."""

from collections.abc import Callable, Sequence
from typing import Any

from calinet_peft.facts.readers.rows import Record, check_count
from calinet_peft.facts.readers.sparql import bindings_of


def unwrapped(name: str, records: list[Record], score: Callable[[Sequence[str]], int]) -> list[Record]:
    """The rows inside a file's only object, if it is such a table. Any other records stay as they are.

    Args:
        name: The file's.
        records: Its top-level values.
        score: How many of the wanted columns a list of names holds.
    """
    if len(records) != 1 or not isinstance(table := records[0].value, dict):
        return records
    rows = (
        bindings_of(table) or _of_index(table, score) or (_of_columns if score(list(table)) >= 2 else _of_list)(table)
    )
    check_count(len(rows), name)
    return [Record(f"{name}, item {number}", row) for number, row in enumerate(rows, 1)] or records


def _of_columns(table: dict[str, Any]) -> list[object]:
    """Each column is a list, or a mapping from the rows' labels."""
    columns = list(table.values())
    if all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        columns = [[column[label] for label in columns[0]] for column in columns]
    if not all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return []
    return [dict(zip(table, cells, strict=True)) for cells in zip(*columns, strict=True)]


def _of_index(table: dict[str, Any], score: Callable[[Sequence[str]], int]) -> list[object]:
    """Each row stands under its label."""
    rows = list(table.values())
    return rows if _all_are(rows, dict) and score(list(rows[0])) > max(score(list(table)), 1) else []


def _of_list(table: dict[str, Any]) -> list[object]:
    """{"facts": [rows]}, or {"columns": [names], "data": [rows]}. Of several lists, none is taken for the table."""
    names, data = table.get("columns", ()), table.get("data", ())
    if _all_are(names, str) and _all_are(data, list) and {len(names)} == {len(set(names)), *map(len, data)}:
        return [dict(zip(names, row, strict=True)) for row in data]
    lists = [value for value in table.values() if isinstance(value, list)]
    return lists[0] if len(lists) == 1 and _all_are(lists[0], dict) else []


def _all_are(value: object, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)
