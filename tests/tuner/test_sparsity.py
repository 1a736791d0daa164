"""Leaving out the silent slots changes no result."""

import pytest
import torch
from peft import get_peft_model
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode
from transformers.activations import ACT2FN

import tiny
from calinet_peft import CaliNetConfig
from calinet_peft.tuner.sparsity import slot_output

SLOTS, WIDTH = 512, 8


def drawn(seed, firing):
    generator = torch.Generator().manual_seed(seed)
    states, scores, gate, bias, values = (
        torch.randn(*shape, generator=generator)
        for shape in ((2, 3, WIDTH), (2, 3, SLOTS), (SLOTS, WIDTH), (SLOTS,), (WIDTH, SLOTS))
    )
    scores[..., firing:] -= 9 + 200 * torch.rand(SLOTS - firing, generator=generator) ** 0.1
    return states, scores, gate, bias, values


@pytest.mark.parametrize("name", ["relu", "gelu", "gelu_new", "silu", "tanh", "leaky_relu", "relu2"])
@pytest.mark.parametrize("firing", [0, 5, SLOTS])
@pytest.mark.parametrize("gated", [False, True])
def test_the_output_and_its_gradient_are_those_of_all_slots(name, firing, gated):
    states, scores, gate, bias, values = drawn(firing, firing)
    scores[..., 0] = torch.tensor([0.0, -1.0, -30.0])  # a GELU is 0 at its highest score, and not at the next
    activation = ACT2FN[name]
    expected = activation(scores.requires_grad_()) * (functional.linear(states, gate, bias) if gated else 1) @ values.T
    found = slot_output(states, scores, activation, *((gate, bias) if gated else (None, None)), values)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), scores)[0] for each in (found, expected)))


def test_a_score_that_is_no_number_is_not_taken_for_silence():
    states, scores, _, _, values = drawn(0, 0)
    scores[0, 0, 7] = torch.nan
    assert slot_output(states, scores, torch.relu, None, None, values)[0, 0].isnan().all()


@pytest.mark.parametrize("family", ["gpt2", "phi3"])
def test_a_model_skips_its_silent_slots_unless_something_watches_them(family):
    model = get_peft_model(tiny.model(family), CaliNetConfig(num_slots=SLOTS)).eval()
    layer = next(module for module in model.modules() if hasattr(module, "calinet_key"))
    states, seen = torch.rand(3, tiny.WIDTH) + 0.5, []

    def run():
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            return layer.delta(states), counter.get_total_flops()

    with torch.no_grad():
        layer.calinet_key["default"].weight[4:] = -10
        layer.calinet_value["default"].weight.normal_()
    sparse, few = run()
    layer.calinet_value["default"].register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[-1]))
    dense, many = run()
    torch.testing.assert_close(sparse, dense)
    assert sparse.any()
    assert seen == [SLOTS]
    assert few < 0.51 * many
