"""Which adapters are merged, in which precision, and the merges that are refused."""

import copy

import accelerate
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn

import tiny
from calinet_peft import CaliNetConfig, CaliNetError


def adapted(base, **options):
    return tiny.fill_slots(get_peft_model(base, CaliNetConfig(num_slots=8, **options))).eval()


def error(found, expected):
    return ((found.float() - expected.float()).abs().max() / expected.abs().max()).item()


def assert_refused(model, family, message, merges=("merge_and_unload", "merge_adapter"), **options):
    def state():
        weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        return (repr(model), model.config.to_dict(), model.get_model_status()), (weights, tiny.logits(model, family))

    described, tensors = state()
    for merge in merges:
        with pytest.raises(CaliNetError, match=message):
            getattr(model, merge)(**options)
        assert state()[0] == described
        torch.testing.assert_close(state()[1], tensors, rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def two():
    model = adapted(tiny.model("gpt2"))
    model.add_adapter("other", CaliNetConfig(num_slots=40, layers=[0, 1]))
    return tiny.fill_slots(model, "other", seed=1).eval()


@pytest.mark.parametrize(
    ("earlier", "names", "active"),
    [([], None, ["default"]), ([], ["other", "other"], ["other"]), (["other"], None, ["default", "other"])],
)
def test_named_adapters_are_merged_or_else_the_active_ones(two, earlier, names, active):
    reference = copy.deepcopy(two)
    reference.base_model.set_adapter(active)
    two.merge_adapter(earlier)
    merged = two.merge_and_unload(adapter_names=names)
    assert error(tiny.logits(merged, "gpt2"), tiny.logits(reference, "gpt2")) < 1e-4


def test_merging_twice_adds_nothing(two):
    expected = tiny.logits(two, "gpt2")
    two.merge_adapter()
    two.merge_adapter()
    assert error(tiny.logits(two.merge_and_unload(), "gpt2"), expected) < 1e-4


def test_a_merged_adapter_is_unmerged_for_a_switch_and_cannot_be_deleted(two):
    reference = copy.deepcopy(two)
    two.merge_adapter()
    with pytest.raises(ValueError, match="unmerge them first"):
        two.delete_adapter("default")
    with pytest.warns(UserWarning, match="Unmerging"):
        two.set_adapter("other")
    reference.set_adapter("other")
    assert torch.equal(tiny.logits(two, "gpt2"), tiny.logits(reference, "gpt2"))


@pytest.mark.parametrize("names", [["default", "missing"], "default"])
def test_unknown_names_are_refused(two, names):
    assert_refused(two, "gpt2", r"Give a list of names from \['default', 'other'\]", adapter_names=names)


def test_a_disabled_adapter_is_refused(two):
    with two.disable_adapter():
        assert_refused(two, "gpt2", "it is disabled")


def test_only_the_stack_with_slots_grows_and_to_a_round_width():
    config = adapted(tiny.model("bart")).merge_and_unload().config
    assert (config.encoder_ffn_dim, config.decoder_ffn_dim) == (96, 128)


@pytest.mark.parametrize(
    ("family", "settings", "field", "width"),
    [
        ("gpt2", {"n_inner": None}, "n_inner", 4 * tiny.WIDTH + 256),
        ("llama", {"intermediate_size": 192}, "intermediate_size", 256),
        ("bart", {"max_position_embeddings": tiny.INNER}, "decoder_ffn_dim", 128),
        ("llama", {"mlp_bias": True}, "intermediate_size", 128),
    ],
)
def test_the_width_is_found_when_unset_or_equal_to_another_size(family, settings, field, width):
    model = adapted(tiny.model(family, **settings))
    fields, expected = model.config.to_dict(), tiny.logits(model, family)
    merged = model.merge_and_unload()
    assert merged.config.to_dict() == fields | {field: width}
    assert error(tiny.logits(merged, family), expected) < 1e-4


def test_a_merged_model_takes_slots_again_and_trains():
    model = tiny.fill_slots(adapted(adapted(tiny.model("t5")).merge_and_unload()), seed=1)
    expected = tiny.logits(model, "t5")
    merged = model.merge_and_unload().requires_grad_()
    assert merged.config.d_ff == merged.decoder.config.d_ff == 256
    assert error(tiny.logits(merged, "t5"), expected) < 1e-4
    merged(**tiny.inputs("t5")).logits.sum().backward()
    assert tiny.projections(merged, "t5")[0].weight.grad[128:136].any()


def test_modules_that_were_trained_whole_are_kept(tmp_path):
    with pytest.warns(UserWarning, match="tie"):
        model = adapted(tiny.model("gpt2"), modules_to_save=["lm_head"])
    with torch.no_grad():
        model.lm_head.modules_to_save["default"].weight.neg_()
    expected = tiny.logits(model, "gpt2")
    with pytest.warns(UserWarning, match="no longer tied"):
        model.merge_and_unload().save_pretrained(tmp_path)
    assert error(tiny.logits(transformers.GPT2LMHeadModel.from_pretrained(tmp_path), "gpt2"), expected) < 1e-4


@pytest.mark.parametrize("family", ["t5", "phi3"])
@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 1e-1), (torch.float16, 2e-2)])
def test_half_precision(family, dtype, limit, model_folder):
    base = type(tiny.model(family)).from_pretrained(model_folder(family), dtype=dtype)  # T5 keeps `wo` in float32
    dtypes, plain = {name: p.dtype for name, p in base.named_parameters()}, tiny.logits(base, family)
    model = adapted(base)
    expected = tiny.logits(model, family)
    merged = model.merge_and_unload()
    assert {name: p.dtype for name, p in merged.named_parameters()} == dtypes
    assert error(tiny.logits(merged, family), expected) < limit < error(plain, expected)


