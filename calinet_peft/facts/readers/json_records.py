"""From JSON Lines, or a JSON list, to values with their line."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.readers.refusals import Refusals
from calinet_peft.facts.readers.rows import Record, check_count
from calinet_peft.facts.readers.sparql import bindings_of
from calinet_peft.facts.readers.text import TextFile

_SUFFIXES = (".json", ".jsonl", ".ndjson")
_GAP = r"(?:[\s,\ufeff]++|(?://|#)[^\n]*+)*+"  # between rows: white space, commas and comments
_JSON_START = re.compile(_GAP + r"""(?:\{\s*["'}]|\[\s*["\[\]{])""")
_LIST_START = re.compile(rf"{_GAP}\[(?={_GAP}[\[\]{{])")  # ["a", "b", "c"] is a row, not a list of rows
_LAST_COMMA = re.compile(r",(?=\s*+[}\]])")  # typed after the last item, as Python and JavaScript allow
_STRING_OR_LAST_COMMA = re.compile(rf'("(?:[^"\\\n]++|\\.)*+")|{_LAST_COMMA.pattern}')
_NEXT_VALUE = re.compile(rf"{_GAP}(?=(.))")


def is_json(file: TextFile) -> bool:
    """Whether a file is named or starts like JSON."""
    return file.name.lower().endswith(_SUFFIXES) or _JSON_START.match(file.text) is not None


def read_records(file: TextFile, refusals: Refusals | None = None) -> Iterator[Record]:
    """Yield each top-level value, or each item of a top-level list. Numbers stay the text that was typed.

    Given `refusals`, a broken line of JSON Lines is added to them, and the lines below it are still read.
    """
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=_without_repeats)
    if _LAST_COMMA.search(file.text):
        file = file._replace(text=_STRING_OR_LAST_COMMA.sub(lambda found: found[1] or " ", file.text))
    opening = _LIST_START.match(file.text)
    end = opening.end() if opening else 0
    line, counted, item = 1, 0, 0
    while gap := _NEXT_VALUE.match(file.text, end):
        line += file.text.count("\n", counted, gap.end())
        counted, item = gap.end(), item + 1
        if opening and gap[1] == "]":
            if _NEXT_VALUE.match(file.text, gap.end() + 1):
                raise CaliNetError(
                    f"{file.place(line)}: More text follows the end of the list. Put it all in one list."
                )
            return
        place = f"{file.place(line)}, item {item}" if opening else file.place(line)  # a list may be one long line
        try:
            value, end = _decode(decoder, file.text, counted)
        except CaliNetError as error:
            if refusals is None or opening:
                raise CaliNetError(f"{place}: {error}") from None
            refusals.add(place, str(error))
            end = file.text.find("\n{", counted) + 1 or len(file.text)
        else:
            yield Record(place, value)
    if opening:
        raise CaliNetError(f"{file.place(line)}: The list has no closing ']'. Check that the file is complete.")


def _decode(decoder: json.JSONDecoder, text: str, start: int) -> tuple[object, int]:
    try:
        return decoder.raw_decode(text, start)
    except json.JSONDecodeError as error:
        raise CaliNetError(
            f"This is not valid JSON: {error.msg.removesuffix(' at')} at line {error.lineno}, "
            f"column {error.colno}. Look for a stray comma, or a missing comma, double quote or bracket."
        ) from None
    except RecursionError:
        raise CaliNetError("The JSON is nested too deeply. Write one flat object a row.") from None


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    value = dict(pairs)
    if len(value) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise CaliNetError(f"The key {key!r} comes twice. Keep one.")
    return value


# JSON files that hold a whole table in one object, as pandas and many services write them.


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
