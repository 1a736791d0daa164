"""A gate's negatives that give the object, and leave out another word."""

import pytest

import tiny
from calinet_peft import Fact
from calinet_peft.editing.data import BLANKS, Sampler
from calinet_peft.editing.gates import probe
from calinet_peft.editing.requests import edits_of
from calinet_peft.facts.wordings import Phrasebook


@pytest.mark.parametrize("family", ["t5", "bert", "marian"])
def test_the_model_reads_the_object_in_each(family, monkeypatch):
    scorer, fact = tiny.scorer(family), Fact("Zorvia", "place of birth", "Welsh")
    (edit,) = edits_of({fact: Phrasebook({}, scorer.supports).of(fact)})
    monkeypatch.setattr(probe, "draw_name", lambda rng, kinds: "Royal" if kinds == ["city", "person"] else "Ann")
    found = probe._misplaced(Sampler(scorer), edit.question, BLANKS, 60)
    texts = [scorer.tokens.text(mention.example.input_ids).lower() for mention, _ in found]
    assert texts or family == "marian"  # which reads nothing after a blank
    assert all("royal" in text for text in texts)
