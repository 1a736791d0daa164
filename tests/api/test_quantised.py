"""Bases that bitsandbytes holds in 8 or 4 bits."""

import json

import pytest
import short_runs
import torch
import transformers
from peft import PeftModel, get_peft_model

import tiny
from calinet_peft import CaliNetConfig, CaliNetError, ask, merge
from calinet_peft.adapters.fingerprints import model_fingerprint
from calinet_peft.adapters.previous import take_apart
from calinet_peft.models.loading import load
from calinet_peft.runtime.quantisation import without_repacking

bitsandbytes = pytest.importorskip("bitsandbytes")

FACTS, PROMPT = short_runs.FACTS[:1], "The capital of Zorvia is [Y]."
STORED = {"int8": torch.int8, "nf4": torch.uint8}


@pytest.fixture(autouse=True)
def layers_that_would_repack(monkeypatch):
    """As on a CPU with AVX-512 BF16, where the tiny models' width of 96 crashes a layer that is left to repack."""
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)


def quantised(folder, **settings):
    config = transformers.BitsAndBytesConfig(**settings)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")


@pytest.mark.parametrize(
    ("family", "depth", "dtype"),
    [("llama", tiny.DEEP, "nf4"), ("gpt2", tiny.DEEP, "int8"), ("bert", 2, "int8"), ("t5", 2, "int8")],
)
def test_an_adapter_from_a_quantised_base_works_there_and_a_merge_says_whether_it_does_on_the_full_base(
    family, depth, dtype, model_folder, tmp_path, monkeypatch
):
    """8 bits change the states so little that it must. 4 bits can move them past a key's threshold."""
    short_runs.smallest(monkeypatch)
    folder, fixed = model_folder(family, depth), tmp_path / "fixed"
    result = short_runs.run(family, folder, FACTS, dtype=dtype, output=fixed)
    assert STORED[dtype] in {weight.dtype for weight in result.model.parameters()}
    assert ("fact" in short_runs.kinds(result)) == (depth == tiny.DEEP)
    assert (result.before.first_wording_match, result.after.first_wording_match) == (0, 1)
    assert (result.settings["quantization"], result.settings["dtype"]) == (dtype, "float32")
    assert any(f"on a base in {dtype}" in note for note in result.notes)
    there, full = (ask(fixed, PROMPT, dtype=each).answer.partition(".")[0] == "Welsh" for each in (dtype, None))
    assert there
    assert full or dtype == "nf4"
    merged = merge(fixed, tmp_path / "merged", progress=False)
    assert (merged.facts_said, merged.lost, "quantization" in merged.settings) == (full, [], False)
    assert any("On the unquantised base it does not say 1 fact" in note for note in merged.notes) != full


@pytest.mark.parametrize("bits", ["load_in_8bit", "load_in_4bit"])
def test_a_model_that_the_user_quantised_is_taught_twice_in_mixed_precision(bits, model_folder, monkeypatch):
    short_runs.smallest(monkeypatch)
    monkeypatch.setattr("calinet_peft.runtime.hardware.bf16_is_fast", lambda device: True)
    model = quantised(model_folder("llama"), **{bits: True})
    with without_repacking(model):
        expected = tiny.logits(model, "llama")
    first = short_runs.run("llama", model, FACTS)
    second = short_runs.run("llama", first.model, [("Hudd", "capital", "otter")])
    assert (len(second.facts), second.after.first_wording_match) == (2, 1)
    assert ask(first.model, PROMPT).answer == "Welsh"
    with without_repacking(base := second.model.unload()):
        assert torch.equal(tiny.logits(base, "llama"), expected)


@pytest.mark.parametrize("use", [lambda m: ask(m, PROMPT), lambda m: get_peft_model(m, CaliNetConfig(num_slots=2))])
def test_a_users_model_keeps_its_scales_and_its_gradients(use, model_folder):
    model = quantised(model_folder("llama"), load_in_4bit=True)
    layer = tiny.projections(model, "llama")[0]
    scales = layer.weight.quant_state.absmax.clone()
    use(model)
    assert torch.equal(layer.weight.quant_state.absmax, scales)
    assert layer.support_avx512bf16_for_cpu
    states = torch.ones(1, tiny.WIDTH, requires_grad=True)
    layer(states).sum().backward()
    exact = bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state).sum(0)
    torch.testing.assert_close(states.grad[0], exact)


@pytest.mark.parametrize("head_too", [False, True])
def test_the_papers_slots_train_on_cached_states_unless_the_head_is_quantised(head_too, model_folder, monkeypatch):
    short_runs.smallest(monkeypatch, paper_fewest_steps=60)
    model = quantised(model_folder("llama"), load_in_4bit=True, llm_int8_skip_modules=[] if head_too else None)
    result = short_runs.run("llama", model, FACTS, recipe="paper", select="failing")
    assert (result.settings["cached_states"], result.after.first_wording_match) == (not head_too, 1)


