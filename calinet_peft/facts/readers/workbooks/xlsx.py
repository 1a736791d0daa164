"""The sheets of an xlsx workbook.

They are streamed with openpyxl's parser, since its read-only sheets leave out hidden columns and merged cells.
"""

import datetime
import io
import re
import zipfile
from collections.abc import Iterator
from functools import cache
from typing import Any

import openpyxl
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.cell.rich_text import CellRichText
from openpyxl.styles.numbers import BUILTIN_FORMATS, BUILTIN_FORMATS_MAX_SIZE
from openpyxl.utils.datetime import MAC_EPOCH, to_excel
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from calinet_peft.facts.readers.rows import Unreadable
from calinet_peft.facts.readers.workbooks.number_formats import as_shown
from calinet_peft.facts.readers.workbooks.sheet import (
    MAX_COLUMNS,
    NOT_CALCULATED,
    Cell,
    Line,
    Run,
    Sheet,
    Span,
    as_plain,
    in_order,
)

_ESCAPED = re.compile(r"_x(00[01][0-9A-Fa-f])_")  # how a workbook stores a control character, such as a line end
_FORMATS = BUILTIN_FORMATS | {30: "m/d/yy", 31: "m/d/yy", 44: '"$"#,##0.00;"$"(#,##0.00);"$"-'}
_TRUE = ("1", "true")


def open_xlsx(data: bytes, archive: zipfile.ZipFile) -> list[Sheet]:
    book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, keep_links=False, rich_text=True)
    # XlsxWriter saves 0 for each formula, and asks the program that opens the file to calculate them.
    is_stale = "xl/workbook.xml" in archive.namelist() and b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
    return [_Sheet(sheet, is_stale) for sheet in book.worksheets]


class _Parser(WorkSheetParser):
    def parse_cell(self, element: Any) -> Any:
        return {**super().parse_cell(element), "is_formula": element.find(FORMULA_TAG) is not None}


class _Sheet(Sheet):
    def __init__(self, sheet: Any, is_stale: bool) -> None:
        super().__init__(sheet.title, sheet.sheet_state == "visible")
        self._sheet, self._is_stale = sheet, is_stale
        self._style = cache(self._find_style)

    def lines(self) -> Iterator[Line]:
        with self._sheet._get_source() as source:
            parser: Any = _Parser(source, self._sheet._shared_strings, data_only=True, rich_text=True)
            for number, row in parser.parse():
                read = {cell["column"] - 1: self._read(cell) for cell in row}
                is_hidden = parser.row_dimensions.pop(str(number), {}).get("hidden") in _TRUE
                cells = in_order({column: cell for column, (cell, _) in read.items()})
                yield Line(number, cells, is_hidden, any(trimmed for _, trimmed in read.values()))
        for columns in parser.column_dimensions.values():
            if columns.get("hidden") in _TRUE or float(columns.get("width", 1)) == 0:
                self.hidden_columns.update(range(int(columns["min"]) - 1, min(int(columns["max"]), MAX_COLUMNS)))
        merged = parser.merged_cells.mergeCell if parser.merged_cells else ()
        self.spans = {Span(cell.min_col - 1, cell.min_row, cell.max_row) for cell in merged}

    def _read(self, cell: dict[str, Any]) -> tuple[Cell, bool]:
        value, epoch = cell["value"], self._sheet.parent.epoch
        if cell["is_formula"] and cell["data_type"] == "n" and (value is None or (value == 0 and self._is_stale)):
            return Unreadable(NOT_CALCULATED), False
        if value is None or cell["data_type"] == "e":
            return "", False
        code, is_struck = self._style(cell["style_id"] or 0)
        if isinstance(value, CellRichText):
            return as_plain(_run(part, is_struck) for part in value)
        if is_struck:
            return "", True
        if isinstance(value, str | bool):
            return str(value).upper() if isinstance(value, bool) else _unescaped(value).strip(), False
        if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
            value, code = to_excel(value, epoch), "yyyy-mm-dd hh:mm:ss" if code == "General" else code
        return as_shown(value, code, epoch == MAC_EPOCH), False

    def _find_style(self, style: int) -> tuple[str | None, bool]:
        """A style's number format, and whether its font is struck out."""
        cell: Any = ReadOnlyCell(self._sheet, 1, 1, None, style_id=style)
        number = cell.style_array.numFmtId
        return _FORMATS.get(number) if number < BUILTIN_FORMATS_MAX_SIZE else cell.number_format, bool(cell.font.strike)


def _run(part: Any, is_struck: bool) -> Run:
    if isinstance(part, str):
        return Run(_unescaped(part), struck=is_struck)
    return Run(_unescaped(part.text), part.font.vertAlign == "superscript", bool(part.font.strike))


def _unescaped(text: str) -> str:
    return _ESCAPED.sub(lambda code: chr(int(code[1], 16)), text)
