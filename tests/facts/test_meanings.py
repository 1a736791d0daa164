"""How a relation's name is read, and that it is read alike wherever it matters."""

import json
from itertools import combinations

import pytest

import tiny
from calinet_peft import CaliNetError, Fact, read_facts
from calinet_peft.cli.facts import facts_command
from calinet_peft.facts.library import built_in_relations
from calinet_peft.facts.meanings import rows_to_store
from calinet_peft.facts.readers.inputs import Inputs
from calinet_peft.facts.readers.template_files import read_templates
from calinet_peft.facts.review import folded
from calinet_peft.facts.revision import conflicts, revise
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.report.notes import notes_on
from calinet_peft.scoring.tokens import Tokens


def book_of(*tables, rows=()):
    return Phrasebook(read_templates(rows), lambda _: True, *tables)


def column(name, *objects):
    return [Fact(f"Subject {text}", name, text) for text in objects]


def read_as(book, name):
    return (known := book.built_in(name)) and known.name


def changed(facts, rows, new=(), withdraw=()):
    """An adapter's facts and stored templates after a change."""
    book = book_of(facts, new, withdraw, rows=rows)
    facts = revise(facts, new, withdraw, book).facts
    return facts, json.loads(json.dumps([row.to_dict() for row in rows_to_store(book.templates, facts)]))


@pytest.mark.parametrize(
    ("name", "objects", "meant"),
    [
        ("office", ["Lisbon", "Denver"], "office"),
        ("Office", ["President", "Senator", "Dogcatcher"], "position held"),
        ("office", ["412"], None),
        ("born", ["1815"], "date of birth"),
        ("born", ["Lisbon", "Zorvton"], "place of birth"),
        ("born_in", ["1815"], "date of birth"),
        ("founded in", ["lisbon"], "location of formation"),
        ("died", ["cancer"], None),
        ("position", ["CFO"], "job title"),
        ("position", ["goalkeeper"], "position played"),
        ("written in", ["Rust"], "programming language"),
        ("capital", ["$5 million"], None),
        ("title", ["Dune", "Emma", "Zorvian Nights"], None),
        ("role", ["CFO", "Head of Support", "Wrangler"], "job title"),
        ("P36", ["$5 million"], "capital"),
        ("P39", ["Lisbon"], "position held"),
    ],
)
def test_objects_decide_what_a_name_means(name, objects, meant):
    facts = column(name, *objects)
    book = book_of(facts)
    assert read_as(book, name) == meant
    assert {book.of(fact).source for fact in facts} == {"library" if meant else "generic"}
    assert not meant or book.of(facts[0]) == book_of().of(Fact("Ob", meant, "x"))


def test_an_overruled_name_is_another_relation_than_the_librarys():
    facts = [Fact("Ob", "capital", "$5 million"), Fact("Ob", "P36", "Arn")]
    book = book_of(facts)
    assert conflicts(facts, book) == []
    assert book.of(facts[0]).relation != book.of(facts[1]).relation
    assert book.everyday() == book_of().everyday()


def test_an_overruled_name_keeps_the_users_templates_and_is_not_checked_in_the_librarys():
    [fact] = facts = column("capital", "$5 million")
    book = book_of(facts, rows={"capital": ["[X] has raised [Y]."]})
    assert (book.of(fact).source, book.of(fact).reworded) == ("templates", False)
    assert book.everyday() == book_of().everyday()


def test_an_overruled_name_still_allows_many():
    facts = read_facts([("Ob", "neighbour", "12; 14")])
    assert (len(facts), conflicts(facts, book_of(facts))) == (2, [])


def test_a_second_meaning_neither_conflicts_with_the_first_nor_replaces_it():
    year, town = Fact("Ada", "date of birth", "1815"), Fact("Ada", "born", "London")
    assert conflicts([year, town], book_of([year, town])) == []
    assert changed([year], [], [town])[0] == [year, town]
    assert changed([year, town], [], [Fact("Ada", "Born", "Ulm")])[0] == [year, Fact("Ada", "Born", "Ulm")]
    assert changed([year, town], [], withdraw=[town])[0] == [year]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (Fact("Ada", "role", "CFO"), Fact("Ada", "title", "Director")),
        (Fact("Ada", "manager", "Bo Li"), Fact("Ada", "supervisor", "Cy Orr")),
        (Fact("Ada", "birthplace", "England"), Fact("Ada", "born", "London")),
    ],
)
def test_near_synonyms_stay_two_facts(one, other):
    book = book_of([one, other])
    assert conflicts([one, other], book) == []
    assert book.of(one).own != book.of(other).own
    assert changed([one, other], [], withdraw=[one])[0] == [other]
    facts, rows = changed([one], [], [other])
    assert facts == [one, other]
    assert conflicts(facts, book_of(facts, rows=rows)) == []


