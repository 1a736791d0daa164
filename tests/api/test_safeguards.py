"""What a run refuses, and what it leaves behind when it fails."""

import peft
import pytest
import torch

import tiny
from calinet_peft import CaliNetError, assess, calibrate
from calinet_peft.api import calibrating

FACT = {"subject": "Zorvia", "relation": "capital", "object": "Welsh"}
OPTIONS = {"progress": False, "templates": {"capital": ["The capital of [X] is [Y]."]}}


def run(function, model, **options):
    return function(model, [FACT], tokenizer=tiny.tokenizer("bert"), **OPTIONS, **options)


def test_a_failure_at_the_last_move_takes_the_adapter_off_again(tmp_path, monkeypatch):
    output, model = tmp_path / "fixed", tiny.model("bert")

    def someone_else_writes_there(*_):
        output.mkdir()
        (output / "notes.txt").write_text("mine")

    monkeypatch.setattr(calibrating, "write_card", someone_else_writes_there)
    with pytest.raises(CaliNetError, match="exists already"):
        run(calibrate, model, output=output)
    tiny.assert_untouched(model, "bert")
    assert [path.name for path in output.iterdir()] == ["notes.txt"]
    assert {path.name for path in tmp_path.iterdir()} == {"fixed", ".calinet-unfinished-fixed"}


@pytest.mark.parametrize("name", ["config.json", "README.md"])
def test_a_model_or_project_folder_is_never_written_into(name, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(CaliNetError, match="Choose another folder"):
        run(calibrate, tiny.model("bert"), output=tmp_path, overwrite=True)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "mine")]


def test_a_fact_cannot_be_both_kept_and_changed():
    with pytest.raises(CaliNetError, match=r"keeps Zorvia / P36 / Rome, but .* teaches Welsh"):
        run(calibrate, tiny.model("bert"), keep=[("Zorvia", "P36", "Rome")])


def test_a_fact_that_is_also_kept_is_still_learned():
    assert run(calibrate, tiny.model("bert"), keep=[FACT]).after.first_wording_match == 1


def test_damaged_weights_are_not_taken_for_knowledge():
    model = tiny.model("bert")
    with torch.no_grad():
        model.bert.encoder.layer[0].output.dense.weight[0, 0] = torch.nan
    with pytest.raises(CaliNetError, match="not finite"):
        run(assess, model)


def test_a_model_that_another_library_quantised_is_refused_before_training():
    model = tiny.model("bert")
    model.is_quantized = True  # as transformers marks one
    with pytest.raises(CaliNetError, match="not by bitsandbytes"):
        run(calibrate, model)


def test_a_prompt_adapter_is_refused_and_not_ignored():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(CaliNetError, match="Prompt and prefix adapters"):
        assess(peft.get_peft_model(tiny.model("gpt2"), config), [FACT], tokenizer=tiny.tokenizer("gpt2"))
