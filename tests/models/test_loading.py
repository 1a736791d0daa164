"""Loading by name: with too little memory, so that some of the model stays on disk, and where it cannot work."""

import json
from unittest.mock import Mock

import pytest
import torch
from peft import PeftModel, get_peft_model, load_peft_weights, set_peft_model_state_dict
from transformers.utils import is_sentencepiece_available

import tiny
from calinet_peft import CaliNetConfig, CaliNetError
from calinet_peft.adapters.previous import take_apart
from calinet_peft.models.loading import load


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr("transformers.integrations.accelerate.get_balanced_memory", lambda *_, **__: {"cpu": 400_000})


def saved(base_folder, folder):
    model = tiny.fill_slots(get_peft_model(load(base_folder).base, CaliNetConfig(num_slots=4, layers=[0, 1]))).eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.usefixtures("little_memory")
@pytest.mark.parametrize("family", ["llama", "bart", "bert"])
def test_an_adapter_runs_on_a_model_that_is_partly_on_disk(family, model_folder, tmp_path):
    expected = tiny.logits(saved(model_folder(family), tmp_path), family)
    files = {path: path.read_bytes() for path in model_folder(family).iterdir()}
    loaded = load(tmp_path, device="auto")
    assert "disk" in loaded.base.hf_device_map.values()
    assert tiny.projections(take_apart(loaded)[0].base, family)[0].weight.is_meta
    torch.testing.assert_close(tiny.logits(loaded.adapted, family), expected)
    torch.testing.assert_close(tiny.logits(take_apart(loaded)[0].base, family), tiny.logits(tiny.model(family), family))
    assert {path: path.read_bytes() for path in model_folder(family).iterdir()} == files


@pytest.mark.usefixtures("little_memory")
def test_weights_on_disk_are_compared_with_the_adapters_base(tmp_path):
    saved(tiny.save("llama", tmp_path / "base"), tmp_path / "adapter")
    tiny.model("llama", seed=1).save_pretrained(tmp_path / "base")
    with pytest.raises(CaliNetError, match="2 of those 2 layers"):
        load(tmp_path / "adapter", device="auto")


@pytest.mark.usefixtures("little_memory")
def test_loaders_that_would_lose_slots_on_disk_name_the_way_that_works(model_folder, tmp_path):
    expected = tiny.logits(saved(model_folder("llama"), tmp_path), "llama")
    for attach in (PeftModel.from_pretrained, lambda base, adapter: base.load_adapter(adapter)):
        with pytest.raises(CaliNetError, match="offloaded to disk"):
            attach(load(model_folder("llama"), device="auto").base, str(tmp_path))
    model = get_peft_model(load(model_folder("llama"), device="auto").base, CaliNetConfig.from_pretrained(tmp_path))
    set_peft_model_state_dict(model, load_peft_weights(tmp_path))
    torch.testing.assert_close(tiny.logits(model.eval(), "llama"), expected)


def test_a_model_that_fits_stays_whole(model_folder):
    assert not any(weight.is_meta for weight in load(model_folder("gpt2"), device="auto").base.parameters())


def test_a_folder_may_have_an_at_sign_in_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load(tiny.save("gpt2", "model@best")).name == str(tmp_path / "model@best")


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_slots_of_another_shape_are_named(model_folder, tmp_path):
    saved(model_folder("gpt2"), tmp_path)
    edit(tmp_path / "adapter_config.json", num_slots=5)
    with pytest.raises(CaliNetError, match=r"size mismatch for .*calinet_key"):
        load(tmp_path)


def test_an_adapter_for_another_head_is_refused(model_folder, tmp_path):
    saved(model_folder("bert"), tmp_path)
    edit(tmp_path / "adapter_config.json", task_type="CAUSAL_LM")
    with pytest.raises(CaliNetError, match="another head than BertForMaskedLM's"):
        load(tmp_path)


def test_a_quantised_checkpoint_that_does_not_load_is_called_so(tmp_path):
    edit(tiny.save("llama", tmp_path) / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(CaliNetError, match="is quantised, and did not load"):
        load(tmp_path)


def test_a_tokenizer_that_needs_sentencepiece_says_so(monkeypatch, tmp_path):
    if is_sentencepiece_available():  # as it is with the extra `serve`
        monkeypatch.setattr("calinet_peft.models.loading.is_sentencepiece_available", lambda: False)
        missing = Mock(side_effect=ImportError("MarianTokenizer requires the SentencePiece library"))
        monkeypatch.setattr("calinet_peft.models.loading.AutoTokenizer.from_pretrained", missing)
    tiny.model("marian").save_pretrained(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "MarianTokenizer"}')
    with pytest.raises(CaliNetError, match="pip install sentencepiece"):
        load(tmp_path)


def test_a_process_that_fsdp_would_leave_without_weights_is_refused(model_folder, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    for name in ("ACCELERATE_USE_FSDP", "FSDP_CPU_RAM_EFFICIENT_LOADING", "LOCAL_RANK"):
        monkeypatch.setenv(name, "1")
    with pytest.raises(CaliNetError, match="would load empty weights"):
        load(model_folder("gpt2"))