@pytest.mark.parametrize("relation", [r for r in built_in_relations() if r.loose], ids=lambda relation: relation.name)
def test_no_two_names_of_a_loose_relation_conflict_or_fold(relation):
    for one, other in combinations((relation.name, *relation.aliases), 2):
        for first, second in (("Bo Li", "Cy Orr"), ("1990", "1991"), ("CFO", "CEO")):
            facts = [Fact("Ob", one, first), Fact("Ob", other, second)]
            assert conflicts(facts, book_of(facts)) == []
            assert len(folded([Fact("Ob", one, first), Fact("Ob", other, first)])) == 2


@pytest.mark.parametrize(("subject", "meant"), [("Ada", None), ("Book 7", "job title")])
def test_built_in_wordings_do_not_reach_an_overruled_near_synonym_of_the_same_subject(subject, meant):
    assert read_as(book_of([Fact("Ada", "role", "CFO"), Fact(subject, "title", "Dr")]), "role") == meant


def test_a_name_keeps_its_meaning_when_its_evidence_is_outnumbered_or_withdrawn():
    posts = column("office", "President")
    facts, rows = changed([], [], posts)
    assert rows == []
    facts, rows = changed(facts, rows, column("office", "Dogcatcher", "Vizier"))
    assert read_as(book_of(facts, rows=rows), "office") == "position held"
    facts, rows = changed(facts, rows, withdraw=posts)
    assert read_as(book_of(facts), "office") == "office"
    assert read_as(book_of(facts, rows=rows), "office") == "position held"


def test_a_name_keeps_its_wordings_when_a_near_synonym_comes_or_goes():
    manager, supervisor = Fact("Ada", "manager", "Bo Li"), Fact("Ada", "supervisor", "Cy Orr")
    facts, rows = changed([manager], [], [supervisor])
    assert [book_of(facts, rows=rows).of(fact).source for fact in facts] == ["library", "generic"]
    facts, rows = changed(facts, rows, withdraw=[manager])
    assert book_of(facts, rows=rows).of(supervisor).source == "generic"


@pytest.mark.parametrize(("name", "means"), [("title", "job title"), ("office", ""), ("seat", "capital"), ("seat", "")])
def test_the_user_may_state_a_meaning(name, means):
    facts, rows = changed([], [{"relation": name, "means": means}], column(name, "Wrangler"))
    assert read_as(book_of(facts, rows=rows), name) == (means or None)


def test_a_stated_meaning_must_be_built_in():
    with pytest.raises(CaliNetError, match="'capitl', which is no built-in relation"):
        read_templates({"relation": "seat", "means": "capitl"})


def test_the_notes_say_how_names_were_read():
    facts = [*column("role", "CFO"), *column("capital", "$5"), *column("Job_Title", "7"), *column("P19", "Ulm")]
    facts += [*column("Price", "$5"), *column("office", "Lisbon", "Denver", "President")]
    assert notes_on(facts, book_of(facts), Tokens(tiny.tokenizer("gpt2"))) == [
        "'role' was read as the built-in relation 'job title'.",
        "'capital' was not read as the built-in relation 'capital', because its objects do not fit it.",
        "'Job_Title' was not read as the built-in relation 'job title', because its objects do not fit it.",
        "'office' means 'office' in every row, which does not fit 'President'. Give such rows another relation.",
        "Wikidata ids were read as built-in relations: 'P19' as 'place of birth'.",
    ]


def test_the_facts_command_says_so_on_standard_error(tmp_path, capsys):
    (tmp_path / "f.csv").write_text("subject,relation,object\nAda,born,London\n")
    facts_command(str(tmp_path / "f.csv"))
    printed = capsys.readouterr()
    assert json.loads(printed.out)["relation"] == "born"
    assert printed.err == "'born' was read as the built-in relation 'place of birth'.\n"


def test_a_wide_tables_columns_are_read_by_their_values():
    rows = [{"Name": "Ada", "Office": "Lisbon", "Manager Name": "Bo Li", "Role": "CFO", "Job Title": "Director"}]
    facts = read_facts(rows, subject="Name")
    meant = {fact.relation: read_as(book_of(facts), fact.relation) for fact in facts}
    assert meant == {"Office": "office", "Manager": "manager", "Role": None, "Job Title": None}


@pytest.mark.parametrize(
    ("relation", "cell", "objects"),
    [
        ("hobbies", "chess, hiking", ["chess", "hiking"]),
        ("children", "Bo Li and Cy Li", ["Bo Li", "Cy Li"]),
        ("deadline", "45000", ["45000"]),
        ("revenue", "1767225600", ["1767225600"]),
        ("hire date", "1767225600", ["2026-01-01"]),
    ],
)
def test_the_cells_of_loose_relations(relation, cell, objects):
    assert [fact.object for fact in read_facts([("Ob", relation, cell)])] == objects


def test_the_api_splits_cells_as_the_templates_say():
    rows = [("Ob", "sponsor", "Acme; Bex")]
    inputs = Inputs.read(rows, {"relation": "sponsor", "many": True}, rows)
    assert inputs.facts == inputs.keep == [Fact("Ob", "sponsor", "Acme"), Fact("Ob", "sponsor", "Bex")]
