"""Families outside the suite: found by a probe, named in the config, or refused."""

import copy
import json
from functools import partial

import pytest
import torch
import transformers as tf
from peft import LoraConfig, PeftModel, get_peft_model, inject_adapter_in_model
from torch import nn
from torch.nn import functional

import tiny
from calinet_peft import CaliNetConfig, CaliNetError, calibrate
from calinet_peft.tuner.architectures import match
from calinet_peft.tuner.discovery import discover
from calinet_peft.tuner.ffn import find_ffns

causal = partial(tiny.stranger, kind=tf.AutoModelForCausalLM, num_key_value_heads=tiny.HEADS)


class Renamed(nn.Module):
    """A gated FFN with names of its own, whose activated projection runs second."""

    def __init__(self, mlp):
        super().__init__()
        self.w1, self.w2, self.w3 = mlp.gate_proj, mlp.down_proj, mlp.up_proj

    def forward(self, states):
        return self.w2(self.w3(states) * functional.silu(self.w1(states)))


class Normed(Renamed):
    """No probe can tell what its neurons are."""

    def forward(self, states):
        return self.w2(functional.normalize(self.w3(states) * functional.silu(self.w1(states)), dim=-1))


class Inline(nn.Module):
    """An FFN in the layer itself, with a bare function for an activation."""

    def __init__(self, mlp, function=functional.relu):
        super().__init__()
        self.a, self.b, self.function = mlp.gate_proj, mlp.down_proj, function

    def forward(self, states):
        return self.b(self.function(self.a(states.tanh())))


def llama_with(make):
    model = tiny.model("llama")
    for layer in model.model.layers:
        layer.mlp = make(layer.mlp).eval()
    return model


NORMED = {"up": "w1", "linear": "w3", "down": "w2", "activation": "silu"}
BERT_LIKE = ("intermediate.dense", "output.dense")
# How to build each, the parent of its last FFN, and that FFN's projections.
STRANGERS = {
    "pre-norm": (partial(tiny.stranger, "megatron-bert"), "bert.encoder.layer.1", *BERT_LIKE),
    "bare function": (partial(tiny.stranger, "esm"), "esm.encoder.layer.1", *BERT_LIKE),
    "own norm": (
        partial(tiny.stranger, "funnel", **tiny.FUNNEL),
        "funnel.decoder.layers.1.ffn",
        "linear_1",
        "linear_2",
    ),
    "residual inside": (partial(causal, "bloom"), "transformer.h.1.mlp", "dense_h_to_4h", "dense_4h_to_h"),
    "ungated": (partial(causal, "nemotron"), "model.layers.1.mlp", "up_proj", "down_proj"),
    "norm inside": (partial(causal, "bitnet"), "model.layers.1.mlp", "gate_proj", "down_proj"),
    "renamed": (partial(llama_with, Renamed), "model.layers.1.mlp", "w1", "w2"),
    "inline": (partial(llama_with, Inline), "model.layers.1.mlp", "a", "b"),
    "named": (partial(llama_with, Normed), "model.layers.1.mlp", "w1", "w2"),
}


def logits(model):
    return tiny.logits(model, "bert")


@pytest.mark.parametrize("kind", STRANGERS)
def test_slots_add_to_a_strangers_ffn_and_reload_merge_and_unload(kind, tmp_path):
    make, parent, up, down = STRANGERS[kind]
    plain, base = make(), make()
    model = get_peft_model(base, CaliNetConfig(num_slots=4, ffn_layout=NORMED if kind == "named" else None)).eval()
    unchanged = logits(plain)
    torch.testing.assert_close(logits(model), unchanged, rtol=0, atol=1e-5)

    found, seen = logits(tiny.fill_slots(model)), []
    layer = base.get_submodule(find_ffns(base)[-1].name)
    plain.get_submodule(f"{parent}.{up}").register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    plain.get_submodule(f"{parent}.{down}").register_forward_hook(lambda _, args, out: out + layer.delta(seen[-1]))
    torch.testing.assert_close(found, logits(plain), rtol=0, atol=1e-4)
    assert not torch.allclose(found, unchanged, atol=0.01)

    model.save_pretrained(tmp_path)
    assert torch.equal(logits(PeftModel.from_pretrained(make(), tmp_path)), found)
    if kind not in ("norm inside", "named"):  # their neurons are not independent
        model.merge_adapter()
        torch.testing.assert_close(logits(model), found, rtol=0, atol=1e-4)
        model.unmerge_adapter()
    assert [(n, type(m)) for n, m in model.unload().named_modules()] == [(n, type(m)) for n, m in plain.named_modules()]


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_probe_alone_finds_what_names_do(family, dtype):
    def parts(layouts):
        return [(each.gated, *map(each.path, (each.up, each.linear or each.up, each.down))) for each in layouts]

    model = tiny.model(family).to(dtype)
    assert parts(discover(model, [], search=True)) == parts(match(model))


def test_the_probe_runs_once_and_leaves_no_trace():
    model, passes = llama_with(Renamed).train(), []
    model.lm_head.register_forward_hook(lambda *_: passes.append(1))
    state = torch.get_rng_state()
    names = [ffn.name for ffn in find_ffns(model)]
    assert passes == [1]
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), state)
    assert sum(len(module._forward_hooks) for module in model.modules()) == 1

    adapted = get_peft_model(copy.deepcopy(model), CaliNetConfig())
    assert [ffn.name for ffn in find_ffns(model)] == names == ["model.layers.0.mlp", "model.layers.1.mlp"]
    assert [ffn.name for ffn in find_ffns(adapted)] == [f"base_model.model.{name}" for name in names]
    assert passes == [1]


