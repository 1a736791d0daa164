"""Aliases, duplicates, conflicts and incomplete rows."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from calinet_peft import CaliNetError, Fact, read_facts
from calinet_peft.facts.readers.inputs import Inputs
from calinet_peft.facts.review import folded, warn_of_conflicts
from calinet_peft.facts.revision import check_conflicts, revise, right_answers
from calinet_peft.facts.wordings import Phrasebook

BOOK = Phrasebook({}, lambda _: True)
ARN = Fact("Zorvia", "capital", "Arn", aliases=("Arn City",))
HEADER = "subject,relation,object\n"


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "f.csv").write_text(text, "utf-8")
        return tmp_path / "f.csv"

    return save


@pytest.mark.parametrize(
    ("cells", "aliases"),
    [
        ({"aliases": "A | B, C |Arn|A|"}, ("A", "B, C")),
        ({"Object Aliases": "A; B"}, ("A", "B")),
        ({"obj_aliases": ["A|B", 7], "sub_aliases": ["Z"]}, ("A|B", "7")),
        ({"aliases": '["A", "\\u00e9"]'}, ("A", "é")),
        ({"aliases": "['A', \"B's\"]"}, ("A", "B's")),
        ({"aliases": "[X]"}, ("[X]",)),
        ({"aliases": "[]"}, ()),
        ({"aliases": "n/a"}, ()),
        ({"aliases": {"en": ["A"], "de": "B"}}, ("A", "B")),
        ({"alias 1": "A", "alias 2": None, "alias 3": 1990.0}, ("A", "1990")),
    ],
)
def test_aliases_are_read(cells, aliases):
    [fact] = read_facts([{"subject": "Zorvia", "relation": "capital", "object": "Arn"} | cells])
    assert fact.aliases == aliases
    assert read_facts([fact])[0].aliases == read_facts([fact.to_dict()])[0].aliases == aliases


def test_one_alias_may_be_given_as_text():
    assert Fact("a", "b", "c", aliases="NYC").aliases == ("NYC",)


def test_aliases_that_cannot_be_placed_are_refused():
    with pytest.raises(CaliNetError, match="row 1: The row has aliases, and several objects"):
        read_facts([{"subject": "Ob", "relation": "genre", "object": "jazz; soul", "aliases": "bop"}])


def test_aliases_count_as_right_after_the_object():
    asked = Fact("Zorvia", "P36", "Arn", "Where is Zorvia run from?", aliases=("A",))
    east, west = Fact("Zorvia", "P47", "Estia", aliases=("E",)), Fact("Zorvia", "P47", "Wessia", aliases=("W",))
    rival = Fact("Zorvia", "capital", "Bex")
    assert right_answers([ARN, asked, rival, east, west], BOOK) == {
        ARN: ("Arn", "Arn City", "A"),
        asked: ("Arn", "Arn City", "A"),
        rival: ("Bex",),
        east: ("Estia", "E", "Wessia", "W"),
        west: ("Wessia", "W", "Estia", "E"),
    }


@pytest.mark.parametrize(("given", "held"), [((), ("Arn City",)), (("A",), ("A",))])
def test_a_repeated_fact_keeps_its_aliases_unless_it_brings_others(given, held):
    revision = revise([ARN], [Fact("Zorvia", "P36", "Arn", aliases=given)], [], BOOK)
    assert ([fact.aliases for fact in revision.facts], revision.added) == ([held], [])


def test_a_files_duplicates_are_folded_with_their_lines_and_rows_from_python_stay(saved, caplog):
    path = saved("subject,relation,object,aliases\nZorvia,capital,Arn,A\nCog,seat,Dun,\nZorvia,P36,Arn,B\n")
    facts = Inputs.read(path, None).facts
    assert [(fact.subject, fact.aliases) for fact in facts] == [("Zorvia", ("A", "B")), ("Cog", ())]
    assert "a duplicate (f.csv, line 4 repeats f.csv, line 2)" in caplog.text
    assert Inputs.read([ARN, ARN], None).facts == [ARN, ARN]


@given(st.lists(st.builds(Fact, *[st.sampled_from("ab")] * 3, st.sampled_from([None, "Why?"]))))
def test_folding_keeps_every_fact_in_order(facts):
    assert folded(facts) == list(dict.fromkeys(facts))


def test_every_conflict_is_given_with_its_lines(saved, caplog):
    facts = read_facts(saved(HEADER + "Z,capital,Arn\nE,capital,Dun\nZ,P36,Bex\nE,capital,Eyl\nZ,P47,E\nZ,P47,W\n"))
    second = "E / capital is 'Dun' (f.csv, line 3) and 'Eyl' (f.csv, line 5)."
    warn_of_conflicts(facts)
    assert "2 conflicts" in caplog.text
    assert f"Z / capital is 'Arn' (f.csv, line 2) and 'Bex' (f.csv, line 4); {second}" in caplog.text
    with pytest.raises(CaliNetError) as error:
        check_conflicts(facts, BOOK)
    assert second in str(error.value)


def test_refused_rows_are_listed_together_whatever_their_cause(saved):
    rows = ["a,b,,", "a,b,c,", "a,b,c,d,e", "a,,c,[Y] or [Y]", "a,,c,It was raised abroad.", *[",b,c,"] * 30]
    with pytest.raises(CaliNetError) as error:
        read_facts(saved("subject,relation,object,prompt\n" + "\n".join(rows)))
    count, *causes = str(error.value).split("\n")
    assert count == "34 rows cannot be read."
    assert sorted(cause.split(":")[0].split(";")[0] for cause in causes) == [
        f"f.csv, line {n}" for n in (2, 4, 5, 6, 7)
    ]
    assert "line 26; and 10 more: The row has no subject" in causes[-1]


def test_every_broken_line_of_json_is_listed(saved):
    good = '{"subject": "a", "relation": "b", "object": "c"}\n'
    with pytest.raises(
        CaliNetError, match=r"^3 rows .*\n.*line 1: .*JSON.*\n.*line 3: .*JSON.*\n.*line 4: .*no object"
    ):
        read_facts(saved(good.replace(":", "", 1) + good + good.replace("}", "") + good.replace('"c"', '""')))