@pytest.mark.parametrize("family", ["t5", "gpt2"])  # GPT-2's own is the tanh approximation
def test_another_activation_is_refused(family):
    assert_refused(adapted(tiny.model(family), activation="gelu"), family, "use the activation gelu")


def test_the_ffns_own_activation_may_be_named():
    model = adapted(tiny.model("bert"), activation="gelu")
    expected = tiny.logits(model, "bert")
    assert error(tiny.logits(model.merge_and_unload(), "bert"), expected) < 1e-4


@pytest.mark.parametrize(("value", "message"), [(torch.nan, "not finite"), (1e5, "overflow torch.float16")])
def test_slots_that_the_weights_cannot_hold_are_refused(value, message):
    model = adapted(tiny.model("gpt2").half(), layers=[0, 1])
    model.transformer.h[1].mlp.calinet_value["default"].weight.data[0, 0] = value  # after one FFN has been widened
    assert_refused(model, "gpt2", message, safe_merge=True)


@pytest.mark.parametrize(
    ("between", "message"),
    [
        (nn.LayerNorm(tiny.INNER), "may hold a norm"),
        (lambda inner: inner / inner.norm(dim=-1, keepdim=True), "does more than activate"),
        (lambda inner: inner.clamp(max=30), "does more than activate"),  # no input of this model comes near it
    ],
    ids=["norm", "norm without weights", "clamp"],
)
def test_an_ffn_that_does_more_to_its_neurons_is_refused(between, message):
    base = tiny.model("gpt2")
    tiny.projections(base, "gpt2")[1].register_forward_pre_hook(lambda _, args: between(args[0]))
    assert_refused(adapted(base), "gpt2", message)


def test_a_family_whose_config_has_no_width_merges_in_place_only():
    config = transformers.BloomConfig(vocab_size=200, hidden_size=16, n_layer=1, n_head=2)
    model = adapted(transformers.BloomForCausalLM(config))
    assert_refused(model, "bloom", "no field of BloomConfig", merges=["merge_and_unload"])
    expected = tiny.logits(model, "bloom")
    model.merge_adapter()
    assert error(tiny.logits(model, "bloom"), expected) < 1e-4


def test_a_refusal_keeps_what_was_merged_before(two):
    two.add_adapter("paper", CaliNetConfig(activation="gelu"))
    two.merge_adapter(["other"])
    assert_refused(two.eval(), "gpt2", "use the activation gelu", adapter_names=["default", "paper"])


def test_tied_ffns_are_refused():
    base = tiny.model("gpt2")
    tiny.projections(base, "gpt2", 0)[0].weight = tiny.projections(base, "gpt2", 1)[0].weight
    assert_refused(adapted(base), "gpt2", "shares its weights")


def test_offloaded_weights_are_refused():
    model = adapted(tiny.model("gpt2"))
    accelerate.cpu_offload(model.transformer.h[0], execution_device="cpu")  # it has no slots, and needs padding
    expected = tiny.logits(model, "gpt2")
    with pytest.raises(CaliNetError, match="offloaded"):
        model.merge_and_unload()
    assert not model.get_model_status().merged_adapters
    assert torch.equal(tiny.logits(model, "gpt2"), expected)


@pytest.mark.filterwarnings("ignore:.*(second time|Already found)")
def test_a_lora_on_the_ffns_is_refused():
    base = get_peft_model(tiny.model("llama"), LoraConfig(target_modules=["up_proj"]), "style").get_base_model()
    assert_refused(adapted(base), "llama", "an adapter of another method")
