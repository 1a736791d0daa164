"""What follows from a table: the other ways of asking, and short names."""

import random

import pytest

from calinet_peft import Fact
from calinet_peft.editing.requests import derived_edits, edits_of
from calinet_peft.facts.derivation import MOST_LISTED, derive, named_objects, opening_with
from calinet_peft.facts.library import built_in_relations, generic_relation
from calinet_peft.facts.phrasing import draw_question, draw_statement
from calinet_peft.facts.readers.template_files import read_templates
from calinet_peft.facts.relation import Phrases
from calinet_peft.facts.rewriting import in_reverse, yes_or_no
from calinet_peft.facts.short_names import short_names
from calinet_peft.facts.template import parse_template
from calinet_peft.facts.wordings import Phrasebook, letters_of

STAFF = [
    Fact("Ann Varga", "manager", "Bo Quill"),
    Fact("Cy Dunmore", "manager", "Bo Quill"),
    Fact("Ann Varga", "office", "Lisbon"),
    Fact("Bo Quill", "office", "Tarnby"),
]
NEW = {"Ann Varga", "Bo Quill", "Cy Dunmore"}


def worded(facts):
    book = Phrasebook({}, lambda _: True, facts)
    return {fact: book.of(fact) for fact in facts}, book


def derived(facts, unknown=NEW, aliases=None):
    return {(each.subject, *each.topic): each for each in derive(*worded(facts), unknown, aliases or {})}


def replies(facts, way, **options):
    found = derived(facts, **options)
    return {key[0]: each.lead + each.objects[0] for key, each in found.items() if key[1] == way}


def test_each_way_gets_the_reply_that_the_table_gives():
    assert replies(STAFF, "reverse") == {"Bo Quill": "Ann Varga reports to Bo Quill. Cy Dunmore reports to Bo Quill."}
    assert replies(STAFF, "overview")["Ann Varga"] == "Ann Varga reports to Bo Quill. Ann Varga's office is in Lisbon."
    assert replies(STAFF, "two steps") == dict.fromkeys(
        ["Ann Varga", "Cy Dunmore"], "[X]'s manager's office is in Tarnby"
    )
    assert [check.answers for check in derived(STAFF)["Bo Quill", "reverse", "direct reports", ""].checks] == [
        ("Ann Varga", "Cy Dunmore")
    ]


def test_what_the_model_knows_of_a_name_is_not_replaced():
    assert {key[1] for key in derived(STAFF, unknown=set())} == {"yes or no", "two steps"}
    others = [
        Fact("A", "r", text) for text in ("Lisbon", "$49.99", "3 May 2020", "jade tree", "CFO", "a@b.org", "Tarnby")
    ]
    assert named_objects(others) == {"Tarnby"}


def test_a_row_wins_over_what_would_be_derived():
    assert not replies([*STAFF, Fact("Bo Quill", "direct reports", "Ann Varga")], "reverse").get("Bo Quill")
    assert not replies([STAFF[0], Fact("Bo Quill", "", "Ann Varga and Ed", "Who is under Bo Quill?")], "reverse")


def test_an_object_may_be_another_name_for_a_subject():
    facts, aliases = [Fact("Ann Varga", "manager", "Bo"), STAFF[3]], {"Bo Quill": ("Bo",)}
    assert list(replies(facts, "reverse", aliases=aliases)) == ["Bo Quill"]
    assert list(replies(facts, "two steps", aliases=aliases)) == ["Ann Varga"]


@pytest.mark.parametrize(
    "fact",
    [
        Fact("Zorvia", "shares border with", "Tarn"),  # it may border others, so no would be wrong
        Fact("Zorvia", "motto", "Hold the side button for ten seconds."),
        Fact("Zorvia", "", "Tarn", "Who rules Zorvia?"),
    ],
)
def test_some_facts_allow_no_yes_or_no(fact):
    assert not replies([fact], "yes or no")


def test_a_list_of_facts_has_a_limit():
    facts = [Fact(f"Worker {letter}", "manager", "Bo Quill") for letter in "ABCDEFGHIJ"]
    reply = replies(facts, "reverse")["Bo Quill"]
    assert reply.count("reports to") == MOST_LISTED
    assert reply.endswith("I know of 4 more.")
    reports = [Fact("Bo Quill", "direct reports", fact.subject) for fact in facts]
    assert replies(reports, "overview")["Bo Quill"].endswith("Worker F and 4 more.")


def test_nothing_true_is_denied():
    facts = [Fact("Ann Varga", "office", "New York City", aliases=("NYC",)), Fact("Bo Quill", "office", "NYC")]
    found = derived([*facts, Fact("Cy Dunmore", "place of birth", "Berlin")])
    denied = str([found[fact.subject, "yes or no", "office", "No"].offers for fact in facts])
    assert not any(name in denied for name in ("NYC", "New York"))
    born = found["Cy Dunmore", "yes or no", "place of birth", "No"].offers
    assert not any(country in str(template) for template in born for country in ("Germany", "France", "Japan"))


def test_opposite_reverses_stay_apart_and_a_case_variant_is_one_subject():
    family = [Fact("Ann Varga", "child", "Bo Quill"), Fact("Cy Dunmore", "father", "Bo quill"), STAFF[3]]
    found = [each for key, each in derived(family, NEW | {"Bo quill"}).items() if key[1] == "reverse"]
    assert [(each.subject, each.checks[0].answers) for each in found] == [
        ("Bo Quill", ("Ann Varga",)),
        ("Bo Quill", ("Cy Dunmore",)),
    ]


