import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from calinet_peft import CaliNetError, Fact, read_facts
from calinet_peft.facts.library import canonical_name, find_relation, generic_relation
from calinet_peft.facts.readers import limits
from calinet_peft.facts.readers.wide_columns import relations_of

HEADER = "Ticker,Company,Headquarters Location,Founded\n"
TABLE = HEADER + '007,Acme,"Arn, Zorvia",1990\nNA,Bexco,Dun,2013 (1888)\n'
SEATS = [Fact("Acme", "Headquarters Location", "Arn, Zorvia"), Fact("Bexco", "Headquarters Location", "Dun")]


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, name="firms.csv", **options):
        (tmp_path / name).write_text(content, "utf-8")
        return read_facts(tmp_path / name, **{"subject": "Company"} | options)

    return write_and_read


def test_every_other_column_gives_facts_row_by_row(read):
    facts = read(TABLE)
    assert [fact.object for fact in facts] == ["007", "Arn, Zorvia", "1990", "NA", "Dun", "2013 (1888)"]
    assert [fact.origin for fact in facts[2:4]] == ["firms.csv, line 2", "firms.csv, line 3"]


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        "Company\nOur firms, by seat\n\n" + TABLE,
        'Founded;company ;Headquarters Location\n1990;Acme;Arn, Zorvia\n;;\n2013;Bexco;"Dun"',
        HEADER + TABLE.removeprefix(HEADER).replace("\n", ",\n"),
        json.dumps(list(csv.DictReader(TABLE.splitlines()))),
        json.dumps(list(csv.reader(TABLE.splitlines()))),
    ],
)
def test_layouts(read, content):
    assert read(content, columns="headquarters_location") == SEATS


@pytest.mark.parametrize(
    "columns", [{"Founded": "P571", "Ticker": "code"}, ["Founded=P571", "Ticker = code"], "Founded=P571, Ticker=code"]
)
def test_a_column_can_be_given_its_relation(read, columns):
    assert read(TABLE, columns=columns)[:2] == [Fact("Acme", "P571", "1990"), Fact("Acme", "code", "007")]


def test_a_comma_or_an_equals_sign_may_be_part_of_a_name(read):
    facts = read('Company,"a, b",x=y\nAcme,1,2', columns=["a, b", "x=y"])
    assert facts == [Fact("Acme", "a, b", "1"), Fact("Acme", "x=y", "2")]


def test_the_subject_column_may_go_by_its_usual_name_or_be_named_in_an_ordinary_table(read):
    assert read("Subject,capital\nZorvia,Arn", subject=None, columns="capital") == [Fact("Zorvia", "capital", "Arn")]
    assert read("head,Company,relation,object\nAda,Acme,seat,Arn") == [Fact("Acme", "seat", "Arn")]


def test_gaps_are_skipped_with_their_lines(read, caplog):
    assert read(TABLE + "1,Cog,,\n2,,Eyl,\n3,Dax", columns="Headquarters Location") == SEATS
    assert "2 cells where 'Headquarters Location' is empty (firms.csv, line 4; line 6)" in caplog.text
    assert "a row where 'Company' is empty (firms.csv, line 5)" in caplog.text


def test_lists_aliases_and_keys_that_only_some_rows_have():
    rows = [
        {"name": "Zorvia", "borders": ["Estia", "Dun"]},
        {"name": "Dun", "capital": "Arn", "Capital aliases": "A|B"},
    ]
    facts = read_facts(rows, subject="name")
    assert list(map(str, facts)) == ["Zorvia / borders / Estia", "Zorvia / borders / Dun", "Dun / capital / Arn"]
    assert [fact.aliases for fact in facts] == [(), (), ("A", "B")]


def test_the_subject_may_be_the_index_of_a_data_frame():
    frame = pytest.importorskip("pandas").DataFrame({"Company": ["Acme", "Cog"], "Founded": [1990, None]})
    assert read_facts(frame.set_index("Company"), subject="Company") == [Fact("Acme", "Founded", "1990")]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (TABLE, {"subject": None}, "line 1: No column for subject.*give --subject"),
        (TABLE, {"subject": "Compny"}, "line 1: There is no column 'Compny'.*Did you mean 'Company'"),
        (TABLE, {"columns": "Staff"}, "no column 'Staff'. The columns are 'Ticker', "),
        (TABLE, {"subject": None, "columns": "Founded"}, "Name the column of subjects"),
        (TABLE, {"columns": "LOCATION"}, "Did you mean 'Headquarters Location'"),
        (TABLE, {"columns": ","}, "no column ','"),
        ("Country,Head,Capital\nOb,Bex,Arn", {"subject": None, "columns": "Capital"}, "Name the column of subjects"),
        (TABLE, {"columns": "company"}, "holds the subjects"),
        (TABLE, {"columns": "Founded="}, "relation for the column 'Founded' is empty"),
        (TABLE, {"columns": []}, "Give a list of column names"),
        (TABLE, {"columns": [3]}, "not a name"),
        (TABLE, {"sheet": "Firms"}, "has no sheets"),
        (TABLE, {"split": "train"}, "has no splits"),
        (TABLE + "1,Cog,Eyl, Zorvia,\n", {}, "line 4: The row has 5 cells"),
        ("Company,Seat,Seat\nAcme,a,b", {}, "2 columns are called 'Seat'"),
        ("Company\nAcme", {}, "only the column 'Company'"),
        (HEADER + "1,Cog,,", {"columns": "Founded"}, "no row in which"),
        (HEADER, {}, "is empty"),
    ],
)
def test_refusals(read, content, options, message):
    with pytest.raises(CaliNetError, match=message):
        read(content, **options)


