"""The apostrophe that keeps a spreadsheet from running a cell, and that a report's CSV loses when it is read again."""

import re
from collections.abc import Iterable, Iterator

from calinet_peft.facts.readers.rows import Row

REPORT_COLUMN = "wordings_asked"  # only a report's CSV has it
_FORMULA = re.compile(r"'*\s*[=+\-@＝＋－＠]")  # text that has the apostrophe already gets another, to lose again


def guarded(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def typed(text: str) -> str:
    """A text as it was before `guarded`."""
    return text.removeprefix("'") if _FORMULA.match(text) else text


def unguarded(rows: Iterable[Row]) -> Iterator[Row]:
    """The rows of a report's CSV as they were before `guarded`. Any others stay as typed."""

    def as_it_was(cell: object) -> object:
        return typed(cell) if isinstance(cell, str) else cell

    for row in rows:
        yield row._replace(cells=tuple(map(as_it_was, row.cells))) if REPORT_COLUMN in row.names else row
