"""Values and their repeaters, on a tiny chat model that is deep enough for them."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import tiny
from calinet_peft import CaliNetConfig, Fact
from calinet_peft.editing.activations import Batch, read_states
from calinet_peft.editing.data import CHAT, Sampler, seeded
from calinet_peft.editing.linear.whitening import scores
from calinet_peft.editing.profiling.ordinary import ordinary_states
from calinet_peft.editing.requests import edits_of
from calinet_peft.editing.slots import Group, heights, step_height
from calinet_peft.editing.values.descent import descend
from calinet_peft.editing.values.fact_slots import answers_of, target_of
from calinet_peft.editing.values.repeaters import RAMP, Ordinary, repeater_ffns, repeater_slots, states_above
from calinet_peft.editing.values.training import HELD, Target, fit_values, holding
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.scoring import make_scorer
from calinet_peft.tuner.ffn import find_ffns
from calinet_peft.tuner.layer import slot_activation

CONFIG = replace(tiny.EDITING, value_steps=18, later_interval=1)
FACTS = [Fact("Zorvia", "capital", "Welsh"), Fact("Hudd United", "mascot", "otter")]


@pytest.fixture(scope="module")
def sampler():
    model = tiny.model(tiny.CHAT, depth=9).eval().requires_grad_(False)
    return Sampler(make_scorer(model, tiny.tokenizer(tiny.CHAT)))


@pytest.fixture(scope="module")
def targets(sampler):
    book = Phrasebook({}, sampler.scorer.supports)
    edits = edits_of({fact: book.of(fact) for fact in FACTS})
    return [target_of(sampler, answers_of(sampler, edit, CHAT, CONFIG, 0), seeded(0)) for edit in edits]


def above(scorer, ffns, targets, values, risen=(1.0, 1.0)):
    """The repeaters' mean inputs in each target's first four examples, if each one's step is so high."""
    asked = [target.examples[:4] for target in targets]
    return states_above(scorer, ffns, asked, values, lambda states: torch.tensor(risen).expand(len(states), -1))


@pytest.mark.parametrize(("depth", "fact", "wanted"), [(30, 10, [14, 18, 22]), (9, 0, [2, 4, 6]), (12, 8, [])])
def test_repeaters_need_room_above_the_fact_ffn(depth, fact, wanted):
    ffns = find_ffns(tiny.model("llama", depth=depth))
    assert [ffns.index(ffn) for ffn in repeater_ffns(ffns, ffns[fact])] == wanted


def test_a_value_is_trained_on_one_reply_also_after_questions_that_lack_its_words(sampler, targets):
    examples = targets[1].examples
    asked = [sampler.tokens.text(example.input_ids[example.context : example.start]) for example in examples]
    assert len({tuple(example.labels) for example in examples}) == 1
    assert {"mascot" in text for text in asked} == {True, False}


def test_a_value_learns_to_leave_the_next_reply_alone(sampler, targets):
    scorer, ffns = sampler.scorer, find_ffns(sampler.scorer.model)[:1]
    examples, places = zip(*((example, [place]) for example, place in targets[0].later), strict=True)
    assert all(
        e.input_ids[p] == e.input_ids[e.start] and p < e.context for e, (p,) in zip(examples, places, strict=True)
    )

    @torch.no_grad()
    def divergence(weight):
        values = fit_values(scorer, ffns, targets[:1], replace(CONFIG, later_weight=weight)).vectors
        before = (batch := Batch(scorer, examples, [0] * len(examples))).run().float().log_softmax(1)
        with batch.adding(ffns[0], values[0].expand(len(examples), -1), places):
            return (before.exp() * (before - batch.run().float().log_softmax(1))).sum()

    assert divergence(100.0) < divergence(0.0) / 2


@pytest.mark.parametrize(("nearest", "height"), [(0.3, 1), (0.8, 1), (0.95, 0)])
def test_a_repeaters_threshold_rises_above_ordinary_states_or_it_never_fires(nearest, height):
    key, one = torch.tensor([[1.0, 0.0]]), torch.tensor([[0.0, 1.0]])
    moved = Ordinary(torch.tensor([[-nearest], [nearest]]), one[0]).avoided_by(key, one)
    ordinary, own = step_height(scores(moved[0], torch.tensor([[nearest], [1.0]])), RAMP).tolist()
    assert (ordinary, own) == pytest.approx((0, height), abs=1e-4)


