"""From a workbook to the rows under the header of one of its sheets."""

import io
import logging
import warnings
import zipfile
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from calinet_peft.errors import CaliNetError, at, install_hint, listed_places
from calinet_peft.facts.readers import limits
from calinet_peft.facts.readers.columns import quoted_names
from calinet_peft.facts.readers.rows import HIDDEN, Row, within_limit
from calinet_peft.facts.readers.tables import check_title, count_filled
from calinet_peft.facts.readers.text import File, check_size
from calinet_peft.facts.readers.workbooks.sheet import Line, Sheet

logger = logging.getLogger(__name__)

_ZIP, _OLD_OFFICE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


def is_workbook(file: File) -> bool:
    return file.data.startswith((_ZIP, _OLD_OFFICE))


def read_workbook(
    file: File, sheet: str | None, score: Callable[[Sequence[str]], int], check: Callable[[Sequence[str]], object]
) -> list[Row]:
    """The rows of the sheet that is named, or of the only visible one that has the wanted columns.

    Args:
        file: The workbook.
        sheet: The name of a sheet.
        score: How many of the wanted columns a list of names holds.
        check: Fails on a header that lacks one.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # on styles and extensions, which do not matter here
            found = _find_table(file.name, _candidates(file.name, _open(file), sheet), score, check)
            return _rows(file.name, *found) if found else []
    except CaliNetError:
        raise
    except ImportError as error:
        raise CaliNetError(
            f"{file.name} is a workbook that needs {error.name}. Save it as xlsx or CSV, or install that package. "
            f"{install_hint('tables')}"
        ) from None
    except Exception as error:  # the libraries let the errors of zip, XML and their own parsers through
        raise CaliNetError(
            f"{file.name} is a workbook or an archive that cannot be read ({str(error)[:100]}). "
            "Save its table as xlsx or CSV, without a password."
        ) from None


def _open(file: File) -> list[Sheet]:
    """Each library is imported only for a file that needs it."""
    if file.data.startswith(_OLD_OFFICE):
        from calinet_peft.facts.readers.workbooks.xls import open_xls

        return open_xls(file.data)
    with zipfile.ZipFile(io.BytesIO(file.data)) as archive:
        check_size(sum(part.file_size for part in archive.infolist()), f"{file.name}, unpacked,")
        if "content.xml" in archive.namelist():
            from calinet_peft.facts.readers.workbooks.ods import open_ods

            return open_ods(file.data)
        from calinet_peft.facts.readers.workbooks.xlsx import open_xlsx

        return open_xlsx(file.data, archive)


def _candidates(name: str, sheets: list[Sheet], wanted: str | None) -> list[Sheet]:
    if wanted is None:
        return [sheet for sheet in sheets if sheet.visible]
    if found := [sheet for sheet in sheets if sheet.title.strip().casefold() == wanted.strip().casefold()]:
        return found[:1]
    raise CaliNetError(f"{name} has no sheet {wanted!r}. Give one of {quoted_names([s.title for s in sheets])}.")


def _find_table(
    name: str, sheets: list[Sheet], score: Callable[[Sequence[str]], int], check: Callable[[Sequence[str]], object]
) -> tuple[Sheet, Line] | None:
    """The sheet that has the columns, and its header."""
    tables, problems = [], []
    for sheet in sheets:
        top = list(islice((line for line in sheet.lines() if line.cells), limits.MAX_TITLE_LINES + 1))
        if not top:
            continue
        header = max(top, key=lambda line: score(_names(line)))
        if score(_names(header)) < 2:
            header = max(top, key=lambda line: count_filled(_names(line)) > 1)
        try:
            with at(_place(name, sheet, header)):
                check(_names(header))
            tables.append((sheet, header))
        except CaliNetError as error:
            problems.append((score(_names(header)), sheet.title, error))
    if len(tables) > 1:
        titles = quoted_names([sheet.title for sheet, _ in tables])
        raise CaliNetError(f"{name} has several sheets with these columns: {titles}. Choose one with --sheet.")
    if not tables and problems:
        raise max(problems, key=lambda problem: problem[0])[2]
    if problems:
        others = quoted_names([title for _, title, _ in problems])
        logger.warning("Read only the sheet %r of %s: the columns are not in %s.", tables[0][0].title, name, others)
    return tables[0] if tables else None


def _rows(name: str, sheet: Sheet, header: Line) -> list[Row]:
    lines = within_limit(_below(name, sheet, header), name)
    names, width = _names(header), len(header.cells)
    _fill_merged(sheet, lines, width)
    for message, concerned in (
        ("Skipped the cells to the right of the last column name (%s).", [x for x in lines if len(x.cells) > width]),
        ("Left out struck-out text and raised footnote marks (%s).", [x for x in lines if x.trimmed]),
        (
            "Read rows that are hidden or filtered out (%s). To leave one out, delete it.",
            [x for x in lines if x.hidden],
        ),
    ):
        if concerned:
            logger.warning(message, listed_places([_place(name, sheet, line) for line in concerned]))
    aside = {names[column]: HIDDEN for column in sorted(sheet.hidden_columns) if column < width and names[column]}
    return [
        Row(_place(name, sheet, line), names, (*line.cells[:width], *[""] * (width - len(line.cells))), aside)
        for line in lines
        if any(line.cells[:width])
    ]


def _below(name: str, sheet: Sheet, header: Line) -> Iterator[Line]:
    for line in sheet.lines():
        if line.number < header.number:
            check_title(_place(name, sheet, line), _names(line), _names(header), header.number - line.number)
        elif (line.cells or line.trimmed) and line.cells != header.cells:
            yield line


def _fill_merged(sheet: Sheet, lines: list[Line], width: int) -> None:
    """A cell that spans several rows holds for each of them."""
    numbers = [line.number for line in lines]
    for column, top, bottom in sheet.spans:
        first, *others = lines[bisect_left(numbers, top) : bisect_right(numbers, bottom)] or [Line(0, [])]
        if first.number == top and column < min(width, len(first.cells)):
            for cells in (line.cells for line in others if line.cells):
                cells += [""] * (column + 1 - len(cells))
                cells[column] = first.cells[column]


def _names(line: Line) -> tuple[str, ...]:
    return tuple(" ".join(cell.split()) if isinstance(cell, str) else "" for cell in line.cells)


def _place(name: str, sheet: Sheet, line: Line) -> str:
    return f"{name}, sheet {sheet.title!r}, row {line.number}"
