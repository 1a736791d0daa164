"""From CSV text to rows under a header, whatever the separator and whatever stands above the header."""

import logging
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from itertools import islice, pairwise
from typing import NamedTuple

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.readers import limits
from calinet_peft.facts.readers.refusals import Refusals
from calinet_peft.facts.readers.rows import Row, within_limit
from calinet_peft.facts.readers.text import TextFile

logger = logging.getLogger(__name__)

_SEPARATORS = ",;\t|"
_SEPARATOR_LINE = re.compile(r'\s*"?sep=([^\n"])"?[,;\t ]*\n', re.IGNORECASE)
_LINE_WITH_TEXT = re.compile(r'^[^\S\n]*+(?:[,;|"][^\S\n]*+)*+[^\n]', re.MULTILINE)
_NO_CONTENT = re.compile(r"[\s\ufeff\u200b]*|[ :]*---[-: ]*")  # the second is the rule under a Markdown header
_END_OF_NAME = re.compile(r" (?:(?:Inc|Ltd|LLC|Corp|Co|Jr|Sr|PLC|plc|GmbH)\.?|D\.C\.|S\.A\.|N\.V\.|L\.P\.)")
_THOUSANDS = re.compile(r"[$€£]?[1-9]\d{0,2},\d{3}")


_QUOTE_REMEDY = 'Close it. To keep a quote as text, put the cell in quotes and double it: "5"" disk".'


class Header(NamedTuple):
    """A table's column names, and how to find the rows under them. `is_spaced` if a space follows a separator."""

    names: tuple[str, ...]
    separator: str
    offset: int
    line: int
    is_spaced: bool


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


def read_rows(
    file: TextFile, header: Header, required: Collection[int] | None, refusals: Refusals | None = None
) -> list[Row]:
    """The rows under a header, without empty rows and repeats of the header.

    Args:
        file: The table.
        header: Its header.
        required: The positions of the columns that every row fills. None for a wide table, where any may be empty.
        refusals: Takes the rows whose cells do not fit the header. By default, they are raised here.
    """
    lines = islice(split_rows(file, header.separator, header.offset, header.line), 1, None)
    width = max(position for position, name in enumerate(header.names, 1) if name)
    names, rows = header.names[:width], []
    data = within_limit((row for row in lines if _is_data(row[1], header)), file.name)
    shortest = min((len(cells) for _, cells in data), default=0)
    may_end_early = required is None or width - 1 not in required
    last_is_rare = sum(count_filled(cells[width - 1 :]) for _, cells in data) == 1
    may_hide_commas = may_end_early and header.separator == "," and not header.is_spaced
    remedy = f"Put double quotes around a value that holds {header.separator!r}"
    with Refusals() if refusals is None else nullcontext(refusals) as refused:
        for line, cells in data:
            # An unquoted separator pushes cells to the right, and the cell that it pushes out may be an empty one.
            if required is None:
                pushed = len(cells) > max(len(header.names), shortest)
            else:
                pushed = len(cells) > len(header.names) and may_end_early and bool(cells[width - 1].strip())
            if pushed or count_filled(cells[width:]):
                counts = f"The row has {len(cells)} cells, but the header names {width} columns."
                refused.add(file.place(line), f"{counts} {remedy}, or name or remove the extra cell.")
            elif may_hide_commas and (value := _cut_at_comma(cells, width, shortest, last_is_rare)):
                advice = "If they are two cells, take out any space between them, and give every row all its cells."
                refused.add(file.place(line), f"{value!r} looks like one value, cut at its comma. {remedy}. {advice}")
            else:
                rows.append(Row(file.place(line), names, (*cells[:width], *[""] * (width - len(cells)))))
    return rows


def _cut_at_comma(cells: list[str], width: int, shortest: int, last_is_rare: bool) -> str | None:
    """Two cells that look like one unquoted value, in a row that may have left out its last cell to make room."""
    is_longer = shortest < min(len(cells), width)
    stands_out = is_longer or (last_is_rare and count_filled(cells[width - 1 :]) > 0)
    is_spaced = all(cell.startswith(" ") for cell in cells[1:] if cell) and len(cells) > 2
    for left, right in pairwise(cells):
        is_prose = not is_spaced and left[-1:].strip() and right[:1] == " " and right[1:2].strip() and right[-1] != " "
        if is_prose and (stands_out or _END_OF_NAME.fullmatch(right)):
            return f"{left},{right}"
        if is_longer and _THOUSANDS.fullmatch(f"{left},{right}"):
            return f"{left},{right}"
    return None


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
            is_spaced = any(cell.startswith(" ") for cell in cells[1:])
            yield Header(tuple(cell.strip() for cell in cells), separator, counted, line, is_spaced)


def _is_data(cells: list[str], header: Header) -> bool:
    if all(_NO_CONTENT.fullmatch(cell) for cell in cells):
        return False
    repeated = (cell.strip(' \ufeff"') == name for cell, name in zip(cells, header.names, strict=False))
    return len(cells) != len(header.names) or not all(repeated)


def count_filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


# From CSV text to cells. The csv module either drops the quotes of `"Weird Al" Yankovic` and reads on past an unclosed
# quote, or in its strict mode refuses that name and a space after a closing quote. People type both, so the splitting
# is done here.


def split_rows(file: TextFile, separator: str, start: int, line: int) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's first line and its cells, beginning at offset `start`, which is on `line`."""
    text, mark = file.text, re.escape(separator)
    cell = re.compile(
        rf'(?:[ \xa0]*+"(?P<quoted>(?:[^"]++|"")*+)"[ \xa0]*|(?P<bare>[^{mark}\n]*))(?P<end>{mark}|\n|\Z)'
    )
    while start < len(text):
        end = text.find("\n", start) + 1 or len(text)
        if text.find('"', start, end) < 0:
            cells = text[start:end].removesuffix("\n").split(separator)
        else:
            cells, end = _split_quoted(file, cell, start, line)
            _check_no_rows_inside(cells, separator, file.place(line))
        yield line, cells
        line += text.count("\n", start, end)
        start = end


def _split_quoted(file: TextFile, cell: re.Pattern[str], start: int, line: int) -> tuple[list[str], int]:
    """The cells of the row at `start`, and the offset of the next row."""
    cells = []
    for match in cell.finditer(file.text, start):
        bare = match["bare"]
        if bare and bare.lstrip().startswith('"') and bare.count('"') % 2:
            raise CaliNetError(f"{file.place(line)}: The quote in {bare[:40]!r} is not closed. {_QUOTE_REMEDY}")
        cells.append(match["quoted"].replace('""', '"') if bare is None else bare)
        if match["end"] in ("\n", ""):
            break
    return cells, match.end()


def _check_no_rows_inside(cells: list[str], separator: str, place: str) -> None:
    """Two stray quotes in a column make one well-formed cell out of all the rows between them."""
    for position, cell in enumerate(cells):
        if "\n" in cell and len(cells) > 1:
            first, *_, last = cell.split("\n")
            if first.count(separator) == len(cells) - 1 - position and last.count(separator) == position:
                raise CaliNetError(
                    f"{place}: The quote before {first[:40]!r} is not closed on its line, "
                    f"and takes in the rows below. {_QUOTE_REMEDY}"
                )
