"""Every function that writes a folder keeps other runs out of it, and replaces it in one step."""

import itertools
import os

import kills
import pytest
from peft import PeftModel

import tiny
from calinet_peft import CaliNetError, calibrate, merge, prune
from calinet_peft.models.loading import load

FACT = ("Ax Aoa", "capital", "otter")


@pytest.fixture
def writers(stored_adapter, model_folder):
    """Each writes into a folder, and gives another result in each `turn`."""
    options, dtypes = {"overwrite": True, "progress": False}, ("float32", "bfloat16")

    def save(output, turn):
        model = PeftModel.from_pretrained(tiny.model("llama"), stored_adapter)
        (model.half() if turn else model).save_pretrained(output)

    return {
        "calibrate": lambda output, turn: calibrate(
            model_folder("llama"), [FACT], output=output, recipe="paper", num_slots=2 + turn, **options
        ),
        "merge": lambda output, turn: merge(stored_adapter, output, dtype=dtypes[turn], **options),
        "prune": lambda output, turn: prune(model_folder((tiny.CHAT, "gpt2")[turn]), 0.2, output, **options),
        "save_pretrained": save,
    }


@pytest.mark.skipif(os.name == "nt", reason="needs symbolic links")
@pytest.mark.parametrize("name", ["calibrate", "merge", "prune", "save_pretrained"])
def test_at_every_step_the_folder_opens_as_the_old_result_or_the_new(name, writers, tmp_path):
    output, seen, opened = tmp_path / "out", [], []

    def look():
        seen.append(kills.visible(output))
        if not opened and seen[-1] != seen[0]:
            opened.append(load(output).name)

    writers[name](output, 0)
    old = kills.visible(output)
    with kills.at_every_step(look):
        writers[name](output, 1)
    assert [files for files, _ in itertools.groupby(seen)] == [old, kills.visible(output)]
    assert opened
    assert not list(tmp_path.rglob(".calinet-*"))


@pytest.mark.parametrize(
    ("name", "module"),
    [("calibrate", "api.calibrating"), ("merge", "export.merging"), ("prune", "analysis.pruning.layers")],
)
def test_a_second_run_is_refused_from_before_the_first_reads_its_model(name, module, writers, tmp_path, monkeypatch):
    def second_run(*_, **__):
        monkeypatch.setattr(f"calinet_peft.{module}.load", load)
        writers[name](tmp_path / "out", 1)
        pytest.fail("The second run ended well, and the first will write over it.")

    monkeypatch.setattr("calinet_peft.storage.workspace.SECONDS_FOR_A_RUN", 0)
    monkeypatch.setattr(f"calinet_peft.{module}.load", second_run)
    with pytest.raises(CaliNetError, match="Another run is writing"):
        writers[name](tmp_path / "out", 0)
    assert os.listdir(tmp_path) == ["stored"]
