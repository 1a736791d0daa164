import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calinet_peft import CaliNetError, Fact, read_facts
from calinet_peft.facts.readers.template_files import read_templates
from calinet_peft.facts.revision import Revision, check_conflicts, conflicts, other_names, revise, right_answers
from calinet_peft.facts.wordings import Phrasebook


def book_of(*rows):
    return Phrasebook(read_templates(rows), lambda template: True)


BOOK = book_of()
ASKED = "Where is Zorvia run from?"
OLD, NEW = Fact("Zorvia", "capital", "Arn"), Fact("Zorvia", "P36", "Bex")
OLD_ASKED, NEW_ASKED = Fact("Zorvia", "", "Arn", ASKED), Fact("Zorvia", "", "Bex", "where is [X] run from ?")
EAST, WEST = Fact("Zorvia", "shares border with", "Estia"), Fact("Zorvia", "P47", "Wessia")
OTHER = Fact("Estia", "capital", "Dun")


@pytest.mark.parametrize(
    "rows",
    [
        [OLD, NEW],
        [OLD, OLD, NEW],
        [OLD_ASKED, NEW_ASKED],
        [OLD_ASKED, Fact("Zorvia", "capital", "Bex", ASKED)],
        [Fact("Zorvia", "capital", "Arn", ASKED), NEW],
        [Fact("Api", "on-call owner", "Sam"), Fact("Api", "On_Call_Owner", "Kim")],
        [Fact("Api", "", "Sam", "Our home is ruled by"), Fact("Ob", "", "Kim", "Our home is ruled by")],
    ],
)
def test_two_objects_conflict(rows):
    assert conflicts([OTHER, *rows, EAST], BOOK) == [rows]
    assert read_facts(rows) == rows


@pytest.mark.parametrize(
    "rows",
    [
        [],
        [OLD, OLD],
        [OLD, Fact("Zorvia", "capital", "Arn", ASKED), OLD_ASKED],
        [OLD, OTHER],
        [OLD, NEW_ASKED],
        [OLD_ASKED, Fact("Zorvia", "", "Bex", "Zorvia's largest port is")],
        [EAST, WEST],
    ],
)
def test_rows_that_agree(rows):
    assert conflicts(rows, BOOK) == []
    check_conflicts(rows, BOOK)


def test_the_user_decides_what_allows_many():
    book = book_of({"relation": "capital city", "many": True}, {"relation": "P47", "many": False})
    assert conflicts([OLD, NEW, EAST, WEST], book) == [[EAST, WEST]]


def test_conflicts_do_not_depend_on_what_the_model_can_ask():
    assert conflicts([OLD, NEW], Phrasebook({}, lambda template: False)) == [[OLD, NEW]]


def test_the_message_names_rows_objects_and_remedies():
    rows = read_facts([OLD, OLD, NEW, OTHER, ("Estia", "capital", "Eyl")])
    with pytest.raises(CaliNetError) as error:
        check_conflicts(rows, BOOK)
    for part in ("row 1 gives 'Arn'", "row 3 gives 'Bex'", "1 more conflict.", "Remove a row"):
        assert part in str(error.value)
    assert '{"relation": "capital", "many": true}' in str(error.value)


def test_prompts_alone_are_told_to_name_a_relation():
    with pytest.raises(CaliNetError, match=r"run from\?: one gives 'Arn'.*name a relation"):
        check_conflicts([OLD_ASKED, NEW_ASKED], BOOK)


def test_a_changed_object_replaces_every_row_of_the_old_one():
    reworded = Fact("Zorvia", "capital", "Arn", ASKED)
    revision = revise([OLD, OTHER, reworded, EAST], [WEST, NEW], [], BOOK)
    assert revision == Revision([OTHER, EAST, WEST, NEW], [WEST, NEW], [OLD, reworded], [])


@pytest.mark.parametrize("new", [NEW_ASKED, Fact("Zorvia", "capital", "Bex", ASKED)])
@pytest.mark.parametrize("old", [OLD_ASKED, Fact("Zorvia", "capital", "Arn", ASKED)])
def test_the_same_prompt_replaces(old, new):
    assert revise([old], [new], [], BOOK) == Revision([new], [new], [old], [])


@pytest.mark.parametrize(
    ("relation", "prompt", "given"),
    [
        ("capital", "The capital of Zorvia is", []),
        ("P36", "What is the capital of Zorvia?", []),
        ("mascot", "The mascot of Zorvia is", []),
        ("capital", ASKED, [{"relation": "P36", "templates": ["Where is [X] run from?"]}]),
    ],
)
def test_a_prompt_that_is_a_wording_of_a_relation_is_about_that_relation(relation, prompt, given):
    book, named, asked = book_of(*given), Fact("Zorvia", relation, "Arn"), Fact("Zorvia", "", "Bex", prompt)
    assert conflicts([asked, EAST, named], book) == [[asked, named]]
    assert revise([EAST, named], [asked], [], book).replaced == [named]
    assert revise([asked, EAST], [named], [], book).replaced == [asked]
    assert conflicts([asked, Fact("Estia", relation, "Arn")], book) == []


def test_no_row_is_left_that_contradicts_a_new_prompt():
    both = Fact("Zorvia", "capital", "Arn", ASKED)
    assert revise([both], [OLD, NEW_ASKED], [], BOOK).replaced == [both]


