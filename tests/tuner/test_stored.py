"""A saved adapter knows its base, and whatever is wrong stops every way of loading it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

import tiny
from calinet_peft import CaliNetConfig, CaliNetError, ask
from calinet_peft.models.loading import load
from calinet_peft.tuner.config import FORMAT_VERSION

STORED = Path(__file__).parents[1] / "stored"


def saved(base, folder, **options):
    model = tiny.fill_slots(get_peft_model(base, CaliNetConfig(num_slots=4, **options))).eval()
    model.save_pretrained(folder)
    return model


def edit(folder, **fields):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def fine_tuned(family):
    """Every weight has moved by about a hundredth of its size."""
    model, generator = tiny.model(family), torch.Generator().manual_seed(5)
    for weight in model.requires_grad_(False).parameters():
        weight += 1e-3 * torch.randn(weight.shape, generator=generator)
    return model


def base_of(folder):
    name = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
    return transformers.AutoModelForCausalLM.from_pretrained(name)


def by_transformers(folder):
    (base := base_of(folder)).load_adapter(str(folder))
    return base


def as_a_second_adapter(folder):
    model = get_peft_model(base_of(folder), CaliNetConfig())
    model.load_adapter(folder, "second")
    model.set_adapter("second")
    return model


WAYS = {
    "PeftModel": lambda folder: PeftModel.from_pretrained(base_of(folder), folder),
    "second adapter": as_a_second_adapter,
    "AutoPeftModel": lambda folder: AutoPeftModelForCausalLM.from_pretrained(str(folder)),
    "load_adapter": by_transformers,
    "AutoModel": lambda folder: transformers.AutoModelForCausalLM.from_pretrained(str(folder)),
    "commands": lambda folder: load(folder).adapted,
}


@pytest.fixture
def adapter(model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    base = transformers.AutoModelForCausalLM.from_pretrained(model_folder("llama"))
    saved(base, tmp_path / "adapter", task_type="CAUSAL_LM")
    return tmp_path / "adapter"


@pytest.mark.parametrize("way", WAYS)
class TestEveryWayOfLoading:
    def test_the_same_weights_in_another_folder_load(self, way, adapter, model_folder, tmp_path):
        expected = tiny.logits(PeftModel.from_pretrained(tiny.model("llama"), adapter), "llama")
        edit(adapter, base_model_name_or_path=str(shutil.copytree(model_folder("llama"), tmp_path / "moved")))
        torch.testing.assert_close(tiny.logits(WAYS[way](adapter), "llama"), expected)

    def test_a_fine_tuned_base_loads_only_on_purpose(self, way, adapter, tmp_path):
        fine_tuned("llama").save_pretrained(tiny.save("llama", tmp_path / "tuned"))
        edit(adapter, base_model_name_or_path=str(tmp_path / "tuned"))
        with pytest.raises(CaliNetError, match=r"Wrong base model.*2 of those 2 layers.*check_base"):
            WAYS[way](adapter)
        edit(adapter, check_base=False)
        found = tiny.logits(WAYS[way](adapter), "llama")
        assert not torch.allclose(found, tiny.logits(fine_tuned("llama"), "llama"), atol=0.01)

    @pytest.mark.parametrize("dropped", ["calinet_gate", "calinet_"], ids=["one", "all"])
    def test_missing_tensors(self, way, dropped, adapter):
        path = adapter / "adapter_model.safetensors"
        kept = {name: tensor.clone() for name, tensor in load_file(path).items() if dropped not in name}
        save_file(kept, path, {"format": "pt"})
        with pytest.raises(CaliNetError, match=r"tensors are missing.*calinet_gate"):
            WAYS[way](adapter)

    def test_tensors_that_the_config_has_no_place_for(self, way, adapter):
        saved(base_of(adapter), adapter, task_type="CAUSAL_LM", layers=[0, 1])
        edit(adapter, layers=1)
        with pytest.raises(CaliNetError, match=r"no place.*layers\.0"):
            WAYS[way](adapter)

    def test_a_cut_off_file(self, way, adapter):
        path = adapter / "adapter_model.safetensors"
        path.write_bytes(path.read_bytes()[:-40])
        with pytest.raises(CaliNetError if way == "commands" else SafetensorError, match="header"):
            WAYS[way](adapter)

    @pytest.mark.filterwarnings("ignore:Unexpected keyword")
    def test_a_newer_format(self, way, adapter):
        edit(adapter, format_version=FORMAT_VERSION + 1, a_new_field=1)
        with pytest.raises(CaliNetError, match="Upgrade calinet-peft"):
            WAYS[way](adapter)


@pytest.mark.parametrize("family", ["t5", "bart", "bert", "gpt2"])
def test_the_base_is_known_in_any_dtype_and_another_is_left_untouched(family, tmp_path):
    saved(tiny.model(family, seed=1).bfloat16(), tmp_path)
    for dtype in (torch.float16, torch.float32, torch.float64):
        PeftModel.from_pretrained(tiny.model(family, seed=1).to(dtype), tmp_path)
    with pytest.raises(CaliNetError, match="Wrong base"):
        PeftModel.from_pretrained(other := tiny.model(family), tmp_path)
    tiny.assert_untouched(other, family)


def test_one_edited_matrix_is_another_base(adapter):
    base = tiny.model("llama")
    base.model.layers[1].self_attn.v_proj = fine_tuned("llama").model.layers[1].self_attn.v_proj
    with pytest.raises(CaliNetError, match=r"1 of those 2 layers, such as model\.layers\.1"):
        PeftModel.from_pretrained(base, adapter)


def test_the_check_is_lifted_in_python(adapter):
    model = PeftModel.from_pretrained(fine_tuned("llama"), adapter, check_base=False)
    base = fine_tuned("llama")
    base.load_adapter(str(adapter), peft_config=CaliNetConfig.from_pretrained(adapter, check_base=False))
    assert torch.equal(tiny.logits(base, "llama"), tiny.logits(model, "llama"))


def test_new_tokens_and_other_adapters_make_no_other_base(adapter):
    base = tiny.model("llama")
    base.resize_token_embeddings(1000, mean_resizing=False)
    base.add_adapter(LoraConfig(init_lora_weights=False, modules_to_save=["o_proj"]), "style")
    model = PeftModel.from_pretrained(base, adapter)
    assert model.peft_config["default"].base_fingerprint


def test_a_second_adapter_loads_beside_a_merged_one_but_not_onto_its_own_merge(adapter):
    model = PeftModel.from_pretrained(tiny.model("llama"), adapter)
    model.merge_adapter()
    with pytest.raises(CaliNetError, match="`unmerge_adapter` first"):
        model.load_adapter(adapter, "default")
    model.load_adapter(adapter, "second")
    with pytest.raises(CaliNetError, match="Wrong base"):
        PeftModel.from_pretrained(model.merge_and_unload(), adapter)


def test_one_config_serves_several_models(tmp_path):
    config = CaliNetConfig()
    for seed in (0, 1):
        get_peft_model(tiny.model("gpt2", seed), config).save_pretrained(tmp_path / str(seed))
        PeftModel.from_pretrained(tiny.model("gpt2", seed), tmp_path / str(seed))
    with pytest.raises(CaliNetError, match="Wrong base"):
        PeftModel.from_pretrained(tiny.model("gpt2", 0), tmp_path / "1")


@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (lambda path: save_file({}, path, {"format": "pt"}), CaliNetError),
        (lambda path: path.write_bytes(path.read_bytes()[:-40]), SafetensorError),
        (Path.unlink, OSError),
    ],
    ids=["no tensors", "cut off", "no file"],
)
def test_an_incomplete_adapter_does_not_stay_in_a_transformers_model(spoil, error, adapter):
    spoil(adapter / "adapter_model.safetensors")
    with pytest.raises(error):
        (base := tiny.model("llama")).load_adapter(str(adapter))
    assert not [name for name in base.state_dict() if "calinet_" in name]
    assert not getattr(base, "peft_config", None)


@pytest.mark.parametrize(
    ("name", "version", "depth"),
    [
        *((f"version-{n}", n, tiny.LAYERS) for n in range(1, FORMAT_VERSION + 1)),
        *((name, 3, tiny.DEEP) for name in ("fact-slots", "fact-slots-other-maps")),
    ],
)
def test_an_adapter_of_every_format_gives_the_logits_that_it_gave_when_made(name, version, depth, tmp_path):
    folder = STORED / name
    model = PeftModel.from_pretrained(tiny.model("llama", depth=depth), folder)
    model.save_pretrained(tmp_path)
    for found in (model, PeftModel.from_pretrained(tiny.model("llama", depth=depth), tmp_path)):
        assert found.peft_config["default"].format_version == version
        for row in map(json.loads, (folder / "expected.jsonl").read_text().splitlines()):
            best = found(input_ids=torch.tensor([row["input_ids"]])).logits[0, -1].topk(5)
            assert best.indices.tolist() == row["best_ids"]
            assert best.values.tolist() == pytest.approx(row["best_logits"], abs=1e-3)
    assert ask(model, "The capital of Zorvia is", tokenizer=tiny.tokenizer("llama"), max_tokens=1).answer == "Welsh"


def test_only_format_3_records_its_base():
    PeftModel.from_pretrained(fine_tuned("llama"), STORED / "version-2")
    with pytest.raises(CaliNetError, match="Wrong base"):
        PeftModel.from_pretrained(fine_tuned("llama"), STORED / "version-3")


@pytest.mark.parametrize("detach", ["unload", "merge_and_unload"])
def test_a_model_without_its_slots_is_neither_saved_over_them_nor_taken_for_an_adapter(detach, adapter):
    weights, model = (adapter / "adapter_model.safetensors").read_bytes(), WAYS["PeftModel"](adapter)
    getattr(model, detach)()
    for use in (lambda: model.save_pretrained(adapter), lambda: load(model)):
        with pytest.raises(CaliNetError, match="no slots left"):
            use()
    assert (adapter / "adapter_model.safetensors").read_bytes() == weights


def test_a_base_that_was_changed_in_memory_is_given_as_a_cause(adapter, tmp_path):
    saved(WAYS["PeftModel"](adapter).merge_and_unload(), tmp_path / "later")
    with pytest.raises(CaliNetError, match="changed in memory, as by a merge"):
        load(tmp_path / "later")
