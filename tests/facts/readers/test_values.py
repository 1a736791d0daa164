"""Placeholders, footnote marks, invisible characters, lists and timestamps in cells."""

import datetime
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from calinet_peft import CaliNetError, Fact, read_facts
from calinet_peft.facts.readers.reading import as_rows

PLACEHOLDERS = ["n/a", "N.A.", "--", "???", "tbc", "#DIV/0!", "#WERT!", "null", "<NA>", "(unknown)", "–[2]", "Err:502"]


def column(name, *cells):
    """The objects that a wide table gives for these cells."""
    rows = [{"Firm": f"Firm {number}", name: cell} for number, cell in enumerate(cells)]
    return [fact.object for fact in read_facts(rows, subject="Firm")]


def objects(relation, cell, **options):
    return [fact.object for fact in read_facts([("Ob", relation, cell)], **options)]


@pytest.mark.parametrize("text", PLACEHOLDERS)
def test_a_placeholder_is_an_empty_cell(text, caplog):
    assert column("Seat", text, "Arn") == column("Founder", text, "Arn") == ["Arn"]
    assert f"A placeholder ({text!r}) counts as empty" in caplog.text
    row = {"subject": "Ob", "relation": "seat", "object": "Arn"}
    assert read_facts([row | {"prompt": text}]) == [Fact("Ob", "seat", "Arn")]
    with pytest.raises(CaliNetError, match=r"row 1: The row has no object, only .*verbatim"):
        read_facts([row | {"object": text}])


@pytest.mark.parametrize(
    ("name", "cells", "stays"),
    [
        ("Plate", ["NA", "DE", "F"], True),
        ("Sales region", ["NA", "Europe"], True),
        ("Province", ["Nan", "Phrae"], True),
        ("Creed", ["None", "Quaker"], True),
        ("Staff", ["NA", "1200"], False),
        ("Seat", ["NA", "Port Arn"], False),
    ],
)
def test_the_column_tells_a_code_from_a_missing_value(name, cells, stays):
    assert column(name, *cells) == cells[not stays :]


@pytest.mark.parametrize("mark", ["[12]", " [b]", "[nb 2][7]", "[citation needed]", "*", " **", "‡", "²", "†[4]"])
def test_footnote_marks_go_from_names_subjects_and_objects(mark):
    rows = [{f"Firm{mark}": f"Cog Works{mark}", f"Mascot{mark}": f"Étoile{mark}", "Since": f"1875{mark}"}]
    assert list(map(str, read_facts(rows, subject="Firm"))) == [
        "Cog Works / Mascot / Étoile",
        "Cog Works / Since / 1875",
    ]


@pytest.mark.parametrize(
    "text", ["40 km²", "10⁶", "E=mc²", "A*", "5*", "char*", "M*A*S*H", "a[1]", "sys.argv[1]", "Benzo[a]pyrene", "[1]"]
)
def test_what_only_looks_like_a_mark_stays(text):
    assert objects("note", text) == [text]


@given(st.lists(st.tuples(st.integers(0, 8), st.sampled_from("\xad\u200b\u200c\u200d\u200e\u202c\u2060\u2069\ufeff"))))
def test_invisible_characters_go_wherever_they_stand(insertions):
    text = "Port Arn"
    for position, character in insertions:
        text = text[:position] + character + text[position:]
    assert read_facts([(text, "seat", text)]) == [Fact("Port Arn", "seat", "Port Arn")]


@pytest.mark.parametrize("text", ["می\u200cخواهم", "ශ්\u200dරී", "👩\u200d🚀"])
def test_joiners_that_are_part_of_the_spelling_stay(text):
    assert objects("motto", text) == [text]


