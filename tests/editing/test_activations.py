"""Passes that skip part of the model give what a whole pass does."""

import pickle

import pytest
import torch

import tiny
from calinet_peft.editing.activations import Batch, latest_inputs, read_states
from calinet_peft.editing.slots import adding
from calinet_peft.facts.template import Prompt
from calinet_peft.tuner.ffn import find_ffns

ALL = (*tiny.FAMILIES, tiny.CHAT)
ASKED = {"The capital of Zorvia is [Y].": "Port Royal", "Bex speaks": "Welsh", "What is the mascot of Hudd?": "otter"}


def examples_for(scorer):
    return [scorer.encode(Prompt.parse(prompt), answer) for prompt, answer in ASKED.items()]


@pytest.mark.parametrize("family", ALL)
@torch.no_grad()
def test_a_frozen_batch_gives_the_logits_of_a_plain_pass_with_slots_or_without(family):
    scorer = tiny.scorer(family, tiny.DEEP)
    examples, ffns = examples_for(scorer), find_ffns(scorer.model)
    plain = scorer.logits(examples)
    for ffn in ffns:
        batch = Batch(scorer, examples, [0] * len(examples)).freeze(ffn)
        with adding(ffn, torch.sin):
            changed = scorer.logits(examples)
            torch.testing.assert_close(batch.run(), changed, rtol=0, atol=1e-3)
        torch.testing.assert_close(batch.run(), plain, rtol=0, atol=1e-3)
        assert not torch.allclose(changed, plain, atol=0.01)
    assert torch.equal(scorer.logits(examples), plain)


@pytest.mark.parametrize("family", [*tiny.CAUSAL, tiny.CHAT])
@torch.no_grad()
def test_a_frozen_batch_may_skip_all_before_the_blank(family):
    scorer = tiny.scorer(family, tiny.DEEP)
    examples = examples_for(scorer)
    batch = Batch(scorer, examples, [example.start for example in examples]).freeze(find_ffns(scorer.model)[1])
    for _ in range(2):
        torch.testing.assert_close(batch.run(), scorer.logits(examples), rtol=0, atol=1e-3)


@pytest.mark.parametrize("family", [family for family in ALL if family != "albert"])  # whose layers run again
def test_a_frozen_batch_runs_no_lower_layer(family):
    scorer = tiny.scorer(family, tiny.DEEP)
    ffns = find_ffns(scorer.model)
    batch = Batch(scorer, examples_for(scorer)).freeze(ffns[-2])
    with latest_inputs([ffn.up for ffn in ffns]) as ran:
        batch.run()
    assert list(ran) == [ffn.up for ffn in ffns[-2:]]


@pytest.mark.parametrize("family", ALL)
@torch.no_grad()
def test_states_are_read_in_order_and_as_each_example_alone_gives_them(family):
    scorer = tiny.scorer(family)
    examples, ffns, places, expected = examples_for(scorer), find_ffns(scorer.model)[:2], [[3, 1], [], [2]], []
    for example, some in zip(examples, places, strict=True):
        with latest_inputs([ffn.up for ffn in ffns]) as latest:
            scorer.logits([example])
        expected.append(torch.stack([latest[ffn.up].view(-1, tiny.WIDTH)[some] for ffn in ffns]))
    found = read_states(scorer, ffns, examples, places)
    torch.testing.assert_close(found.float(), torch.cat(expected, dim=1), rtol=0.01, atol=1e-3)


def test_states_travel_between_processes_at_their_own_size(monkeypatch):
    sizes, scorer = [], tiny.scorer("bert")
    monkeypatch.setattr(
        "calinet_peft.editing.activations.gathered", lambda value, _: sizes.append(len(pickle.dumps(value))) or [value]
    )
    examples = examples_for(scorer) * 40
    found = read_states(scorer, find_ffns(scorer.model)[:1], examples, [range(4)] * len(examples))
    assert sizes[0] < 1.5 * found.nbytes
