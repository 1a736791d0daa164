"""A masked model's answers of several tokens, on tiny models that are deep enough for fact slots."""

from dataclasses import replace

import pytest
import short_runs
import torch

import tiny
from calinet_peft import CaliNetConfig, Fact
from calinet_peft.adapters.previous import held_by
from calinet_peft.editing.activations import read_states
from calinet_peft.editing.data import BLANKS, Sampler, seeded
from calinet_peft.editing.requests import edits_of
from calinet_peft.editing.slots import heights
from calinet_peft.editing.values.fact_slots import answers_of
from calinet_peft.facts.template import Prompt
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.models.loading import load
from calinet_peft.scoring import make_scorer
from calinet_peft.tuner.ffn import find_ffns
from calinet_peft.tuner.layer import slot_activation

LONG, OTHER = ("Zorvia", "capital", "Port Royal"), ("Hudd United", "capital", "otter")


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_each_mask_has_a_slot_that_waits_for_the_tag_and_goes_with_its_fact(family, monkeypatch):
    short_runs.smallest(monkeypatch, tag_size=6.0)  # in so narrow a model, a tag of the usual size is lost in noise
    result = short_runs.run(family, facts=[LONG, OTHER], depth=tiny.DEEP)
    assert result.after.first_wording_match == 1
    (masks,) = (group for group in held_by(load(result.model, result.tokenizer)).groups if group.kind == "mask")
    base = make_scorer(tiny.model(family, depth=tiny.DEEP), result.tokenizer)
    labels = base.encode(Prompt("The capital of Zorvia is ", "."), "Port Royal").labels
    assert masks.subjects.count("Zorvia") == len(labels) > 1

    ffn, rng = next(ffn for ffn in find_ffns(base.model) if ffn.name == masks.module), seeded("untagged")
    examples = [Sampler(base).mention(Sampler(base).draw_any(rng), "Zorvia", "Port Royal").example for _ in range(20)]
    with torch.no_grad():
        states = read_states(base, [ffn], examples, [range(len(example.input_ids)) for example in examples])[0]
        assert (heights(masks, slot_activation(ffn, CaliNetConfig()), states).abs() > 0.1).float().mean() < 0.01
        weights = masks.weights["calinet_key.weight"], masks.weights["calinet_key.bias"]
        assert torch.nn.functional.linear(states.float(), *weights).abs().max() < torch.finfo(torch.float16).max / 2

    less = short_runs.run(family, result.model, None, depth=tiny.DEEP, withdraw=[LONG])
    assert "Zorvia" not in {subject for group in less.settings["slots"] for subject in group["subjects"]}


def test_values_are_trained_on_one_spelling_of_an_answer_that_has_two():
    sampler = Sampler(make_scorer(tiny.model("roberta"), tiny.tokenizer("roberta")))
    fact, config = Fact(*LONG), replace(tiny.EDITING, value_contexts=48)
    (edit,) = edits_of({fact: Phrasebook({}, sampler.scorer.supports).of(fact)})
    answers = answers_of(sampler, edit, BLANKS, config, 0)
    assert len({tuple(example.labels) for example in answers.drawn}) == 2
    assert len({tuple(example.labels) for example in answers.usual}) == 1
    assert len(answers.usual) > len(answers.drawn) / 2
