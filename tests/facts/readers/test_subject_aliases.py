"""Other names for a table's subjects."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from calinet_peft import CaliNetError, Fact, read_facts
from calinet_peft.cli.table_options import read_table
from calinet_peft.facts.readers.inputs import Inputs
from calinet_peft.facts.readers.reading import as_rows

LONG = {"subject": "Acme", "relation": "seat", "object": "Arn"}
WIDE = {"Firm": "Acme", "seat": "Arn"}
FAQ = {"question": "Where is Acme?", "answer": "Arn"}


@pytest.mark.parametrize("column", ["subject_aliases", "Subject alias 2", "Other names"])
@pytest.mark.parametrize(("row", "subject"), [(LONG, None), (LONG, "subject"), (WIDE, "Firm"), (FAQ, None)])
def test_every_layout_reads_them(row, subject, column):
    for cell in ("AC | Acme, Inc. |Acme|n/a", "AC; Acme, Inc.; AC", ["AC", "Acme, Inc."]):
        [fact] = read_facts([row | {column: cell}], subject=subject)
        assert (fact.object, fact.aliases, fact.subject_aliases) == ("Arn", (), ("AC", "Acme, Inc."))


@pytest.mark.parametrize(
    ("cells", "columns", "expected"),
    [
        ({"Firm aliases": "AC"}, None, [("Arn", (), ("AC",))]),
        ({"subject aliases": "AC", "staff": 3}, ["seat"], [("Arn", (), ("AC",))]),
        ({"aka": "AC"}, None, [("Arn", (), ()), ("AC", (), ())]),
        ({"aliases": "AC"}, None, [("Arn", (), ()), ("AC", (), ())]),
        ({"Subject": "Law", "Subject aliases": "Jura"}, None, [("Arn", (), ()), ("Law", ("Jura",), ())]),
    ],
)
def test_a_wide_column_has_one_meaning(cells, columns, expected):
    facts = read_facts([WIDE | cells], subject="Firm", columns=columns)
    assert [(fact.object, fact.aliases, fact.subject_aliases) for fact in facts] == expected


def test_only_some_rows_need_them():
    rows = [
        {"Firm": "Bex", "seat": "Dun"},
        WIDE | {"Subject aliases": "AC"},
        {"Firm": "Cog", "seat": "Eyl", "subject_aliases": "C"},
    ]
    assert [fact.subject_aliases for fact in read_facts(rows, subject="Firm")] == [(), ("AC",), ("C",)]


def test_the_objects_aliases_and_those_of_lama_are_not_taken():
    [fact] = read_facts([LONG | {"aliases": "A", "sub_aliases": ["B"]}])
    assert (fact.aliases, fact.subject_aliases) == (("A",), ())


def test_duplicates_join_their_names_and_a_clash_is_refused_at_once(tmp_path):
    (path := tmp_path / "f.csv").write_text(
        "subject,relation,object,subject_aliases\nAcme,seat,Arn,A\nAcme,seat,Arn,B;A\n"
    )
    assert [fact.subject_aliases for fact in Inputs.read(path, None).facts] == [("A", "B")]
    with pytest.raises(CaliNetError, match=r"'B' means both 'b' \(row 1\) and 'Acme' \(f.csv, line 2\)"):
        Inputs.read(path, None, [("b", "seat", "Dun")])
    path.write_text(path.read_text() + "Bex,seat,Dun,b\n")
    with pytest.raises(CaliNetError, match=r"'b' means both 'Acme' \(f.csv, line 3\) and 'Bex' \(f.csv, line 4\)"):
        read_table(str(path), None, None, None, None)


NAMES = st.sampled_from(["AC", "ACME", "a; b", "a|b", "n/a", "NA", "Ac*", "Ac[3]", '["a"]', "007", "[X]", "Åc"])


@given(st.lists(st.lists(NAMES, unique=True), min_size=1))
def test_printed_rows_give_the_same_names_again(names):
    facts = [Fact("Acme", "seat", "Arn", subject_aliases=each) for each in names]
    for source in (facts, json.loads(json.dumps(as_rows(facts)))):
        assert [list(fact.subject_aliases) for fact in read_facts(source)] == names