def test_a_repeat_is_held_once_but_a_new_wording_is_added():
    reworded = Fact("Zorvia", "capital", "Arn", ASKED)
    revision = revise([OLD], [Fact("Zorvia", "P36", "Arn"), reworded, OLD], [], BOOK)
    assert revision == Revision([OLD, reworded], [reworded], [], [])


def test_withdrawal():
    withdraw = [Fact("Zorvia", "P47", "Estia"), Fact("Zorvia", "", "Arn", "Where is [X] run from?")]
    assert revise([EAST, WEST, OLD_ASKED], [], withdraw, BOOK) == Revision([WEST], [], [], [EAST, OLD_ASKED])


def test_a_withdrawn_fact_is_not_also_replaced():
    assert revise([OLD], [NEW], [OLD], BOOK) == Revision([NEW], [NEW], [], [OLD])


@pytest.mark.parametrize(
    ("new", "withdraw", "message"),
    [
        ([], NEW, "does not hold it. About 'Zorvia' the adapter holds: Zorvia / capital / Arn; Zorvia / shares"),
        ([], OTHER, "holds nothing about 'Estia'"),
        ([Fact("Zorvia", "P36", "Arn", origin="new.csv, line 2")], OLD, "new.csv, line 2 teaches it. About 'Zorvia'"),
    ],
)
def test_bad_withdrawals_say_what_the_adapter_holds(new, withdraw, message):
    with pytest.raises(CaliNetError, match=f"row 1: Cannot withdraw .*{message}"):
        revise([EAST, OLD], new, read_facts([withdraw]), BOOK)


def test_right_answers():
    assert right_answers([EAST, OLD, WEST, NEW, EAST], BOOK) == {
        EAST: ("Estia", "Wessia"),
        WEST: ("Wessia", "Estia"),
        OLD: ("Arn",),
        NEW: ("Bex",),
    }


subjects, objects = st.sampled_from(["Ada", "Bo"]), st.sampled_from(["p", "q", "r"])
asks = st.sampled_from(
    [("capital", None), ("P36", None), ("P36", "[X] sits in"), ("", "[X] sits in"), ("", "Why [X]?"), ("P47", None)]
)
tables = st.lists(st.builds(lambda s, ask, o: Fact(s, ask[0], o, ask[1]), subjects, asks, objects), max_size=5)
consistent = tables.filter(lambda facts: not conflicts(facts, BOOK))
quick = settings(max_examples=100, derandomize=True, database=None, deadline=None)


@quick
@given(tables)
def test_with_nothing_earlier_the_table_is_unchanged(new):
    assert revise([], new, [], BOOK) == Revision(new, new, [], [])


@quick
@given(consistent, consistent)
def test_a_revision_loses_nothing_in_silence_and_can_be_repeated(earlier, new):
    revision = revise(earlier, new, [], BOOK)
    assert revision.facts == [fact for fact in earlier if fact not in revision.replaced] + revision.added
    assert conflicts(revision.facts, BOOK) == []
    assert revise(revision.facts, new, [], BOOK) == Revision(revision.facts, [], [], [])


@quick
@given(tables)
def test_everything_can_be_withdrawn(earlier):
    assert revise(earlier, [], earlier, BOOK) == Revision([], [], [], earlier)


def named(fact, *names, origin=""):
    return Fact(fact.subject, fact.relation, fact.object, origin=origin, subject_aliases=names)


def test_a_subject_has_the_names_of_all_its_rows():
    rows = [named(OLD, "Zor", "ZORVIA"), named(OTHER, "estia"), named(EAST, "ZV", "Zor")]
    assert other_names(rows, [WEST]) == {"Zorvia": ("Zor", "ZV")}


@pytest.mark.parametrize(
    ("name", "facts", "keep"),
    [
        ("zv", [named(OTHER, "ZV", origin="row 1")], []),
        ("ESTIA", [named(OTHER, origin="row 1")], []),
        ("estia", [], [named(OTHER, origin="row 1")]),
    ],
)
def test_a_name_stands_for_one_subject(name, facts, keep):
    with pytest.raises(CaliNetError, match=rf"'{name}' means both 'Estia' \(row 1\) and 'Zorvia' \(row 2\)\. Remove"):
        other_names([*facts, named(OLD, name, origin="row 2")], keep)


@pytest.mark.parametrize(
    ("new", "withdraw", "names"),
    [
        ([OLD], [], ("Zor", "ZV")),
        ([NEW], [], ("Zor", "ZV")),
        ([], [OLD], ("Zor", "ZV")),
        ([WEST], [OLD, EAST], ("Zor", "ZV")),
        ([named(WEST, "Z")], [], ("Zor", "ZV", "Z")),
        ([named(OLD, "Z")], [], ("Z",)),
        ([named(WEST, "Y"), named(OLD, "Z")], [], ("Y", "Z")),
        ([], [OLD, EAST], ()),
    ],
)
def test_names_outlive_a_fact_and_a_repeated_row_replaces_them(new, withdraw, names):
    revision = revise([named(OLD, "Zor"), named(EAST, "ZV"), named(OTHER, "E")], new, withdraw, BOOK)
    assert other_names(revision.facts) == {"Estia": ("E",)} | ({"Zorvia": names} if names else {})
