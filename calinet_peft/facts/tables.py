"""From CSV text to rows under a header, whatever the separator and whatever stands above the header."""

import logging
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from calinet_peft.errors import CaliNetError
from calinet_peft.facts import limits
from calinet_peft.facts.delimited import split_rows
from calinet_peft.facts.rows import Row, within_limit
from calinet_peft.facts.text import TextFile

logger = logging.getLogger(__name__)

_SEPARATORS = ",;\t|"
_SEPARATOR_LINE = re.compile(r'\s*"?sep=([^\n"])"?[,;\t ]*\n', re.IGNORECASE)
_LINE_WITH_TEXT = re.compile(r'^[^\S\n]*+(?:[,;|"][^\S\n]*+)*+[^\n]', re.MULTILINE)
_NO_CONTENT = re.compile(r"[\s\ufeff\u200b]*|[ :]*---[-: ]*")  # the second is the rule under a Markdown header


class Header(NamedTuple):
    """A table's column names, and how to find the rows under them."""

    names: tuple[str, ...]
    separator: str
    offset: int
    line: int


def find_header(file: TextFile, score: Callable[[Sequence[str]], int]) -> Header | None:
    """Find the line and the separator that give the best column names. None if the file has no text.

    Args:
        file: The table.
        score: How many of the wanted columns a list of names holds.
    """
    candidates = list(_possible_headers(file))
    if not candidates:
        return None
    header = max(candidates, key=lambda candidate: score(candidate.names))
    if score(header.names) < 2:  # chance can give one; messages then quote the first line that has columns
        return max(candidates, key=lambda candidate: count_filled(candidate.names) > 1)
    for above in candidates:
        if above.line < header.line and above.separator == header.separator:
            check_title(file.place(above.line), above.names, header.names, header.line - above.line)
    return header


def check_title(place: str, cells: Sequence[str], names: Sequence[str], distance: int) -> None:
    """Refuse a line right above the header that fills each of its columns, as sorting a whole sheet leaves it."""
    if count_filled(cells) <= 2:
        return
    if distance == 1 and [bool(cell) for cell in cells] == [bool(name) for name in names]:
        raise CaliNetError(
            f"{place}: This looks like a row, but stands above the header. "
            "Move the header to the top. If it is a title, put an empty line below it."
        )
    logger.warning("%s is above the header, so it was skipped as a title.", place)


def read_rows(file: TextFile, header: Header, required: Collection[int] | None) -> list[Row]:
    """The rows under a header, without empty rows and repeats of the header.

    Args:
        file: The table.
        header: Its header.
        required: The positions of the columns that every row fills. None for a wide table, where any may be empty.
    """
    lines = islice(split_rows(file, header.separator, header.offset, header.line), 1, None)
    width = max(position for position, name in enumerate(header.names, 1) if name)
    names, rows = header.names[:width], []
    data = within_limit((row for row in lines if _is_data(row[1], header)), file.name)
    usual = max(len(header.names), min((len(cells) for _, cells in data), default=0))
    for line, cells in data:
        # An unquoted separator pushes cells to the right, and the cell that it pushes out may be an empty one.
        if required is None:
            pushed = len(cells) > usual
        else:
            pushed = len(cells) > len(header.names) and width - 1 not in required and bool(cells[width - 1].strip())
        if pushed or count_filled(cells[width:]):
            raise CaliNetError(
                f"{file.place(line)}: The row has {len(cells)} cells, but the header names {width} columns. "
                f"Put double quotes around a value that holds {header.separator!r}, or name or remove the extra cell."
            )
        rows.append(Row(file.place(line), names, (*cells[:width], *[""] * (width - len(cells)))))
    return rows


def _possible_headers(file: TextFile) -> Iterator[Header]:
    """Each of the first lines, split by each separator."""
    declared = _SEPARATOR_LINE.match(file.text)
    line, counted = 1, 0
    starts = _LINE_WITH_TEXT.finditer(file.text, declared.end() if declared else 0)
    for start in islice(starts, limits.MAX_TITLE_LINES + 1):
        line += file.text.count("\n", counted, start.start())
        counted = start.start()
        for separator in dict.fromkeys((declared[1] if declared else "") + _SEPARATORS):
            try:
                _, cells = next(split_rows(file, separator, counted, line))
            except CaliNetError:  # a title may hold a stray quote, and a wrong separator cuts quoted cells apart
                continue
            yield Header(tuple(cell.strip() for cell in cells), separator, counted, line)


def _is_data(cells: list[str], header: Header) -> bool:
    if all(_NO_CONTENT.fullmatch(cell) for cell in cells):
        return False
    repeated = (cell.strip(' \ufeff"') == name for cell, name in zip(cells, header.names, strict=False))
    return len(cells) != len(header.names) or not all(repeated)


def count_filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