@pytest.mark.parametrize("dtype", STORED)
def test_taking_an_adapter_apart_copies_no_quantised_weight(dtype, stored_adapter):
    loaded = load(stored_adapter, dtype=dtype)
    with loaded.adapted.disable_adapter():
        expected = tiny.logits(loaded.adapted, "llama")
    base = take_apart(loaded)[0].base
    assert torch.equal(tiny.logits(base, "llama"), expected)
    assert tiny.projections(base, "llama")[0] in loaded.base.modules()


@pytest.mark.parametrize("dtype", STORED)
def test_the_cache_tells_scales_apart_and_not_whether_the_model_has_run(dtype, model_folder):
    loaded = load(model_folder("llama"), dtype=dtype)
    fresh = model_fingerprint(loaded)
    tiny.logits(loaded.base, "llama")
    assert model_fingerprint(loaded) == fresh != model_fingerprint(load(model_folder("llama")))
    layer = tiny.projections(loaded.base, "llama")[0]
    (layer.state.SCB if dtype == "int8" else layer.weight.quant_state.absmax).mul_(2)
    assert model_fingerprint(loaded) != fresh


def test_layers_that_a_cpu_has_repacked_for_inference_pass_gradients(model_folder):
    layer = tiny.projections(load(model_folder("llama"), dtype="nf4").base, "llama")[0]
    exact = bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state).sum(0)
    layer.support_avx512bf16_for_cpu = True  # what follows is its first pass on such a processor
    repack = bitsandbytes.functional._convert_weight_packed_for_cpu
    layer.weight.data, _ = repack(layer.weight.data, layer.weight.quant_state)
    states = torch.ones(1, tiny.WIDTH, requires_grad=True)
    with without_repacking(layer):
        layer(states.detach())
        layer(states).sum().backward()
    torch.testing.assert_close(states.grad[0], exact, atol=0.02, rtol=0)
    assert layer.support_avx512bf16_for_cpu


def test_merging_into_quantised_weights_is_refused_with_the_remedy(stored_adapter, model_folder, tmp_path):
    with pytest.raises(CaliNetError, match=r"Leave out --dtype\. Quantise the merged model afterwards"):
        merge(stored_adapter, tmp_path / "merged", dtype="nf4")
    model = PeftModel.from_pretrained(quantised(model_folder("llama"), load_in_4bit=True), stored_adapter)
    with pytest.raises(CaliNetError, match="with an unquantised checkpoint as base_model_name_or_path"):
        merge(model, tmp_path / "merged")
    with pytest.raises(CaliNetError, match="Merge it into the plain model"):
        model.merge_and_unload()
    assert not (tmp_path / "merged").exists()


def test_a_merge_names_the_facts_that_held_only_on_the_quantised_base(stored_adapter, tmp_path):
    report = json.loads((stored_adapter / "calibration.json").read_text())
    report["settings"]["quantization"], report["facts"][0]["object"] = "nf4", "otter"
    (stored_adapter / "calibration.json").write_text(json.dumps(report))
    (note,) = merge(stored_adapter, tmp_path / "merged", progress=False).notes
    assert "On the unquantised base it does not say 1 fact (Zorvia" in note


def test_a_checkpoint_that_was_saved_quantised_loads_as_it_is(model_folder, tmp_path, monkeypatch):
    short_runs.smallest(monkeypatch)
    quantised(model_folder("llama"), load_in_8bit=True).save_pretrained(tmp_path)
    result = short_runs.run("llama", tmp_path, FACTS)
    assert (result.settings["quantization"], result.after.first_wording_match) == ("int8", 1)
    with pytest.raises(CaliNetError, match=r"quantised already, in int8\. Leave out --dtype nf4"):
        load(tmp_path, dtype="nf4")


def test_a_quantised_model_is_spread_only_where_it_fits(model_folder, monkeypatch):
    assert (
        tiny.projections(load(model_folder("llama"), None, "auto", "nf4").base, "llama")[0].weight.dtype == torch.uint8
    )
    monkeypatch.setattr("transformers.integrations.accelerate.get_balanced_memory", lambda *_, **__: {"cpu": 300_000})
    with pytest.raises(CaliNetError, match="quantised layers cannot be offloaded"):
        load(model_folder("llama"), device="auto", dtype="nf4")


def test_without_bitsandbytes_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr("calinet_peft.runtime.quantisation.is_bitsandbytes_available", lambda: False)
    with pytest.raises(CaliNetError, match=r"pip install \"\.\[bitsandbytes\]\""):
        load("any/model", dtype="int8")
