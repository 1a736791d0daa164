import pytest
import torch

import tiny
from calinet_peft.runtime.hardware import (
    bf16_is_fast,
    centred_head,
    choose_dtype,
    fast_precision,
    rounded_once,
    warn_if_slow,
)

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("capabilities", "fast"),
    [({"amx_bf16": True}, True), ({"avx512_bf16": True}, True), ({"avx2": True, "amx_bf16": False}, False)],
)
def test_bfloat16_is_fast_only_where_the_processor_multiplies_it(capabilities, fast, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities, raising=False)
    assert bf16_is_fast(CPU) is fast


def test_a_torch_that_cannot_tell_trains_in_float32(monkeypatch):
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    assert not bf16_is_fast(CPU)


def test_weights_load_in_float32_except_on_cuda_or_when_told():
    assert choose_dtype(CPU) == choose_dtype(torch.device("mps")) == torch.float32
    assert choose_dtype(torch.device("cuda")) == "auto"
    assert choose_dtype(CPU, "bfloat16") == torch.bfloat16


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5", "bert"])
def test_rounding_once_keeps_the_likelihoods_and_gives_the_weights_back(family, monkeypatch):
    monkeypatch.setattr("calinet_peft.runtime.hardware.bf16_is_fast", lambda device: True)
    model = tiny.model(family)
    exact = tiny.logits(model, family)
    with pytest.raises(KeyboardInterrupt), rounded_once(model), fast_precision(model):  # noqa: PT012
        dtypes, rounded = {weight.dtype for weight in model.parameters()}, tiny.logits(model, family)
        raise KeyboardInterrupt
    assert dtypes == {torch.float32, torch.bfloat16}
    assert (rounded.log_softmax(-1) - exact.log_softmax(-1)).abs().mean() < 0.05
    assert torch.equal(tiny.logits(model, family), exact)


def test_a_centred_head_spares_logits_that_all_lie_far_from_zero(monkeypatch):
    monkeypatch.setattr("calinet_peft.runtime.hardware.bf16_is_fast", lambda device: True)
    model = tiny.model("gpt2")
    head = model.get_output_embeddings()
    head.weight.data += 200 / head.in_features
    exact = head(states := torch.ones(1, head.in_features))
    with centred_head(model), fast_precision(model):
        assert (head(states) - exact).abs().max() < 0.05
    with fast_precision(model):
        assert (head(states) - exact).abs().max() > 0.2


@pytest.mark.parametrize(
    ("dtype", "native", "warned"),
    [("float32", False, False), ("bfloat16", True, False), ("bfloat16", False, True), ("float16", True, True)],
)
def test_emulated_half_precision_is_warned_of(dtype, native, warned, monkeypatch, caplog):
    monkeypatch.setattr("calinet_peft.runtime.hardware.bf16_is_fast", lambda device: native)
    warn_if_slow(torch.nn.Linear(2, 2, dtype=getattr(torch, dtype)))
    assert (f"The model is in {dtype}" in caplog.text) is warned
