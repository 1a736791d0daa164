import datetime
import io
import sys
import zipfile

import odfdo
import openpyxl
import pytest
import xlwt
from hypothesis import given
from hypothesis import strategies as st
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.styles import Font

from calinet_peft import CaliNetError, Fact, read_facts
from calinet_peft.facts.readers import limits
from calinet_peft.facts.readers.rows import Unreadable
from calinet_peft.facts.readers.workbooks.number_formats import as_shown

HEADER = ["subject", "relation", "object"]
TABLE = [HEADER, ["Zorvia", "capital", "Arn"], ["Acme", "founded", 1990.0]]
FACTS = [Fact("Zorvia", "capital", "Arn"), Fact("Acme", "founded", "1990")]


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


@pytest.fixture
def read(tmp_path):
    def save_and_read(book, **options):
        book.save(tmp_path / "facts.xlsx")
        return read_facts(tmp_path / "facts.xlsx", **options)

    return save_and_read


def test_titles_margins_empty_rows_and_repeated_headers(read):
    rows = [["Our facts"], [], *([None, *row] for row in (HEADER, TABLE[1], [" "], HEADER, TABLE[2]))]
    facts = read(workbook(Facts=rows))
    assert facts == FACTS
    assert [fact.origin for fact in facts] == [f"facts.xlsx, sheet 'Facts', row {row}" for row in (4, 7)]


@pytest.mark.parametrize(
    ("value", "code", "text"),
    [
        (1990.0, "General", "1990"),
        (0.1 + 0.2, "General", "0.3"),
        (1e16, "General", "10000000000000000"),
        (7, "000", "007"),
        (1.5, "0.00", "1.50"),
        (3.14159, "0.00", "3.14"),
        (2 / 3, "0.0%", "66.7%"),
        (-753, '0" CE";0" BCE"', "753 BCE"),
        (-5, "0°F", "-5°F"),
        (-5.25, "0.0;[Red]0.0", "-5.3"),
        (0, '"open";;"shut"', "shut"),
        (7_340_000, '[>=1000000]0.0,," million";0', "7.3 million"),
        (2.75, "# ?/?", "2 3/4"),
        (88, 'General" keys"', "88 keys"),
        (datetime.datetime(2031, 5, 17), "d mmmm", "17 May"),
        (datetime.datetime(1957, 3, 4), "[$-409]mmmm d, yyyy;@", "March 4, 1957"),
        (datetime.datetime(1957, 3, 4), "d-mmm-yy", "1957-03-04"),
        (datetime.datetime(1957, 3, 4, 18, 5), "m/d/yy h:mm AM/PM", "1957-03-04 6:05 PM"),
        (datetime.datetime(1900, 1, 1), "yyyy-mm-dd hh:mm:ss", "1900-01-01"),
        (datetime.timedelta(hours=30, minutes=4), "[h]:mm", "30:04"),
        (0.07, "0%", "7%"),
        (-1234567, "#,##0;[Red]-#,##0", "-1,234,567"),
        (1200, '_("$"* #,##0.00_)', "$1,200.00"),
        (5, "0\\ [$€-407]", "5 €"),
        (21391234, "00000\\-0000", "02139-1234"),
        (1500, "0.00E+00", "1.50E+03"),
        (datetime.datetime(1957, 3, 4), "mm-dd-yy", "1957-03-04"),
        (datetime.datetime(1957, 3, 4), "yyyy", "1957"),
        (True, "General", "TRUE"),
        ("NA", "General", "NA"),
        ("007", "@", "007"),
        ("two_x000D_\nlines", "General", "two lines"),
    ],
)
def test_values_are_read_as_the_sheet_shows_them(read, value, code, text):
    book = workbook(Facts=[HEADER, ["a", "b", value]])
    book.active["C2"].number_format = code
    assert read(book)[0].object == text


@given(st.floats() | st.integers(), st.text('0#?,.%$"\\_*[];E+- /dmyhs<=@', max_size=8))
def test_any_format_gives_text_or_a_reason(value, code):
    assert isinstance(as_shown(value, code), str | Unreadable)


@given(st.integers(-(10**12), 10**12))
def test_formats_agree_with_pythons(cents):
    assert as_shown(cents / 100, "#,##0.00") == f"{cents / 100:,.2f}"
    assert as_shown(abs(cents), "00000") == f"{abs(cents):05}"


