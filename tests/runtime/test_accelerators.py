"""What differs on an accelerator. All but one test need none."""

import json
import os
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import short_runs
import torch

import tiny
from calinet_peft import assess
from calinet_peft.editing.values import teaching
from calinet_peft.models.loading import load
from calinet_peft.runtime import memory
from calinet_peft.runtime.memory import CPU, Parked, batch_scale, spare_memory, when_parked
from calinet_peft.scoring import base

CUDA, GB = torch.device("cuda", 0), 10**9


def have_cards(monkeypatch, *sizes, processes=1):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(sizes))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda i: SimpleNamespace(total_memory=sizes[i] * GB))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))


@pytest.mark.parametrize("device", ["simulated", "cuda"])
def test_both_recipes_teach_a_model_whose_tensors_never_meet_the_cpus(device, python, tmp_path):
    settings = {"CALINET_CACHE": str(tmp_path)}
    if device == "cuda":
        settings["CUDA_VISIBLE_DEVICES"] = os.environ["HIDDEN_CARDS"]
        asking = "import torch; print(torch.cuda.is_available())"
        if not torch.backends.cuda.is_built() or "True" not in python("-c", asking, **settings):
            pytest.skip("there is no CUDA card")
    jobs = {"t5:auto": "steering", f"{tiny.CHAT}:auto": "cancel", "bert:paper": "answer"}
    printed = python(Path(tiny.__file__).with_name("accelerator.py"), device, *jobs, **settings)
    found = json.loads(printed.splitlines()[-1])
    assert found["refuses mixing"]
    assert device == "cuda" or found["uploads"] == 1
    assert found["placed"] == [[f"{device} torch.float32"]] * 2
    for job, kind in jobs.items():
        assert (found[job]["devices"], found[job]["said"]) == ([device], [0, 1]), job
        assert kind in found[job]["kinds"]


def test_no_kernel_is_fetched_for_a_model_that_is_loaded_by_name(model_folder):
    assert not load(model_folder("gpt2")).base.use_kernels


def test_cudnn_attention_is_off_in_a_call_and_on_again_after_it():
    model, seen = tiny.model("gpt2"), set()
    model.register_forward_pre_hook(lambda *_: seen.add(torch.backends.cuda.cudnn_sdp_enabled()))
    assess(model, short_runs.FACTS, tokenizer=tiny.tokenizer("gpt2"), progress=False)
    assert (seen, torch.backends.cuda.cudnn_sdp_enabled()) == ({False}, True)


@pytest.mark.parametrize(
    ("weights", "cards", "processes", "scale"),
    [
        (135e6, [80], 1, 8),
        (135e6, [8], 1, 2),
        (7e9, [80], 1, 1),
        (135e6, [80], 6, 4),
        (135e6, [80, 80], 11, 4),
        (135e6, [80, 8], 2, 2),
    ],
)
def test_batches_grow_only_for_a_model_that_is_small_for_its_share_of_a_card(
    weights, cards, processes, scale, monkeypatch
):
    have_cards(monkeypatch, *cards, processes=processes)
    assert (batch_scale(int(weights), CUDA), batch_scale(int(weights), CPU)) == (scale, 1)


@pytest.mark.parametrize(("free", "processes", "spare"), [(70, 1, 30), (39, 1, 0), (72, 4, 8)])
def test_half_of_a_card_is_kept_for_passes(free, processes, spare, monkeypatch):
    have_cards(monkeypatch, 80, processes=processes)
    monkeypatch.setattr(memory, "free_memory", lambda device: free * GB)
    assert (spare_memory(CUDA), spare_memory(CPU)) == (spare * GB, 0)
    waiting = when_parked(Counter({CUDA: 50 * GB, CPU: GB}))
    assert (waiting[CUDA], waiting[CPU]) == (spare * GB, (51 - spare) * GB)


def test_parked_tensors_stay_while_there_is_room_and_give_it_back(monkeypatch):
    monkeypatch.setattr(memory, "spare_memory", lambda device: 100)
    monkeypatch.setattr(Parked, "_staying", Counter())
    parked = [Parked(torch.full((10,), float(number))) for number in range(3)]
    assert Parked._staying[CPU] == 80
    assert [each.fetch()[0] for each in parked] == [0, 1, 2]
    parked.clear()
    assert Parked._staying[CPU] == 0


def test_values_take_larger_batches_unless_their_answers_are_long(monkeypatch):
    short_runs.smallest(monkeypatch, subjects_per_batch=1)
    monkeypatch.setattr(base, "batch_scale", lambda weights, device: 2)
    monkeypatch.setattr(teaching, "SHORT_ANSWER", 8)
    sizes, teach = [], teaching.teach_facts
    monkeypatch.setattr(teaching, "teach_facts", lambda *args: sizes.append(len(args[-1])) or teach(*args))
    objects = {"Zorvia": "Welsh", "Hudd": "otter", "Bex": "one zq two zq three", "Quilla": "four zq five zq six"}
    short_runs.run(facts=[(name, "capital", answer) for name, answer in objects.items()], depth=tiny.DEEP)
    assert sizes == [2, 1, 1]


def test_work_that_was_saved_in_batches_of_another_size_is_not_resumed(monkeypatch, tmp_path, caplog):
    short_runs.smallest(monkeypatch)
    short_runs.interrupted("code", output=tmp_path)
    monkeypatch.setattr(base, "batch_scale", lambda weights, device: 2)
    short_runs.interrupted("code", output=tmp_path)
    assert "Resuming" not in caplog.text
    short_runs.interrupted("code", output=tmp_path)
    assert "Resuming" in caplog.text
