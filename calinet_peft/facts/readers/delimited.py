"""From CSV text to cells.

The csv module either drops the quotes of `"Weird Al" Yankovic` and reads on past an unclosed quote, or in its strict
mode refuses that name and a space after a closing quote. People type both, so the splitting is done here.
"""

import re
from collections.abc import Iterator

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.readers.text import TextFile

_QUOTE_REMEDY = 'Close it. To keep a quote as text, put the cell in quotes and double it: "5"" disk".'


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
