import json

import pytest
import short_runs


def test_a_run_without_room_stops_and_can_be_forced_in_4_bits(
    calinet, refused, model_folder, facts_file, tmp_path, monkeypatch
):
    pytest.importorskip("bitsandbytes")
    short_runs.smallest(monkeypatch, estimating=True)
    monkeypatch.setattr("calinet_peft.runtime.memory.free_memory", lambda device: 1000)
    command = ("calibrate", model_folder("gpt2"), facts_file, "-o", "fixed")
    refused("--dtype nf4", *command)
    run = calinet(*command, "--dtype", "nf4", "--no-check-memory")
    assert run.code == 0
    assert "Expect training to take at least" in run.err
    assert json.loads((tmp_path / "fixed" / "calibration.json").read_text())["settings"]["quantization"] == "nf4"
