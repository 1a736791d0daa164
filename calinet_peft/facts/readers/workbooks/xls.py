"""The sheets of a workbook in the format of Excel 97 to 2003."""

import io
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import xlrd

from calinet_peft.facts.readers.workbooks.number_formats import as_shown
from calinet_peft.facts.readers.workbooks.sheet import Cell, Line, Run, Sheet, Span, as_plain, in_order

_SUPERSCRIPT = 1


def open_xls(data: bytes) -> list[Sheet]:
    book = xlrd.open_workbook(file_contents=data, formatting_info=True, ragged_rows=True, logfile=io.StringIO())
    return [_Sheet(sheet) for sheet in book.sheets()]


class _Sheet(Sheet):
    def __init__(self, sheet: Any) -> None:
        super().__init__(sheet.name, sheet.visibility == 0)
        self._sheet = sheet
        self.hidden_columns = {column for column, info in sheet.colinfo_map.items() if info.hidden or not info.width}
        self.spans = {Span(left, top + 1, bottom) for top, bottom, left, _ in sheet.merged_cells}

    def lines(self) -> Iterator[Line]:
        for row in range(self._sheet.nrows):
            read = [self._read(row, column) for column in range(self._sheet.row_len(row))]
            is_hidden = row in self._sheet.rowinfo_map and bool(self._sheet.rowinfo_map[row].hidden)
            cells = in_order({column: cell for column, (cell, _) in enumerate(read)})
            yield Line(row + 1, cells, is_hidden, any(trimmed for _, trimmed in read))

    def _read(self, row: int, column: int) -> tuple[Cell, bool]:
        book, cell = self._sheet.book, self._sheet.cell(row, column)
        if cell.ctype in (xlrd.XL_CELL_EMPTY, xlrd.XL_CELL_BLANK, xlrd.XL_CELL_ERROR):
            return "", False
        style = book.xf_list[cell.xf_index]
        if cell.ctype == xlrd.XL_CELL_TEXT:
            starts = [(0, style.font_index), *self._sheet.rich_text_runlist_map.get((row, column), ()), (None, None)]
            parts = ((cell.value[start:end], book.font_list[font]) for (start, font), (end, _) in pairwise(starts))
            return as_plain(Run(text, font.escapement == _SUPERSCRIPT, bool(font.struck_out)) for text, font in parts)
        if book.font_list[style.font_index].struck_out:
            return "", True
        if cell.ctype == xlrd.XL_CELL_BOOLEAN:
            return str(bool(cell.value)).upper(), False
        return as_shown(cell.value, book.format_map[style.format_key].format_str, book.datemode == 1), False
