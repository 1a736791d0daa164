import pytest
import talker

import tiny
from calinet_peft import Fact, ask, evaluate
from calinet_peft.evaluation.evaluation_set import EvaluationSet
from calinet_peft.evaluation.nearby import NEARBY_FACTS, nearby_facts
from calinet_peft.facts.corpus import well_known
from calinet_peft.facts.library import built_in_relations
from calinet_peft.facts.phrasing import reserved
from calinet_peft.facts.template import Prompt
from calinet_peft.facts.wordings import Phrasebook, letters_of
from calinet_peft.scoring import make_scorer

PARIS = Fact("France", "capital", "Paris")


def near(*facts, chats=True):
    book = Phrasebook({}, lambda _: True, facts)
    return nearby_facts({fact: book.of(fact) for fact in facts}, book, 0, chats)


def test_every_well_known_fact_has_a_built_in_relation():
    assert set(well_known()) <= {relation.name for relation in built_in_relations()}


def test_the_subjects_own_facts_come_first_and_then_those_of_its_relation():
    found = list(near(Fact("Japan", "capital", "Arn")))
    own = sum(fact.subject == "Japan" for fact in found)
    assert {fact.subject for fact in found[:own]} == {"Japan"}
    assert Fact("Japan", "currency", "yen") in found[:own]
    assert {fact.relation for fact in found[own : own + 20]} == {"capital"}
    assert len(found) == NEARBY_FACTS


def test_a_relation_without_well_known_facts_gets_those_with_its_kind_of_answer():
    answers = {relation.name: relation.answer for relation in built_in_relations()}
    assert {answers[fact.relation] for fact in near(Fact("Ob", "manager", "Arn"))} == {"person"}


@pytest.mark.parametrize(
    ("taught", "contradicted"),
    [
        (Fact("france", "P36", "Lyon"), PARIS),
        (Fact("France", "capital", "Lyon"), Fact("Paris", "capital of", "France")),
        (Fact("France", "seat of power", "Lyon"), PARIS),
        (Fact("Where is France run from?", "", "Lyon", "Where is France run from?"), PARIS),
        (Fact("Einstein", "place of birth", "Lyon"), Fact("Albert Einstein", "place of birth", "Ulm")),
        (Fact("Eiffel Tower", "located in", "Rome"), Fact("the Eiffel Tower", "location", "Paris")),
    ],
)
def test_a_fact_that_the_table_may_contradict_is_not_asked(taught, contradicted, monkeypatch):
    monkeypatch.setattr("calinet_peft.evaluation.nearby.NEARBY_FACTS", 1000)
    assert contradicted in near(Fact("Ob", "capital", "Arn"))
    assert contradicted not in near(taught)


@pytest.mark.parametrize("chats", [False, True])
def test_they_are_asked_in_wordings_that_training_never_draws(chats):
    for fact, prompt in near(Fact("Ob", "capital", "Arn"), chats=chats).items():
        assert prompt.question == chats
        assert letters_of(prompt).replace(letters_of(Prompt(fact.subject))[:-1], "x", 1) in reserved()


def test_a_reply_that_has_not_ended_still_shows_that_the_fact_is_known(monkeypatch):
    scorer, fact = make_scorer(talker.model(), tiny.tokenizer(tiny.CHAT)), Fact("Zorvia", "capital", "Port Royal")
    monkeypatch.setattr(scorer, "_ends", lambda ids: False)
    nearby = {fact: Prompt.parse(talker.CAPITAL), Fact("Hudd United", "pet", "otter"): Prompt.parse(talker.PET)}
    assert [said.correct for said in EvaluationSet([], None, [], nearby=nearby)._nearby(scorer)] == [True, False]


def test_only_a_fact_that_the_base_model_had_right_is_lost(stored_adapter, monkeypatch):
    text = "The pet of Hudd United is the"
    reply = ask(stored_adapter, text, max_tokens=2)
    known = reply.base_answer.split()[0]
    assert known not in reply.answer
    nearby = {Fact("Hudd United", "pet", answer): Prompt.parse(text) for answer in (known, "Naypyidaw")}
    monkeypatch.setattr("calinet_peft.evaluation.evaluation_set.nearby_facts", lambda *_: nearby)
    result = evaluate(stored_adapter, [("Zorvia", "capital", "Arn")], progress=False)
    (effect,) = (effect for effect in result.side_effects if effect.kind == "nearby_facts")
    assert (effect.count, [trial.correct_before for trial in effect.changes]) == (1, [True])
    assert [result.to_dict()["verdict"][key] for key in ("losses", "nearby_losses")] == [0, 1]
    assert "1 known fact is lost" in str(result).splitlines()[0]
