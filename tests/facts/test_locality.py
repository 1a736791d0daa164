import pytest

import tiny
from calinet_peft import Fact, read_facts
from calinet_peft.facts.corpus import names
from calinet_peft.facts.locality import LocalityPrompts
from calinet_peft.facts.wordings import Phrasebook

BOOK = Phrasebook({}, lambda template: True)
FACTS = [*read_facts(tiny.FACTS), Fact(names()["country"][0], "capital", "Welsh")]


def prompts_of(seed, held_out=False):
    return LocalityPrompts({fact: BOOK.of(fact) for fact in FACTS}, BOOK.everyday(), seed, held_out=held_out)


def all_anchors(seed):
    return set(prompts_of(seed).anchors())


@pytest.mark.parametrize("seed", range(3))
def test_side_effects_are_measured_on_prompts_that_training_never_saw(seed):
    anchors = all_anchors(seed)
    probes = prompts_of(seed, held_out=True).for_checks()
    assert anchors
    assert probes
    for prompts in probes.values():
        assert prompts
        assert not anchors & set(prompts)


@pytest.mark.parametrize("seed", range(3))
def test_no_anchor_asks_for_a_fact(seed):
    asking = {template.about(fact.subject) for fact in FACTS for template in BOOK.of(fact).own}
    assert not asking & all_anchors(seed)


def test_the_seed_decides_the_anchors():
    assert prompts_of(0).anchors() == prompts_of(0).anchors() != prompts_of(1).anchors()


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    ("fact", "telling"),
    [
        (Fact("Ada Lovelace", "", "London", "Where was Ada Lovelace born?"), "place of birth"),
        (Fact("Acme", "boss", "Jane Roe"), "chief executive"),
        (Fact("Jane Roe", "line of work", "lawyer"), "occupation"),
    ],
)
def test_no_anchor_contradicts_a_fact_from_outside_the_library(fact, telling, seed):
    synonyms = {t.about(fact.subject) for t in BOOK.of(Fact(fact.subject, telling, fact.object)).own}
    anchors = LocalityPrompts({fact: BOOK.of(fact)}, BOOK.everyday(), seed).anchors()
    assert any(fact.subject in str(prompt) for prompt in anchors)
    assert not synonyms & set(anchors)


def test_an_edited_subject_is_no_anchor_under_its_full_name():
    fact = Fact("Einstein", "place of birth", "Ulm")
    assert "Albert Einstein" in names()["person"]
    for held_out in (False, True):
        assert "Albert Einstein" not in LocalityPrompts({fact: BOOK.of(fact)}, [], 0, held_out).names["person"]


def test_related_questions_are_probed_though_never_anchored():
    fact = Fact("Jane Roe", "place of birth", "Ulm")
    probes = LocalityPrompts({fact: BOOK.of(fact)}, BOOK.everyday(), 0, held_out=True).for_checks()
    death = {t.about(fact.subject) for t in BOOK.of(Fact("Jane Roe", "place of death", "Ulm")).unseen}
    assert death & set(probes["related_questions"])
    assert not death & set(probes["unrelated_questions"])