def test_the_limit_counts_cells(read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 5)
    with pytest.raises(CaliNetError, match="2 rows by 3 columns is over the limit of 5 facts"):
        read(TABLE)


@pytest.mark.parametrize(
    ("column", "relation"),
    [
        ("Headquarters Location", "headquarters"),
        ("GICS Sector", "industry"),
        ("ISO4217-currency_name", "currency"),
        ("CEO[1]", "chief executive"),
        ("Founder(s)", "founder"),
        ("GICS Sub-Industry", None),
        ("Region Code", None),
        ("Former CEO", None),
        ("Company Name", None),
        ("Symbol", None),
        ("language", None),
    ],
)
def test_a_column_finds_the_librarys_relation_only_where_one_clearly_fits(column, relation):
    found = find_relation(*relations_of([column]))
    assert (found and found.name) == relation


def test_a_vague_name_is_worded_literally_and_announced(caplog):
    assert str(generic_relation(*relations_of(["Symbol"])).templates[0]) == "The symbol of [X] is [Y]."
    assert "'chemical symbol'" in caplog.text


NAMES = ["Sector", "Industry", "GICS Sector", "State", "Region", "County", "Region Name", "HQ", "Head Office", "Code"]


@given(st.lists(st.sampled_from(NAMES), unique=True))
def test_two_columns_never_get_one_relation(columns):
    assert len(set(map(canonical_name, relations_of(columns)))) == len(columns)


def test_a_key_may_change_its_case_between_rows(caplog):
    rows = [{"Name": "Ob", "HQ": "Arn"}, {"name": "Bex", "hq ": "Dun"}]
    assert read_facts(rows, subject="Name") == [Fact("Ob", "HQ", "Arn"), Fact("Bex", "HQ", "Dun")]
    assert not caplog.messages


@pytest.mark.parametrize(
    ("content", "last", "warning"),
    [
        ("Company,,Seat\nAcme,,Arn\nCog,x,Dun", "Cog / Seat / Dun", "no column name (firms.csv, line 3)"),
        ("Company,Staff\nAcme,3\nTotal,3", "Acme / Staff / 3", "Skipped the totals (firms.csv, line 3)"),
        ("Company,Seat,Unnamed: 0\nAcme,Arn,7", "Acme / Seat / Arn", "'Unnamed: 0', which numbers the rows"),
        ("Company,Attribute,Value,Seat\nAcme,big,3,Arn", "Acme / big / 3", "passed over 'Seat'"),
    ],
)
def test_what_may_not_be_meant_is_announced(read, caplog, content, last, warning):
    assert str(read(content)[-1]) == last
    assert warning in caplog.text


@pytest.mark.parametrize("cell", ["Paris", "1924"])
def test_a_firm_may_be_called_total(read, cell):
    assert read(f"Company,Note\nAcme,3\nTotal,{cell}")[-1] == Fact("Total", "Note", cell)


@pytest.mark.parametrize(
    ("rows", "value"),
    [
        ("Cog, Ltd.,Arn,Ilse\nAcme,Dun,Omar,new", "Cog, Ltd."),
        ("Cog,Port Arn, Zorvia,Ilse", "Port Arn, Zorvia"),
        ("Cog,Port Arn, Zorvia,Ilse\nAcme,Dun,Omar,", "Port Arn, Zorvia"),
        ("Cog,Arn,12,500\nAcme,Dun,40", "12,500"),
    ],
)
def test_an_unquoted_comma_in_a_row_that_leaves_out_its_last_cell(read, rows, value):
    with pytest.raises(CaliNetError, match=f"line 2: '{value}' looks like one value"):
        read(f"Company,Seat,Boss,Note\n{rows}")


@pytest.mark.parametrize("rows", ["Cog, Arn, Ilse", "Cog,Arn, Ilse\nAcme,Dun,Omar", "Cog,Arn, Ilse \n"])
def test_spaces_after_commas_are_no_sign_of_that(read, rows):
    assert [fact.object for fact in read(f"Company,Seat,Boss\n{rows}")][:2] == ["Arn", "Ilse"]


def test_a_broken_cell_is_refused_with_its_line(read):
    with pytest.raises(CaliNetError, match=r"line 2: The column 'Company' .*is not text"):
        read("Company,Seat\nAc\x00me,Port Arn on the Grey Sea\n")
