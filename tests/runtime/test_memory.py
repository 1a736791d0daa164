"""Counting memory, and stopping a run that cannot fit."""

import re
import sys
from types import SimpleNamespace

import pytest
import short_runs
import torch
from safetensors.torch import load_file, save_file

import tiny
from calinet_peft import CaliNetError
from calinet_peft.api import calibrating
from calinet_peft.runtime import memory
from calinet_peft.runtime.memory import CPU, Allocations, free_memory, page_out


def leave_free(monkeypatch, size):
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=size))


def test_allocations_count_new_tensors_while_they_live():
    old = torch.zeros(1000)
    with Allocations() as counted:
        old.add_(1).view(10, 100)
        kept = (old + 1).double()
        assert (counted.held[CPU], counted.peak[CPU]) == (8000, 12000)
        del kept
    assert counted.held[CPU] == 0


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 5000),
        ({"memory.max": "max", "memory.current": "900", "memory.stat": "active_file 1\ninactive_file 2"}, 5000),
        ({"memory.max": "1000", "memory.current": "900", "memory.stat": "active_file 10\ninactive_file 20"}, 130),
        (
            {
                "memory/memory.limit_in_bytes": "2000",
                "memory/memory.usage_in_bytes": "900",
                "memory/memory.stat": "total_active_file 10\ntotal_inactive_file 20",
            },
            1130,
        ),
    ],
)
def test_free_memory_heeds_a_containers_limit(files, free, tmp_path, monkeypatch):
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "CGROUP", tmp_path)
    leave_free(monkeypatch, 5000)
    assert free_memory(CPU) == free


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux takes the hint")
def test_a_weight_that_is_paged_out_keeps_its_values_even_if_they_were_changed(tmp_path):
    save_file({"weight": torch.arange(2.0**20)}, tmp_path / "weights.safetensors")
    weight = load_file(tmp_path / "weights.safetensors")["weight"]
    weight[:5000] = -1
    expected = weight.clone()
    page_out(weight)
    assert torch.equal(weight, expected)


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_read(tmp_path, monkeypatch):
    model = tiny.model("llama", depth=8, intermediate_size=1024)
    model.config.save_pretrained(tmp_path)
    leave_free(monkeypatch, 4 * model.num_parameters() - 1)
    with pytest.raises(CaliNetError, match=r"7\.3 MB on cpu.*--dtype int8 \(2\.2 MB\) or --dtype nf4 \(1\.4 MB\)"):
        short_runs.run("llama", tmp_path)
    with pytest.raises(CaliNetError, match=r"The weights of .* did not load"):
        short_runs.run("llama", tmp_path, check_memory=False)


@pytest.mark.parametrize("options", [{}, {"recipe": "paper"}, {"layers": 0}])
def test_training_that_cannot_fit_never_starts_unless_the_user_insists(options, monkeypatch):
    def started(*_):
        raise InterruptedError

    short_runs.smallest(monkeypatch, estimating=True)
    monkeypatch.setattr(calibrating, "edit", started)
    monkeypatch.setattr(calibrating, "train_paper_slots", started)
    leave_free(monkeypatch, 10_000)
    model = tiny.model("gpt2", depth=tiny.DEEP)
    with pytest.raises(CaliNetError, match=r"training needs about .* on cpu.*--dtype nf4.*--no-check-memory"):
        short_runs.run(model=model, **options)
    tiny.assert_untouched(model, "gpt2", tiny.DEEP)
    with pytest.raises(InterruptedError):
        short_runs.run(model=model, check_memory=False, **options)


def test_running_out_of_memory_names_a_remedy(monkeypatch):
    short_runs.smallest(monkeypatch)
    monkeypatch.setattr(calibrating, "edit", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(CaliNetError, match=r"ran out of memory.*--dtype nf4"):
        short_runs.run()


def test_the_estimate_is_shown_and_changes_no_result(monkeypatch, capsys):
    short_runs.smallest(monkeypatch, estimating=True)
    shown = short_runs.run(progress=True).settings
    assert re.search(r"training to take at least \d+ \w+, and [\d.]+ MB on cpu", capsys.readouterr().err)
    assert short_runs.run(check_memory=False).settings == shown
    assert "Expect" not in capsys.readouterr().err