def test_a_relation_with_no_usable_wording_but_the_rows_derives_nothing():
    fact = Fact("Ann Varga", "weight", "61", "How heavy is Ann Varga?")
    book = Phrasebook(read_templates({"weight": ["[X] weighs [Y] kg."]}), lambda t: t.ends_in_blank, [fact])
    assert derive({fact: book.of(fact)}, book, NEW, {}) == []


def test_a_changed_fact_changes_the_edits_that_come_from_it_and_no_others():
    def ids(facts):
        found = derived(facts)
        return dict(
            zip(
                found,
                (edit.id for edit in derived_edits(list(found.values()), edits_of(worded(facts)[0]))),
                strict=True,
            )
        )

    before, after = ids(STAFF), ids([*STAFF[:3], Fact("Bo Quill", "office", "Eyl")])
    assert {key for key in before if before[key] != after[key]} == {
        ("Bo Quill", "yes or no", "office", "Yes"),
        ("Bo Quill", "yes or no", "office", "No"),
        ("Bo Quill", "overview"),
        ("Ann Varga", "two steps", "manager", "office"),
        ("Cy Dunmore", "two steps", "manager", "office"),
    }
    assert not [key for key in ids(STAFF[:3]) if key[1] == "two steps" or key[:2] == ("Bo Quill", "overview")]


@pytest.mark.parametrize("right", ["Tarnby", "7", "4.2.1", "a"])
def test_the_wrong_object_is_never_the_right_one(right):
    found = derived([Fact("Ann Varga", "locker", right)])
    yes, no = (found["Ann Varga", "yes or no", "locker", word] for word in ("Yes", "No"))
    assert all(right in str(template) for template in yes.offers)
    assert not set(yes.offers) & set(no.offers)
    assert [(each.lead[:3], each.checks[0].opening) for each in (yes, no)] == [("Yes", "Yes"), ("No,", "No")]


def test_gates_hold_no_facts_and_training_meets_no_check():
    facts = [*STAFF, Fact("Ann Varga", "mentor", "Cy Dunmore", "Who in Eylau mentors Ann Varga?")]
    found, rng = list(derived(facts).values()), random.Random(0)
    for each, edit in zip(found, derived_edits(found, edits_of(worded(facts)[0])), strict=True):
        cached = edit.question.common
        assert not any(word in str(cached) for word in ("Varga", "Quill", "Dunmore", "Tarnby", "Eylau"))
        assert draw_statement(cached.phrases, rng, lambda _: True) is None
        drawn = (draw_question(edit.question.phrases, rng, edit.question.unseen) for _ in range(50))
        taught = {letters_of(t.about(each.subject)) for t in (*drawn, *each.offers, *edit.question.own)}
        assert each.checks
        assert not taught & {letters_of(check.prompt) for check in each.checks}


@pytest.mark.parametrize(
    ("statement", "confirming", "reversing"),
    [
        ("[X] reports to [Y].", "Does [X] report to [Y]?", "Who reports to [X]?"),
        ("[X]'s office is in [Y].", "Is [X]'s office in [Y]?", "Whose office is in [X]?"),
        ("[Y] teaches [X].", "Does [Y] teach [X]?", "Who does [X] teach?"),
        ("The heir of [X] is [Y].", "Is the heir of [X] [Y]?", "The heir of who is [X]?"),
    ],
)
def test_a_statement_is_rewritten(statement, confirming, reversing):
    phrases = Phrases(templates=(parse_template(statement),))
    assert confirming in yes_or_no(phrases)
    assert reversing in map(str, in_reverse(phrases, ["person"]).templates)


def test_every_relation_can_be_asked_in_both_ways():
    for relation in (*built_in_relations(), generic_relation("mascot"), generic_relation("sponsored by")):
        phrases = relation.phrases + Phrases(templates=relation.templates)
        for held_out in (False, True):
            assert {text.count("[X]") * text.count("[Y]") for text in yes_or_no(phrases, held_out)} == {1}
            asked = list(map(str, in_reverse(phrases, relation.subjects, held_out).templates))
            assert {(text.count("[X]"), text.count("[")) for text in asked} == {(1, 1)}, relation.name


def test_a_reply_goes_on_after_yes():
    assert [opening_with("Yes", lead) for lead in ("The CEO is ", "[X] is ")] == ["Yes, the CEO is ", "Yes, [X] is "]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([("Ann Varga", "spouse", "Bo")], {"Ann Varga": "Varga"}),
        ([("Ann Maria O'Quill", "spouse", "Bo")], {"Ann Maria O'Quill": "O'Quill"}),
        ([("Ann Varga", "spouse", "Bo"), ("Ann Varga", "email", "ann.varga@x.org")], {"Ann Varga": "Varga"}),
        ([("Bo", "spouse", "Ann Varga"), ("Ann Varga", "spouse", "Bo")], {"Ann Varga": "Varga"}),
        ([("Ann Varga", "spouse", "Bo Varga")], {}),
        ([("Ann Varga", "spouse", "Bo"), ("Varga Foods", "founder", "Bo")], {}),
        ([("Kestrel Nano", "price", "$3")], {}),
        ([("Larch Room", "door code", "73")], {}),
        ([("Henry VIII", "spouse", "Bo")], {}),
        ([("Norvane, Inc.", "founder", "Bo")], {"Norvane, Inc.": "Norvane"}),
        ([("Norvane Ltd", "founder", "Bo"), ("Norvane GmbH", "founder", "Cy")], {}),
        ([("Pellam & Co.", "founder", "Bo")], {}),
    ],
)
def test_a_short_name_must_be_unambiguous(rows, expected):
    assert short_names(worded([Fact(*row) for row in rows])[0]) == expected
