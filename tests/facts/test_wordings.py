import random

import pytest

from calinet_peft import CaliNetError, Fact
from calinet_peft.editing.requests import edits_of
from calinet_peft.facts import corpus, library, phrasing
from calinet_peft.facts.library import built_in_relations
from calinet_peft.facts.readers.template_files import read_templates
from calinet_peft.facts.relation import Phrases
from calinet_peft.facts.template import Prompt, parse_template
from calinet_peft.facts.wordings import Phrasebook, letters_of

CAPITAL = Fact("Zorvia", "capital", "Port Royal")


def book(templates=None, causal=False):
    return Phrasebook(read_templates(templates) if templates else {}, lambda t: t.ends_in_blank or not causal)


def texts(templates):
    return [str(template) for template in templates]


@pytest.mark.parametrize("causal", [False, True])
def test_every_relation_holds_wordings_out_of_training(causal):
    for name in [*(relation.name for relation in built_in_relations()), "on-call owner", "escalates to"]:
        wordings = book(causal=causal).of(Fact("Zorvia", name, "x"))
        assert wordings.reworded
        assert {template.question for template in wordings.unseen} == {False, True}
        assert not set(wordings.unseen) & set(wordings.taught)
        assert wordings.own[0] in wordings.taught
        assert not causal or all(t.ends_in_blank for t in (*wordings.own, *wordings.negatives))


@pytest.mark.parametrize("relation", ["capital", "on-call owner"])
@pytest.mark.parametrize("count", range(1, 7))
def test_the_users_wordings_are_never_both_taught_and_unseen(relation, count):
    given = [f"Wording {n} of [X] is [Y]." for n in range(count)]
    wordings = book({relation: given}).of(Fact("Zorvia", relation, "x"))
    (asked,) = book({relation: given}).test_prompts([Fact("[X]", relation, "x")])
    assert texts(wordings.own) == texts(asked) == given
    assert wordings.unseen
    assert wordings.taught
    assert not set(wordings.unseen) & set(wordings.taught)


def test_checks_come_from_their_own_file_and_each_belongs_to_one_relation():
    written = corpus.checks()["relations"]
    assert set(written) <= {relation.name for relation in built_in_relations()}
    for name, own in written.items():
        assert [parse_template(text).question for text in own] == [True, True, True, False, False], name
        assert set(texts(book(causal=True).of(Fact("Zorvia", name, "x")).unseen)) <= set(own)
    letters = [letters_of(parse_template(text)) for own in written.values() for text in own]
    assert len(set(letters)) == len(letters)


@pytest.mark.parametrize("relation", ["capital", "on-call owner", "escalates to"])
def test_training_cannot_draw_a_check_even_if_its_own_files_hold_it(relation):
    fact, rng = Fact("Zorvia", relation, "x"), random.Random(0)
    (edit,) = edits_of({fact: (wordings := book().of(fact))})
    phrases, unseen = Phrases(templates=wordings.unseen + wordings.own), edit.question.unseen
    drawn = [phrasing.draw_question(phrases, rng, unseen) for _ in range(200)]
    drawn += [phrasing.draw_statement(phrases, rng, bool, unseen) for _ in range(200)]
    assert all(drawn)
    assert not [t for t in drawn for check in wordings.unseen if letters_of(check) in letters_of(t)]


def test_a_check_that_a_greeting_or_a_closing_remark_could_complete_is_not_used():
    opener, closer = (corpus.frames()[key][0] for key in ("openers", "closers"))
    checks = [
        parse_template(text) for text in (f"{opener.lower()} who is [X]?", f"Who is [X]? {closer}", "Who is [X]?")
    ]
    assert library._unframed(checks) == (checks[2],)


def test_a_table_is_asked_in_all_the_checks_and_a_fact_in_the_same_two_in_any_table():
    facts = [Fact(f"Land {n}", "capital", "x") for n in range(30)]
    asked = book().unseen_prompts(facts)
    assert all([prompt.question for prompt in prompts] == [False, True] for prompts in asked)
    used = {str(p).replace(fact.subject, "[X]") for fact, prompts in zip(facts, asked, strict=True) for p in prompts}
    assert used == set(texts(book().of(CAPITAL).unseen))
    assert book().test_prompts(facts[7:9]) == asked[7:9]


def test_a_library_wording_that_the_user_teaches_is_not_unseen():
    held_out = texts(book().of(CAPITAL).unseen)
    assert not set(texts(book({"capital": held_out}).of(CAPITAL).unseen)) & set(held_out)


def test_templates_replace_the_library_under_any_of_its_names():
    rows = [{"relation": "P36", "templates": ["[X] is ruled from [Y]."], "negatives": ["[X] fought [Y]."]}]
    wordings = book(rows).of(CAPITAL)
    assert wordings.source == "templates"
    assert (texts(wordings.taught), texts(wordings.negatives)) == (["[X] is ruled from [Y]."], ["[X] fought [Y]."])


