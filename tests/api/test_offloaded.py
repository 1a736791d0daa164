"""Models that `device_map` has spread over memory and disk."""

import pytest
import short_runs
import torch
import transformers
from safetensors.torch import load_file

import tiny
from calinet_peft import CaliNetError, assess

MAPS = {
    "gpt2": {"transformer": "disk", "lm_head": "disk"},
    "bert": {"bert.embeddings": "cpu", "bert.encoder": "disk", "cls": "cpu"},
    "t5": dict.fromkeys(("shared", "lm_head", "encoder", "decoder.embed_tokens"), "cpu")
    | dict.fromkeys(("decoder.block", "decoder.final_layer_norm", "decoder.dropout"), "disk"),
}


def count_offloaded(model):
    return sum(weight.is_meta for weight in model.state_dict().values())


@pytest.mark.parametrize(
    ("family", "options"),
    [("gpt2", {"depth": tiny.DEEP}), ("gpt2", {"recipe": "paper"}), ("bert", {"layers": 0}), ("t5", {})],
)
def test_an_offloaded_model_gets_the_same_adapter_and_stays_offloaded(
    family, options, model_folder, tmp_path, monkeypatch
):
    short_runs.shorten(monkeypatch)
    short_runs.smallest(monkeypatch)
    kind, folder = type(tiny.model(family)), model_folder(family, options.get("depth", tiny.LAYERS))
    model = kind.from_pretrained(folder, device_map=MAPS[family], offload_folder=tmp_path / "offload")
    offloaded = count_offloaded(model)
    assert offloaded

    spread = short_runs.run(family, model, output=tmp_path / "spread", **options)
    whole = short_runs.run(family, kind.from_pretrained(folder), output=tmp_path / "whole", **options)
    assert (spread.after, spread.settings["cached_states"]) == (whole.after, "recipe" in options)
    torch.testing.assert_close(
        *(load_file(tmp_path / name / "adapter_model.safetensors") for name in ("spread", "whole"))
    )
    assert count_offloaded(spread.model) == offloaded


def test_a_model_without_weights_is_refused():
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1))
    with pytest.raises(CaliNetError, match="meta device"):
        assess(model, short_runs.FACTS, tokenizer=tiny.tokenizer("gpt2"))
