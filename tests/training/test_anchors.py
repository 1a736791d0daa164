import pytest

import tiny
from calinet_peft import Fact, read_facts
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.training.anchors import Bystanders, names

BOOK = Phrasebook({}, lambda template: True)
FACTS = [*read_facts(tiny.FACTS), Fact(names()["country"][0], "capital", "Welsh")]


def bystanders(seed, held_out=False):
    return Bystanders({fact: BOOK.of(fact) for fact in FACTS}, BOOK.everyday(), seed, held_out=held_out)


def all_anchors(seed):
    anchors = bystanders(seed).anchors()
    return {*anchors.broad, *anchors.close}


@pytest.mark.parametrize("seed", range(3))
def test_side_effects_are_measured_on_prompts_that_training_never_saw(seed):
    anchors = all_anchors(seed)
    probes = bystanders(seed, held_out=True).probes()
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
    assert bystanders(0).anchors() == bystanders(0).anchors() != bystanders(1).anchors()
