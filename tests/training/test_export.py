import pytest
import torch
from peft import PeftModel

import tiny
from calinet_peft import CaliNetConfig
from calinet_peft.training.adapter import save_adapter
from calinet_peft.training.slots import Slots
from calinet_peft.training.whitening import Whitening
from calinet_peft.tuner.ffn import find_ffns


@pytest.mark.parametrize("family", ["bert", "t5", "llama"], ids=["biased", "bias-free", "gated"])
@torch.no_grad()
def test_the_saved_adapter_computes_what_was_trained(family, tmp_path):
    torch.manual_seed(0)
    base = tiny.model(family)
    ffn = find_ffns(base)[-1]
    states = torch.randn(500, tiny.WIDTH) * torch.linspace(0.2, 3, tiny.WIDTH) + 2
    whitening = Whitening.fit(states, torch.randn(100, tiny.WIDTH), ffn.biased)
    slots = Slots(whitening, whitening(states[:6]), torch.randn(6, tiny.WIDTH), 3.0, ffn.activation, ffn.gated)
    expected = slots.delta(slots.firing(whitening(states)))

    save_adapter(base, CaliNetConfig(), [slots.export(ffn)], tmp_path)
    tiny.assert_untouched(base, family)
    PeftModel.from_pretrained(base, tmp_path)
    assert expected[:6].norm(dim=1).min() > 1
    torch.testing.assert_close(base.get_submodule(ffn.name).delta(states), expected, rtol=1e-3, atol=1e-3)
