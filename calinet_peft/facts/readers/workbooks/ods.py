"""The sheets of an OpenDocument workbook, which stores the text that each cell shows."""

import io
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import odfdo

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

_OPEN_DATE = re.compile(r"\d{1,4}[-/.] ?\d{1,2}[-/.] ?\d{1,4}|\d{1,2}[- .]+[^\W\d]+[- .]+\d\d(?!\d)")  # 03/04/57
_SPACES = {"text:s": " ", "text:tab": " ", "text:line-break": "\n"}
_MAX_ROWS = 2**24


class _Styles(NamedTuple):
    """The names of the styles that matter."""

    raised: set[str]
    struck: set[str]
    hidden: set[str]


def open_ods(data: bytes) -> list[Sheet]:
    document = odfdo.Document(io.BytesIO(data))

    def styles(test: str) -> set[str]:
        found: Any = (s for part in (document.content, document.styles) for s in part.xpath(f"//style:style[{test}]"))
        return {style.get_attribute_string("style:name") for style in found}

    position, strike = "style:text-properties/@style:text-position", "style:text-properties/@style:text-line-through"
    marks = _Styles(
        styles(f"starts-with({position}, 'super') or number(substring-before({position}, '%')) > 0"),
        styles(f"{strike}-style != 'none' or {strike}-type != 'none'"),
        styles("style:table-properties/@table:display = 'false'"),
    )
    return [_Sheet(table, marks) for table in document.body.get_elements("table:table")]


class _Sheet(Sheet):
    def __init__(self, table: Any, styles: _Styles) -> None:
        super().__init__(table.name, table.get_attribute_string("table:style-name") not in styles.hidden)
        self._table, self._styles = table, styles
        self._column_styles: list[str | None] = []
        for column in table.get_elements(".//table:table-column"):
            start = len(self._column_styles)
            count = min(_count(column, "columns-repeated"), MAX_COLUMNS - start)
            self._column_styles += [column.get_attribute_string("table:default-cell-style-name")] * count
            if _is_hidden(column):
                self.hidden_columns.update(range(start, start + count))

    def lines(self) -> Iterator[Line]:
        number = 1
        for row in self._table.get_elements(".//table:table-row"):
            cells: dict[int, Cell] = {}
            column, any_trimmed = 0, False
            for element in row.children:
                (cell, trimmed), count = self._read(element, column), _count(element, "columns-repeated")
                if cell:
                    cells |= dict.fromkeys(range(column, min(column + count, MAX_COLUMNS)), cell)
                if (rows := _count(element, "rows-spanned")) > 1:
                    self.spans.add(Span(column, number, number + rows - 1))
                column, any_trimmed = column + count, any_trimmed or trimmed
            end = min(number + _count(row, "rows-repeated"), _MAX_ROWS)
            if cells or any_trimmed:
                yield from (Line(each, in_order(cells), _is_hidden(row), any_trimmed) for each in range(number, end))
            number = end

    def _read(self, element: Any, column: int) -> tuple[Cell, bool]:
        get = element.get_attribute_string
        if element.tag != "table:table-cell" or get("calcext:value-type") == "error":
            return "", False
        style = get("table:style-name") or next(iter(self._column_styles[column : column + 1]), None)
        font = Run("", struck=style in self._styles.struck)
        paragraphs = (child for child in element.children if child.tag == "text:p")
        text, trimmed = as_plain(run for child in paragraphs for run in (*self._runs(child, font), Run("\n")))
        if trimmed:
            return text, True
        if date := get("office:date-value"):
            return _OPEN_DATE.sub(date[:10], text, 1) if _OPEN_DATE.match(text) else text or date, False
        if value := get("office:value"):
            is_negative_by_colour = value.startswith("-") and re.fullmatch(r"[$€£]?[\d.,]+\s?[%€]?", text)
            return f"-{text}" if is_negative_by_colour else text or as_shown(float(value), "General"), False
        if not text and get("table:formula") and not element.children:
            return Unreadable(NOT_CALCULATED), False
        return text or get("office:string-value") or "", False

    def _runs(self, element: Any, font: Run) -> Iterator[Run]:
        style = element.get_attribute_string("text:style-name")
        font = Run("", font.raised or style in self._styles.raised, font.struck or style in self._styles.struck)
        yield font._replace(text=_SPACES.get(element.tag) or element.text or "")
        for child in element.children:
            yield from self._runs(child, font)
            yield font._replace(text=child.tail or "")


def _count(element: Any, what: str) -> int:
    return int(element.get_attribute_string(f"table:number-{what}") or 1)


def _is_hidden(element: Any) -> bool:
    return element.get_attribute_string("table:visibility") in ("collapse", "filter")