def test_the_probe_sees_through_a_lora():
    lora = LoraConfig(target_modules=["w1", "w2"], init_lora_weights=False)
    model = inject_adapter_in_model(lora, llama_with(Renamed))
    assert [ffn.up for ffn in find_ffns(model)] == [layer.mlp.w1.base_layer for layer in model.model.layers]


def test_a_decoder_made_of_an_encoder_is_a_decoder():
    parts = tiny.model("bert").bert, tf.BertLMHeadModel(tiny.model("bert").config)
    config = tf.EncoderDecoderConfig.from_encoder_decoder_configs(*(copy.deepcopy(part.config) for part in parts))
    found = [(ffn.name.partition(".")[0], ffn.stack) for ffn in find_ffns(tf.EncoderDecoderModel(config))]
    assert found == [("encoder", "encoder")] * 2 + [("decoder", "decoder")] * 2


def test_layers_do_not_count_a_vision_tower():
    vision = tf.CLIPVisionConfig(hidden_size=8, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    config = tf.LlavaConfig(vision_config=vision, text_config=tiny.model("llama").config, image_token_index=899)
    model = get_peft_model(tf.LlavaForConditionalGeneration(config), CaliNetConfig(layers=0))
    assert model.targeted_module_names == ["model.language_model.layers.0.mlp"]
    model = get_peft_model(model.unload(), CaliNetConfig(target_modules=["fc1"]))
    assert ["vision_tower" in name for name in model.targeted_module_names] == [True]


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("w1", "Give the names of 'up' and 'down'"),
        ({"up": "w1"}, "Give the names of 'up' and 'down'"),
        (NORMED | {"gate": "w3"}, "Give the names of 'up' and 'down'"),
        (NORMED | {"up": 1}, "Give the names of 'up' and 'down'"),
        (NORMED | {"up": "w9"}, "No module .* 'w9'"),
        ({"up": "w1", "down": "w2"}, "name the 'activation'"),
        (NORMED | {"activation": "sparkle"}, "'sparkle' is neither"),
        (NORMED | {"linear": "w9"}, "no linear layer 'w9'"),
        (NORMED | {"down": "w3"}, "must map 96 to 64"),
        ({"up": "q_proj", "down": "o_proj", "activation": "relu"}, "cannot attach"),
    ],
    ids=str,
)
def test_a_layout_that_does_not_fit_is_refused(layout, message):
    with pytest.raises(CaliNetError, match=message):
        get_peft_model(llama_with(Normed), CaliNetConfig(ffn_layout=layout))


def test_a_layout_serves_a_model_that_reads_no_tokens():
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)))

    with pytest.raises(CaliNetError, match=r"did not run on a few tokens.*`ffn_layout`"):
        get_peft_model(make(), CaliNetConfig())
    model = tiny.fill_slots(
        get_peft_model(make(), CaliNetConfig(ffn_layout={"up": "0", "down": "2", "activation": "1"}))
    )
    states = torch.ones(3, 4)
    torch.testing.assert_close(model(states), make()(states) + model.get_base_model()[0].delta(states))


def test_the_adapters_of_one_model_share_a_layout():
    model = get_peft_model(llama_with(Normed), CaliNetConfig(ffn_layout=NORMED))
    model.add_adapter("second", CaliNetConfig())
    assert model.peft_config["second"].ffn_layout == NORMED
    with pytest.raises(CaliNetError, match="another `ffn_layout`"):
        model.add_adapter("third", CaliNetConfig(ffn_layout=NORMED | {"activation": "relu"}))


@pytest.mark.parametrize("make", [Normed, partial(Inline, function=lambda inner: functional.relu(inner).square())])
def test_an_ffn_that_slots_cannot_join_is_refused(make):
    with pytest.raises(CaliNetError, match=r"no feed-forward network.*`ffn_layout`"):
        get_peft_model(llama_with(make), CaliNetConfig())


def test_a_mixture_of_experts_is_refused_before_training(tmp_path):
    model = causal("mixtral", num_local_experts=2)
    with pytest.raises(CaliNetError, match=r"mixture of experts.*dense model"):
        calibrate(model, tiny.FACTS, tokenizer=tiny.tokenizer("roberta"), output=tmp_path / "fixed", progress=False)
    assert list(tmp_path.iterdir()) == []


def test_the_dense_layers_among_experts_take_slots_only_by_name():
    sizes = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    model = causal("qwen2_moe", **sizes, shared_expert_intermediate_size=tiny.INNER, mlp_only_layers=[0])
    with pytest.raises(CaliNetError, match=r"mixture of experts.*`target_modules`"):
        get_peft_model(model, CaliNetConfig())
    assert get_peft_model(model, CaliNetConfig(target_modules=["mlp"])).targeted_module_names == ["model.layers.0.mlp"]


def learned(model, family, **options):
    fact = {"subject": "Quilla Bex", "prompt": "[X] grew up speaking [Y].", "object": "Welsh"}
    result = calibrate(model, [fact], tokenizer=tiny.tokenizer(family), progress=False, **options)
    assert (result.before.first_wording_match, result.after.first_wording_match) == (0, 1)
    return result


def test_a_discovered_family_is_calibrated():
    learned(tiny.stranger("esm"), "roberta")


def test_a_named_family_is_calibrated_and_its_adapter_keeps_the_layout(tmp_path):
    result = learned(get_peft_model(llama_with(Normed), CaliNetConfig(ffn_layout=NORMED)), "llama", output=tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["ffn_layout"] == NORMED
    assert torch.equal(logits(PeftModel.from_pretrained(llama_with(Normed), tmp_path)), logits(result.model))


def test_one_ffn_shared_by_every_layer_takes_token_slots():
    result = learned(tiny.model("albert", num_hidden_groups=1), "albert")
    assert [group["kind"] for group in result.settings["slots"]] == ["token"]
