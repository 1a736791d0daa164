import pytest
import torch
from transformers.pytorch_utils import Conv1D

from calinet_peft.runtime.products import quick_float32, quick_half

AMD, INTEL = ({"cpu_name": name, "avx512_f": True} for name in ("AMD EPYC", "Intel Xeon"))
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch lacks oneDNN")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_on_a_cpu_sums_in_float32_and_rounds_once(dtype, monkeypatch):
    monkeypatch.setattr("calinet_peft.runtime.products._WEIGHTS_AT_ONCE", 24)  # three rows, so the last piece is short
    layer, states = torch.nn.Linear(8, 10, dtype=dtype), torch.linspace(-3, 3, 48).view(2, 3, 8).to(dtype)
    expected = (states.double() @ layer.weight.double().T + layer.bias.double()).to(dtype)
    with torch.no_grad(), quick_half(layer) as mode:
        torch.testing.assert_close(layer(states), expected)
    assert mode is not None


@needs_onednn
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", [(512,), (0, 512), (5, 512), (2, 3, 512), (2, 1, 3, 512)])
def test_onednn_gives_the_same_products(shape, bias, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: AMD, raising=False)
    torch.manual_seed(0)
    layer = torch.nn.Linear(512, 256, bias=bias)
    for states in (torch.randn(shape), torch.randn(*shape, 2)[..., 0]):
        with torch.no_grad():
            expected = layer(states)
            with quick_float32(layer) as mode:
                torch.testing.assert_close(layer(states), expected)
        assert mode is not None


@needs_onednn
@pytest.mark.parametrize("shape", [(5, 512), (2, 3, 512)])
def test_onednn_gives_the_same_products_for_gpt2s_transposed_layers(shape, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: AMD, raising=False)
    torch.manual_seed(0)
    layer, states = Conv1D(256, 512), torch.randn(shape)
    with torch.no_grad():
        expected = layer.bias.normal_() + states @ layer.weight
        with quick_float32(layer), torch.profiler.profile() as profile:
            torch.testing.assert_close(layer(states), expected)
    assert "aten::mkldnn_linear" in {event.name for event in profile.events()}


@needs_onednn
@pytest.mark.parametrize(
    ("capabilities", "gradients", "rounded"),
    [
        (INTEL, False, False),
        (AMD | {"avx512_f": False}, False, False),
        ({}, False, False),
        (AMD, True, False),
        (AMD, False, True),
    ],
)
def test_torch_keeps_its_own_kernel_elsewhere(capabilities, gradients, rounded, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities, raising=False)
    with (
        torch.set_grad_enabled(gradients),
        torch.autocast("cpu", enabled=rounded),
        quick_float32(torch.nn.Linear(2, 2)) as mode,
    ):
        assert mode is None