@pytest.mark.parametrize(
    ("relation", "cell", "expected"),
    [
        ("genre", "jazz; soul | funk", ["jazz", "soul", "funk"]),
        ("genre", "• jazz\r\n• rock and roll", ["jazz", "rock and roll"]),
        ("founder", "Ilse Marr[1]\nOmar Dey\n(until 1990)", ["Ilse Marr", "Omar Dey (until 1990)"]),
        ("founder", "Ilse Marr, Omar Dey and Bo Lund", ["Ilse Marr", "Omar Dey", "Bo Lund"]),
        ("official language", "Welsh, Irish (a; b)", ["Welsh", "Irish (a; b)"]),
        ("twin city", "Arn,Dun", ["Arn", "Dun"]),
        ("mascot", "['Owl', 'Elk']", ["Owl", "Elk"]),
        ("mascot", ["Owl", "n/a", "Elk"], ["Owl", "Elk"]),
        ("award received", "Order of the\nOwl", ["Order of the Owl"]),
        ("founder", "Omar Dey, Jr.", None),
        ("founder", "Dey, Omar", None),
        ("twin city", "Port Arn, Zorvia", None),
        ("shares border with", "Estia, Republic of", None),
        ("shares border with", "Arn and Dun", None),
        ("motto", "Work; then rest", None),
    ],
)
def test_a_list_gives_a_fact_for_each_item(relation, cell, expected):
    assert objects(relation, cell) == (expected or [cell])


def test_templates_say_which_relations_have_lists():
    with pytest.raises(CaliNetError, match=r'row 1: The cell has the lines .*"sponsor", "many": true'):
        objects("sponsor", "Cog\nAcme")
    assert objects("sponsor", "Cog\nAcme", templates=[{"relation": "sponsor", "many": True}]) == ["Cog", "Acme"]
    assert objects("genre", "a; b", templates=[{"relation": "genre", "many": False}]) == ["a; b"]


@given(
    st.lists(st.dates(datetime.date(1700, 1, 1), datetime.date(1960, 1, 1)), min_size=1), st.sampled_from([1000, 10**9])
)
def test_counts_since_1970_are_dates(dates, per_second):
    counts = [(date - datetime.date(1970, 1, 1)).days * 86400 * per_second for date in dates]
    assert column("Release date", *counts) == list(map(str, dates))


def test_the_dates_that_pandas_writes(tmp_path):
    pandas = pytest.importorskip("pandas")
    dates, sums = ["1931-08-09", "2004-02-29"], [54_000_000_000, 108_000_000_000]
    frame = pandas.DataFrame({"Firm": ["Cog", "Ob"], "IPO": pandas.to_datetime(dates), "Worth": sums})
    in_milliseconds = frame.assign(IPO=frame["IPO"].astype("datetime64[ms]").astype("int64"))
    for text in (in_milliseconds.to_json(), frame.to_json(date_format="iso")):
        (tmp_path / "f.json").write_text(text)
        facts = read_facts(tmp_path / "f.json", subject="Firm")
        assert [fact.object for fact in facts] == [dates[0], str(sums[0]), dates[1], str(sums[1])]
    assert column("Founded", "1931.0") == ["1931"]


def test_a_timestamp_with_a_time_of_day_is_refused():
    with pytest.raises(CaliNetError, match="row 1: 1078012345678 looks like a timestamp"):
        column("created_at", 1078012345678)


ODD = st.sampled_from([*PLACEHOLDERS, "NA", "Arn", "Alien³", "a; b", '["a"]', "1078012345678", "2004-02-29T00:00"])


@given(
    st.lists(
        st.builds(
            Fact, ODD, st.sampled_from(["genre", "founded", "seat"]), ODD, aliases=st.tuples(ODD.map("{}*".format))
        ),
        min_size=1,
    )
)
def test_facts_are_final_and_their_printed_rows_give_them_again(facts):
    for source in (facts, json.loads(json.dumps(as_rows(facts)))):
        assert [(fact, fact.aliases) for fact in read_facts(source)] == [(fact, fact.aliases) for fact in facts]


def test_only_rows_that_need_it_are_marked_verbatim():
    assert [row.get("verbatim") for row in as_rows([Fact("minus", "sign", "-"), Fact("plus", "sign", "+")])] == [
        True,
        None,
    ]
    rows = [{"Film": "Alien³", "Grade": "-", "Verbatim": "TRUE"}, {"Film": "Dune[1]", "Grade": "B", "Verbatim": ""}]
    assert read_facts(rows, subject="Film") == [Fact("Alien³", "Grade", "-"), Fact("Dune", "Grade", "B")]


def test_a_date_that_lost_its_format_is_refused():
    with pytest.raises(CaliNetError, match="row 1: 38046 looks like a spreadsheet's count of days"):
        column("Start date", 38046)
    assert column("Sales to date", 38046) == column("Copies released", 38046) == ["38046"]
