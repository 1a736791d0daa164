"""Pairs of slots make steps, and a saved adapter computes what they did in training."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from peft import PeftModel

import tiny
from calinet_peft import CaliNetConfig
from calinet_peft.editing import slots
from calinet_peft.editing.adapter import save_adapter
from calinet_peft.editing.slots import Group
from calinet_peft.tuner.ffn import find_ffns
from calinet_peft.tuner.layer import slot_activation

LAYOUTS = {"bert": "biased", "t5": "bias-free", "llama": "gated", "flan-t5": "gated GELU"}
RAMP = (-0.25, 0.25)  # which bfloat16 holds exactly
ACTIVATION = partial(slot_activation, config=CaliNetConfig())
AXES = torch.eye(tiny.WIDTH + 1)
VALUES = torch.randn(3, tiny.WIDTH, generator=torch.Generator().manual_seed(0))

every_layout = pytest.mark.parametrize("family", LAYOUTS, ids=LAYOUTS.values())


def three_steps(ffn, edits=()):
    """The score of each pair is one coordinate of the state. Where there is no bias, the fourth stands in for it."""
    weights = slots.steps(ffn, AXES[:3], RAMP, AXES[-1 if ffn.biased else 3], VALUES)
    return Group(ffn.name, "fact", weights, ["A", "B", "C"], edits)


def states_that_score(scores, one=1.0):
    states = torch.randn(len(scores), tiny.WIDTH, generator=torch.Generator().manual_seed(1))
    states[:, :3], states[:, 3] = torch.as_tensor(scores), one
    return states


@every_layout
def test_a_pair_adds_nothing_below_its_ramp_and_its_value_however_far_above(family):
    ffn = find_ffns(tiny.model(family))[-1]
    states = states_that_score([[-1, -9, -0.5], [0.6, -1, -1], [-1, 40, -1], [5, -1, 0.6], [0, -1, -1]])
    heights = torch.tensor([[0, 0, 0], [1, 0, 0], [0, 1, 0], [1, 0, 1], [0.5, 0, 0]])
    added = slots.output_of(three_steps(ffn).weights, ACTIVATION(ffn), states)
    torch.testing.assert_close(added, heights @ VALUES, rtol=0, atol=1e-3)


@pytest.mark.parametrize("family", ["t5", "llama"], ids=LAYOUTS.get)
@pytest.mark.parametrize("one", [0.6, 1.5])
def test_a_steps_height_is_known_where_the_stand_in_for_a_bias_is_off(family, one):
    ffn = find_ffns(tiny.model(family))[-1]
    states = states_that_score([[-1, 0.03, 2], [3, -2, -1]], one)
    added = slots.output_of(three_steps(ffn).weights, ACTIVATION(ffn), states)
    torch.testing.assert_close(
        added, slots.step_height(states[:, :3], RAMP, one, one, ffn.gated) @ VALUES, rtol=0, atol=2e-3
    )


def test_each_pair_may_have_a_stand_in_of_its_own():
    ffn = find_ffns(tiny.model("llama"))[-1]
    weights = slots.steps(ffn, AXES[:2], RAMP, AXES[[3, 2]], VALUES[:2])
    states = torch.cat([states_that_score([[2, -1, 0]], one=1), states_that_score([[-1, 2, 1]], one=0)])
    torch.testing.assert_close(slots.output_of(weights, ACTIVATION(ffn), states), VALUES[:2], rtol=0, atol=1e-3)


@every_layout
@torch.no_grad()
def test_the_saved_adapter_computes_what_ran_in_training(family, tmp_path):
    base = tiny.model(family)
    ffns, plain = find_ffns(base), tiny.logits(base, family)
    groups = [three_steps(ffns[0]), three_steps(ffns[-1]).only([1]), three_steps(ffns[-1]).only([2, 0])]
    with slots.running(groups, ffns, ACTIVATION):
        expected = tiny.logits(base, family)
    save_adapter(base, CaliNetConfig(), groups, tmp_path)
    tiny.assert_untouched(base, family)
    assert not torch.allclose(expected, plain, atol=0.1)
    torch.testing.assert_close(
        tiny.logits(PeftModel.from_pretrained(base, tmp_path), family), expected, rtol=0, atol=2e-3
    )


def test_pairs_keep_their_owners_and_weights_when_they_are_parted_and_joined():
    whole = three_steps(find_ffns(tiny.model("llama"))[-1], ["a", "b", "c"])
    parts = [
        *slots.select([whole], lambda kind, subject, edit: subject == "A"),
        *slots.select([whole], lambda kind, subject, edit: edit in ("b", "c")),
        *slots.select([whole], lambda kind, subject, edit: kind == "key"),
    ]
    assert [part.count for part in parts] == [2, 4]
    (again,) = slots.joined(parts)
    assert again.to_dict() == whole.to_dict()
    torch.testing.assert_close(again.weights, whole.weights, rtol=0, atol=0)


@every_layout
def test_the_subjects_whose_pairs_fire_are_found(family):
    ffn = find_ffns(tiny.model(family))[-1]
    states = states_that_score([[1, -1, -1], [-1, -0.5, 0.1]])
    assert [group.subjects for group in slots.firing([three_steps(ffn)], ACTIVATION(ffn), states)] == [["A", "C"]]
    assert slots.firing([three_steps(ffn)], ACTIVATION(ffn), states[:0]) == []


@pytest.mark.parametrize(
    ("name", "able"), [("ReLU", True), ("GELU", True), ("SiLU", True), ("Tanh", False), ("ELU", False)]
)
def test_only_an_activation_like_relu_makes_steps(name, able):
    assert slots.makes_steps(getattr(torch.nn, name)()) is able


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
def test_a_step_on_a_large_key_keeps_its_height_in_bfloat16(family):
    ffn, generator = find_ffns(tiny.model(family))[-1], torch.Generator().manual_seed(0)
    typical = torch.randn(1, 512, generator=generator)
    states = typical + 0.3 * torch.randn(50, 512, generator=generator)
    one = torch.eye(513)[-1] if ffn.biased else torch.cat([typical[0] / typical.square().sum(), torch.zeros(1)])
    keys = torch.nn.functional.pad(3 * torch.randn(8, 512, generator=generator), (0, 1))
    keys += (100 - keys[:, :-1] @ typical.T) * one  # far above the ramp on every state
    weights = slots.steps(ffn, keys, (-0.2, 0.2), one, torch.ones(8, 512), typical=typical.expand(8, -1))
    halved = {name: tensor.bfloat16().float() for name, tensor in weights.items()}
    assert torch.equal(halved["calinet_key.weight"], weights["calinet_key.weight"])
    found = slots.heights(slots.Group(ffn.name, "fact", halved, list("abcdefgh")), ACTIVATION(ffn), states)
    assert (found - 1).abs().max() < 0.15


@every_layout
def test_two_adapters_differ_in_the_pairs_that_only_one_has_however_they_are_grouped(family):
    group = three_steps(find_ffns(tiny.model(family))[-1])
    changed = replace(group, weights={**group.weights, slots.VALUES: 2 * group.weights[slots.VALUES]}).only([1])
    assert slots.differing([group], [group.only([2]), group.only([1, 0])]) == []
    assert [each.subjects for each in slots.differing([group], [group.only([0]), changed])] == [["B", "C"], ["B"]]
