"""`prune` and `calinet prune`."""

import json
import re

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import tiny
from calinet_peft import CaliNetConfig, CaliNetError, prune

# Written out, so that they check the package's search.
SPARED = r"(?i)norm|\.ln_|embeddings\.|embed_|shared|\.w[tp]e\.|relative_attention|lm_head\.(weight|bias)|logits_bias"
SPARED += r"|decoder\.(weight|bias)|predictions\.bias|vocab_projector"


def files(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def sparsity(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    weights = torch.cat([w.flatten() for name, w in model.named_parameters() if ".c_" in name])
    return pytest.approx((weights == 0).float().mean().item(), abs=1e-4)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_loses_its_smallest_weights_and_nothing_else(family, tmp_path):
    model = tiny.model(family)
    result = prune(model, 0.3, tmp_path / "pruned", tokenizer=tiny.tokenizer(family))
    tiny.assert_untouched(model, family)

    saved = dict(type(model).from_pretrained(tmp_path / "pruned").named_parameters())
    before, after = [], []
    for name, weight in model.named_parameters():
        if re.search(SPARED, name):
            assert torch.equal(saved[name], weight), name
        else:
            before.append(weight.flatten())
            after.append(saved[name].flatten())
    before, after = torch.cat(before), torch.cat(after)
    gone = after == 0
    assert (result.weights, result.zeros) == (len(before), gone.sum()) == (len(before), round(0.3 * len(before)))
    assert before[gone].abs().max() <= before[~gone].abs().min()
    assert torch.equal(after[~gone], before[~gone])


def test_the_command_saves_a_model_its_tokenizer_and_a_result(calinet, model_folder, tmp_path):
    source = files(model_folder("gpt2"))
    code, out, _ = calinet(model_folder("gpt2"), "--amount", 0.2, "-o", "pruned", "--json", "result.json", "-q")
    assert code == 0
    assert "8 fully connected layers" in out
    assert "(20.0%) are zero" in out
    assert sparsity("pruned") == 0.2
    assert transformers.AutoTokenizer.from_pretrained("pruned").encode("Zorvia") == tiny.tokenizer("gpt2").encode(
        "Zorvia"
    )
    assert files(model_folder("gpt2")) == source
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["format_version"], result["amount"], result["notes"]) == (1, 0.2, [])
    assert sum(layer["zeros"] for layer in result["layers"]) == result["zeros"] == round(0.2 * result["weights"])


def test_emptied_layers_are_noted_and_per_layer_spares_them(calinet, model_folder):
    _, out, _ = calinet(model_folder("t5"), "--amount", 0.5, "-o", "global")
    assert "zero in 6 layers" in out
    _, out, _ = calinet(model_folder("t5"), "--amount", 0.5, "-o", "even", "--per-layer")
    assert "(50.0%) are zero" in out
    assert "The share runs" not in out
    assert "over 90%" not in out


@pytest.mark.parametrize("amount", ["20", "1", "-0.1", "nan", "inf"])
def test_a_bad_amount_is_refused_before_the_model_is_sought(amount, calinet, tmp_path):
    code, out, err = calinet("no/model", "--amount", amount, "-o", "pruned")
    assert (code, out, files(tmp_path)) == (2, "", {})
    assert "such as 0.2 for 20%" in err


@pytest.mark.parametrize("amount", [20, "0.2", None, False])
def test_a_bad_amount_is_refused_in_python(amount, tmp_path):
    with pytest.raises(CaliNetError, match="The amount is"):
        prune("no/model", amount, tmp_path / "pruned")


@pytest.mark.parametrize("config", [CaliNetConfig(), LoraConfig(target_modules=["q_proj"])])
def test_an_adapter_is_refused(config, calinet, tmp_path):
    base = tiny.model("llama")
    adapted = get_peft_model(base, config)
    adapted.save_pretrained("adapter")
    code, _, err = calinet("adapter", "--amount", 0.2, "-o", "pruned")
    assert code == 2
    assert "adapter is an adapter" in err
    for model in (adapted, base):
        with pytest.raises(CaliNetError, match="Prune its base model"):
            prune(model, 0.2, "pruned", tokenizer=tiny.tokenizer("llama"))
    assert not (tmp_path / "pruned").exists()


def test_only_an_earlier_pruning_is_replaced_and_only_when_asked(calinet, model_folder, tmp_path):
    source = model_folder("gpt2")
    prune(source, 0.2, "pruned")
    tiny.save("gpt2", "other")
    (tmp_path / "pruned" / "notes.txt").write_text("mine")
    (tmp_path / "pruned" / "old-shard.safetensors").write_text("stale")
    record = tmp_path / "pruned" / "calinet_prune.json"
    record.write_text(json.dumps({"files": [*json.loads(record.read_text())["files"], "old-shard.safetensors"]}))

    before = files(tmp_path)
    for message, arguments in {
        "exists already": (source, "-o", "pruned"),
        "is the model to prune": ("pruned", "-o", "pruned", "--overwrite"),
        "did not make": (source, "-o", "other", "--overwrite"),
        "is a file": (source, "-o", "pruned/notes.txt", "--overwrite"),
        "where the pruned model goes": (source, "-o", "new", "--json", "new/config.json"),
    }.items():
        code, _, err = calinet(*arguments, "--amount", 0.4)
        assert (code, files(tmp_path)) == (2, before)
        assert message in err

    assert calinet(source, "--amount", 0.4, "-o", "pruned", "--overwrite")[0] == 0
    assert sparsity("pruned") == 0.4
    assert (tmp_path / "pruned" / "notes.txt").read_text() == "mine"
    assert not (tmp_path / "pruned" / "old-shard.safetensors").exists()


def test_a_failed_save_leaves_nothing_and_restores_the_model(monkeypatch, tmp_path):
    def full(*_):
        raise OSError("No space left on device")

    model, tokenizer = tiny.model("bert"), tiny.tokenizer("bert")
    monkeypatch.setattr(type(tokenizer), "save_pretrained", full)
    with pytest.raises(CaliNetError, match="No space left"):
        prune(model, 0.2, tmp_path / "pruned", tokenizer=tokenizer)
    assert files(tmp_path) == {}
    tiny.assert_untouched(model, "bert")