def test_negatives_are_optional():
    assert book({"capital": ["[X] is ruled from [Y]."]}).of(CAPITAL).negatives == book().of(CAPITAL).negatives


def test_a_rows_prompt_overrides_templates():
    fact = Fact("Zorvia", "capital", "Port Royal", prompt="Zorvia is run out of")
    wordings = book({"capital": ["[X] is ruled from [Y]."]}).of(fact)
    assert (wordings.source, texts(wordings.own)) == ("prompt", ["[X] is run out of [Y]."])


def test_the_source_says_when_wordings_are_generic():
    assert [book().of(Fact("Z", name, "x")).source for name in ("P36", "on-call owner")] == ["library", "generic"]


def test_wordings_that_a_causal_model_cannot_use_are_refused():
    with pytest.raises(CaliNetError, match="left to right"):
        book({"capital": ["[Y] is the capital of [X]."]}, causal=True).of(CAPITAL)


def test_a_misspelt_relation_is_noticed():
    assert book({"capitl": ["[X] is ruled from [Y]."]}).unused([CAPITAL]) == ["capitl"]


def test_a_wording_that_another_row_teaches_is_not_unseen():
    book = Phrasebook({}, lambda template: True)
    fact = Fact("Australia", "capital", "Canberra")
    held_out = book.unseen_prompts([fact])[0]
    again = Fact("Australia", "", "Canberra", str(held_out[-1]))
    statement, question = book.unseen_prompts([fact, again])[0]
    assert statement == held_out[0]
    assert question.question
    assert question != held_out[1]


def test_a_template_with_a_taught_twin_is_not_held_out():
    texts = ["[X] pages [Y].", "[X] alerts [Y].", "[X] wakes [Y].", "[X] pages [Y] ."]
    book = Phrasebook(read_templates({"pager": texts}), lambda template: True)
    assert [str(t) for t in book.of(Fact("Api", "pager", "Sam")).unseen] == ["[X] wakes [Y]."]


def test_a_bare_verb_is_worded_as_a_verb():
    book = Phrasebook({}, lambda template: True)
    assert str(book.of(Fact("Sam", "manages", "Api")).own[0]) == "[X] manages [Y]."


def test_the_library_says_which_relations_allow_many():
    names = ("shares border with", "P106", "capital", "birthplace", "mascot")
    assert [book().allows_many(name) for name in names] == [True, True, False, False, False]


@pytest.mark.parametrize("relation", ["capital", "mascot"])
def test_many_alone_keeps_our_wordings(relation):
    marked, fact = book([{"relation": relation, "many": True}]), Fact("Zorvia", relation, "x")
    assert marked.of(fact) == book().of(fact)
    assert marked.allows_many(relation)
    assert len(marked.everyday()) == len(built_in_relations())


@pytest.mark.parametrize("order", [1, -1])
def test_many_and_templates_may_come_under_different_names(order):
    rows = [{"relation": "capital", "many": True}, {"relation": "P36", "templates": ["[X] is ruled from [Y]."]}]
    marked = book(rows[::order])
    assert (marked.allows_many("capital"), marked.of(CAPITAL).source) == (True, "templates")


def test_a_statement_is_sometimes_drawn_as_a_caption_or_a_clause_unless_that_is_held_out():
    phrases, rng = Phrases(templates=(Prompt("[X] was built by ", "."),)), random.Random(0)
    caption = Prompt("[X], built by ", ".")
    drawn = {phrasing.draw_statement(phrases, rng, bool) for _ in range(600)}
    assert {caption, Prompt("[X], which was built by ", "."), Prompt("[X] was built by ", "")} <= drawn
    assert caption not in {phrasing.draw_statement(phrases, rng, bool, {letters_of(caption)}) for _ in range(600)}


def test_a_statement_that_opens_with_its_blank_is_also_drawn_as_a_caption_and_a_headline():
    given = ["[Y] is the maker of [X].", "[Y], the builder of [X], grew fast."]
    phrases, rng = Phrases(templates=tuple(map(Prompt.parse, given))), random.Random(0)
    drawn = {str(phrasing.draw_statement(phrases, rng, bool)) for _ in range(300)}
    captions = {"[Y], the maker of [X]", "[Y] maker of [X]", "[Y], the builder of [X]", "[Y] builder of [X]"}
    assert {text for text in drawn if text.startswith("[Y]")} == {*given, *(text[:-1] for text in given), *captions}


@pytest.mark.parametrize(
    ("template", "word"),
    [
        ("[Y] is where [X], the painter, died.", "died"),
        ("[Y], the place where [X], the painter, died.", "died"),
        ("[Y] ist die Stadt, in der [X], der Maler, starb.", "starb"),
        ("[Y] was the head of [X].", "was"),
        ("[Y] has [X].", "has"),
    ],
)
def test_a_caption_keeps_the_word_that_says_what_is_asked(template, word):
    phrases, rng = Phrases(templates=(Prompt.parse(template),)), random.Random(0)
    assert all(f" {word}" in phrasing.draw_statement(phrases, rng, bool).after for _ in range(100))
