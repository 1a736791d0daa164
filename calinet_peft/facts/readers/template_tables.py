"""Templates kept in a spreadsheet, with a row or a column for each wording."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from calinet_peft.errors import CaliNetError, at
from calinet_peft.facts.readers.columns import column_key, is_misspelling, quoted_names
from calinet_peft.facts.readers.placeholders import is_placeholder
from calinet_peft.facts.readers.refusals import Refusals
from calinet_peft.facts.readers.rows import Record, Row, cell_text
from calinet_peft.facts.readers.tables import find_header, read_rows
from calinet_peft.facts.readers.text import File, TextFile
from calinet_peft.facts.readers.workbooks import read_workbook
from calinet_peft.facts.relation import relation_key
from calinet_peft.facts.template import parse_template

_COLUMN = re.compile(
    r"(?P<relation>relations?)|(?P<many>many)"
    r"|(?P<templates>(?:template|wording|pattern)s?\d*)|(?P<negatives>negative(?:template|wording)?s?\d*)"
    r"|(?P<paraphrases>paraphrases?\d*)|(?P<near_misses>nearmiss(?:es)?\d*)|(?P<reply>reply)"
    r"|(?P<model_written_by>modelwrittenby)"
)


def records_of_workbook(file: File) -> list[Record]:
    """A record for each relation, as a line of JSON would give it."""
    return _gathered(read_workbook(file, None, _score, _check))


def records_of_csv(file: TextFile) -> list[Record]:
    """A record for each relation, as a line of JSON would give it."""
    if (header := find_header(file, _score)) is None:
        return []
    with at(file.place(header.line)):
        _check(header.names)
    return _gathered(read_rows(file, header, None))


def _key(name: str) -> str | None:
    found = _COLUMN.fullmatch(column_key(name))
    return found.lastgroup if found else None


def _score(names: Sequence[str]) -> int:
    return len(set(map(_key, names)) - {None})


def _check(names: Sequence[str]) -> None:
    keys = list(map(_key, names))
    if keys.count("relation") != 1 or not {"templates", "many", "paraphrases", "near_misses", "reply"} & set(keys):
        raise CaliNetError(
            "Expected the columns relation and template, and optionally negative and many; "
            f"found {quoted_names(names)}. Correct the column names, or write JSON Lines."
        )
    for name, key in zip(names, keys, strict=True):
        if key is None and any(is_misspelling(name.rstrip("0123456789"), word) for word in ("template", "negative")):
            raise CaliNetError(f"The column {name!r} is not read, but looks like one of wordings. Rename it.")


def _gathered(rows: Iterable[Row]) -> list[Record]:
    places: dict[str, str] = {}
    relations: dict[str, dict[str, Any]] = {}
    with Refusals() as refusals:
        for row in rows:
            with refusals.at(row.place):
                keyed = ((_key(name), cell) for name, cell in zip(row.names, row.cells, strict=True))
                texts = ((key, cell_text(cell, "cell")) for key, cell in keyed if key)
                cells = [(key, text) for key, text in texts if text and not is_placeholder(text)]
                if not (name := dict(cells).get("relation")):
                    raise CaliNetError("The row names no relation. Complete the row, or remove it.")
                places.setdefault(relation_key(name), row.place)
                _add(relations.setdefault(relation_key(name), {"relation": name}), cells)
    return [Record(places[key], relation) for key, relation in relations.items()]


def _add(relation: dict[str, Any], cells: Iterable[tuple[str, str]]) -> None:
    for key, text in cells:
        if key == "many" and relation.setdefault(key, text.lower()) != text.lower():
            raise CaliNetError(f"'many' is {text!r} here, and {relation[key]!r} above. Keep one.")
        if key in ("reply", "model_written_by") and relation.setdefault(key, text) != text:
            raise CaliNetError(f"{key!r} is {text!r} here, and {relation[key]!r} above. Keep one.")
        if key in ("templates", "negatives", "paraphrases", "near_misses"):
            parse_template(text)  # so that an error gives this row
            relation.setdefault(key, []).append(text)