@pytest.mark.parametrize(
    ("value", "code", "message"), [("=1+1", "General", "never calculated"), (20883, "[$-40C]mmmm", "another format")]
)
def test_a_cell_that_cannot_be_told_is_named_if_its_column_is_read(read, value, code, message):
    book = workbook(Firms=[["Firm", "Seat", "Since"], ["Cog", "Arn", value]])
    book.active["C2"].number_format = code
    assert read(book, subject="Firm", columns="Seat") == [Fact("Cog", "Seat", "Arn")]
    with pytest.raises(CaliNetError, match=f"row 2: The column 'Since' cannot be read: .*{message}"):
        read(book, subject="Firm")


@pytest.mark.parametrize(
    ("before", "raised", "text"),
    [("1875", "3", "1875"), ("Arn", "b", "Arn"), ("40 km", "2", "40 km²"), ("10", "-3", "10⁻³"), ("2", "nd", "2nd")],
)
def test_raised_text_is_a_footnote_mark_or_part_of_the_value(read, before, raised, text):
    cell = CellRichText(before, TextBlock(InlineFont(vertAlign="superscript"), raised))
    assert read(workbook(Facts=[HEADER, ["a", "b", cell]]))[0].object == text


# Each workbook has a hidden sheet, and one with a hidden column, a merged cell, formats, and raised and struck text.
STAFF = [
    ["Name", "Pay", "Desk", "Share", "Joined"],
    ["Ilse", 500, "007", "25%", "1998"],
    ["Omar", 600, "007", "", "2001-02-03"],
]


def staff_xlsx(path):
    joined = CellRichText(
        TextBlock(InlineFont(strike=True), "1997 "), "1998", TextBlock(InlineFont(vertAlign="superscript"), "1")
    )
    rows = [STAFF[0], ["Ilse", 500, 7, 0.25, joined], ["Omar", 600, None, 1, datetime.date(2001, 2, 3)]]
    book = workbook(Staff=rows, Old=rows)
    sheet, book["Old"].sheet_state = book["Staff"], "hidden"
    sheet["C2"].number_format, sheet["D2"].number_format, sheet["D3"].font = "000", "0%", Font(strike=True)
    sheet.column_dimensions["B"].hidden = True
    sheet.merge_cells("C2:C3")
    book.save(path)


def staff_xls(path):
    book = xlwt.Workbook()
    for title in ("Staff", "Old"):
        sheet = book.add_sheet(title)
        sheet.visibility = title == "Old"
        for row, cells in enumerate([STAFF[0], STAFF[1][:2], STAFF[2][:2]]):
            for column, cell in enumerate(cells):
                sheet.write(row, column, cell)
        sheet.write_merge(1, 2, 2, 2, 7, xlwt.easyxf(num_format_str="000"))
        sheet.write(1, 3, 0.25, xlwt.easyxf(num_format_str="0%"))
        sheet.write(2, 3, 1, xlwt.easyxf("font: struck_out on"))
        struck, raised = xlwt.easyfont("struck_out on"), xlwt.easyfont("escapement superscript")
        sheet.write_rich_text(1, 4, [("1997 ", struck), "1998", ("1", raised)])
        sheet.write(2, 4, datetime.date(2001, 2, 3), xlwt.easyxf(num_format_str="dd/mm/yy"))
        sheet.col(1).hidden = True
    book.save(path)


def staff_ods(path):
    def cell(text, attributes=""):
        return f"<table:table-cell {attributes}><text:p>{text}</text:p></table:table-cell>"

    joined = '<text:span text:style-name="struck">1997 </text:span>1998<text:span text:style-name="up">1</text:span>'
    rows = [
        map(cell, STAFF[0]),
        [
            *map(cell, STAFF[1][:2]),
            cell("007", 'office:value="7" table:number-rows-spanned="2"'),
            cell("25%"),
            cell(joined),
        ],
        [
            *map(cell, STAFF[2][:2]),
            "<table:covered-table-cell/>",
            cell(1, 'table:style-name="struck"'),
            cell("03/02/01", 'office:date-value="2001-02-03"'),
        ],
    ]
    table = '<table:table-column/><table:table-column table:visibility="collapse"/>'
    table += "".join(f"<table:table-row>{''.join(row)}</table:table-row>" for row in rows)
    table += '<table:table-row table:number-rows-repeated="1048000">'
    table += '<table:table-cell table:number-columns-repeated="1024"/></table:table-row>'
    styles = {
        "struck": 'text-properties style:text-line-through-style="solid"',
        "up": 'text-properties style:text-position="super 58%"',
        "gone": 'table-properties table:display="false"',
    }
    document = odfdo.Document("spreadsheet")
    document.body.clear()
    for attributes in ('table:name="Staff"', 'table:name="Old" table:style-name="gone"'):
        document.body.append(odfdo.Element.from_tag(f"<table:table {attributes}>{table}</table:table>"))
    for name, properties in styles.items():
        style = odfdo.Element.from_tag(f'<style:style style:name="{name}"><style:{properties}/></style:style>')
        document.content.get_element("//office:automatic-styles").append(style)
    document.save(path)