@torch.no_grad()
def test_values_hold_up_the_key_that_a_repeaters_threshold_rests_on(sampler, targets):
    scorer, every = sampler.scorer, find_ffns(sampler.scorer.model)
    ffns = [every[0], *repeater_ffns(every, every[0])]
    ones = [Ordinary.of(states, False).one for states in ordinary_states(sampler, ffns[1:], CONFIG)]

    def drift(weight, sites=ffns):
        held = list(zip(ffns[1:], ones, strict=True))
        values = fit_values(scorer, sites, targets, replace(CONFIG, held_weight=weight), ones=held).vectors
        values = torch.nn.functional.pad(values, (0, 0, 0, len(ffns) - len(sites)))
        states = above(scorer, ffns, targets, values)
        return (torch.stack(list(map(scores, ones, states))) - HELD).abs().max()

    assert drift(10 * CONFIG.held_weight) < 0.2 < drift(0.0)
    assert (
        drift(10 * CONFIG.held_weight, ffns[:1]) < drift(0.0, ffns[:1]) / 2
    )  # one value alone, as that which abstains


@torch.no_grad()
def test_a_repeater_fires_on_its_own_facts_value_and_on_nothing_else(sampler, targets):
    scorer, every = sampler.scorer, find_ffns(sampler.scorer.model)
    ffns = [every[0], *repeater_ffns(every, every[0])]
    values = fit_values(scorer, ffns, targets, replace(CONFIG, later_interval=100)).vectors
    values *= 4  # as large beside its states as a trained model needs them
    # In a trained model, the key that stands in for a bias scores about 1 everywhere, but not in a random one.
    ordinary = [
        states[scores(Ordinary.of(states, False).one, states) > 0.75]
        for states in ordinary_states(sampler, ffns[1:], CONFIG)
    ]
    slots = repeater_slots(
        ffns,
        [Ordinary.of(states, False) for states in ordinary],
        {},
        values,
        above(scorer, ffns, targets, values),
    )

    examples, places = zip(*(target.at(4) for target in targets), strict=True)  # which no key was fitted to
    added = [(ffn, values[:, place], places) for place, ffn in enumerate(ffns[:-1])]
    laden = read_states(scorer, ffns[1:], examples, places, added=added)
    for ffn, weights, own, others in zip(ffns[1:], slots, laden, ordinary, strict=True):
        height = partial(
            heights, Group(ffn.name, "repeater", weights, ["a", "b"]), slot_activation(ffn, CaliNetConfig())
        )
        torch.testing.assert_close(height(own), torch.eye(2), rtol=0, atol=0.2)
        assert (height(others).abs() > 0.1).float().mean() < 0.005


@torch.no_grad()
def test_repeaters_expect_the_first_value_as_high_as_its_step_comes_unless_that_stays_shut(sampler, targets):
    scorer, every = sampler.scorer, find_ffns(sampler.scorer.model)
    ffns = [every[0], *repeater_ffns(every, every[0])]
    values = torch.randn(2, len(ffns), tiny.WIDTH, generator=torch.Generator().manual_seed(0))
    read, lowered = partial(above, scorer, ffns, targets), values.clone()
    lowered[:, 0] *= torch.tensor([[0.7], [0.9]])
    assert torch.equal(read(values, (0.7, 0.9)), read(lowered))
    assert torch.equal(read(values, (0.0, 0.0)), read(values))
    assert not torch.allclose(read(lowered), read(values), atol=0.02)


def test_a_value_holds_for_its_own_answer_alone_and_training_may_start_from_it(sampler):
    scorer, config = sampler.scorer, replace(tiny.EDITING, value_steps=120)
    ffns, book = find_ffns(scorer.model)[-1:], Phrasebook({}, scorer.supports)
    examples = [scorer.encode(book.first_prompt(fact), fact.object).bare().until(1) for fact in FACTS]
    own = [Target([example], [[example.start]], 0) for example in examples]
    first = fit_values(scorer, ffns, own[:1], config)
    lent = [replace(each, start=2 * first.vectors[0, 0]) for each in own[:2]]
    assert holding(scorer, ffns[0], [own[0], *lent], config) == [False, True, False]
    assert not any(holding(scorer, ffns[0], lent, replace(config, value_heights=(0.01, 1))))
    again, other = (fit_values(scorer, ffns, [each], config) for each in lent)
    assert again.learned == other.learned == [True]
    assert again.steps == config.value_streak < other.steps


def test_a_start_that_holds_once_and_then_fails_has_not_learned(sampler):
    ffns = find_ffns(sampler.scorer.model)[-1:]

    def trial(step, training, vectors):
        return torch.ones_like(vectors), torch.full((len(training),), 9.0 * (step > 0))

    assert descend(sampler.scorer, ffns, [0], trial, 1.0, CONFIG, [torch.ones(tiny.WIDTH)]).learned == [False]