@pytest.mark.parametrize(("suffix", "save"), {"xlsx": staff_xlsx, "xls": staff_xls, "ods": staff_ods}.items())
def test_each_kind_of_workbook_gives_what_it_shows(tmp_path, caplog, suffix, save):
    save(path := tmp_path / f"staff.{suffix}")
    shown = [
        Fact(row[0], name, cell) for row in STAFF[1:] for name, cell in zip(STAFF[0][2:], row[2:], strict=True) if cell
    ]
    assert read_facts(path, subject="Name") == read_facts(tmp_path, subject="Name") == shown
    assert "Left out the column 'Pay', which is hidden" in caplog.text
    assert "struck-out text and raised footnote marks" in caplog.text
    assert [fact.object for fact in read_facts(path, subject="Name", columns="Pay")] == ["500", "600"]
    path.write_bytes(path.read_bytes()[:600])
    with pytest.raises(CaliNetError, match="cannot be read"):
        read_facts(path)


def test_a_merged_cell_holds_for_each_of_its_rows(read):
    book = workbook(Facts=[HEADER, ["Acme", "seat", "Arn"], [], [None, "founded", 1990], ["Cog", "seat", "Dun"]])
    book.active.merge_cells("A2:A4")
    assert [fact.subject for fact in read(book)] == ["Acme", "Acme", "Cog"]


def test_an_error_value_is_a_gap(read):
    with pytest.raises(CaliNetError, match=r"row 4: .*has no object"):
        read(workbook(Facts=[*TABLE, ["a", "b", "#N/A"]]))


def test_the_sheet_with_the_columns_is_found(read, caplog):
    book = workbook(Notes=[["Read", "me"]], Blank=[], Old=TABLE[:2], Facts=TABLE)
    book["Old"].sheet_state = "hidden"
    assert read(book) == FACTS
    assert "only the sheet 'Facts' of facts.xlsx: the columns are not in 'Notes'" in caplog.text
    assert read(book, sheet="old") == FACTS[:1]


@pytest.mark.parametrize(
    ("sheets", "options", "message"),
    [
        ({"A": TABLE, "B": TABLE}, {}, "several sheets with these columns: 'A', 'B'. Choose one with --sheet"),
        ({"A": TABLE}, {"sheet": "B"}, "no sheet 'B'. Give one of 'A'"),
        ({"A": [["Notes"]], "B": [["Title"], HEADER[:2]]}, {}, "sheet 'B', row 2: No column for object"),
        ({"A": []}, {}, "is empty"),
    ],
)
def test_refusals(read, sheets, options, message):
    with pytest.raises(CaliNetError, match=message):
        read(workbook(**sheets), **options)


def test_a_wide_sheet_on_standard_input(monkeypatch):
    data = io.BytesIO()
    workbook(Firms=[["Firms"], ["Company", "Founded"], ["Acme", 1990]]).save(data)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data.getvalue())))
    assert read_facts("-", subject="company") == [Fact("Acme", "Founded", "1990")]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'ref="A1:C3"', b'ref="A1:A1"', None),
        (b"</sheetData>", b"", "cannot be read"),
        (b"<row ", b" " * 50_000, "unp"),
    ],
    ids=["a wrong size", "broken XML", "too large unpacked"],
)
def test_a_sheet_that_another_program_wrote(tmp_path, monkeypatch, old, new, message):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 100_000)
    workbook(Facts=TABLE).save(data := io.BytesIO())
    path = tmp_path / "facts.xlsx"
    with zipfile.ZipFile(data) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target:
        assert old in source.read("xl/worksheets/sheet1.xml")
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(old, new))
    if message is None:
        assert read_facts(path) == FACTS
    else:
        with pytest.raises(CaliNetError, match=message):
            read_facts(path)


def test_cells_beyond_the_header_are_announced(read, caplog):
    assert read(workbook(Facts=[HEADER, TABLE[1], [*TABLE[2], None, "or 1991"]])) == FACTS
    assert "right of the last column name (facts.xlsx, sheet 'Facts', row 3)" in caplog.text
