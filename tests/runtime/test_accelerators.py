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
from calinet_peft.editing.activations import read_states
from calinet_peft.editing.values import teaching
from calinet_peft.facts.template import Prompt
from calinet_peft.models.loading import load
from calinet_peft.runtime import memory
from calinet_peft.runtime.memory import CPU, batch_scale, spare_memory, when_parked
from calinet_peft.scoring import base
from calinet_peft.tuner.ffn import find_ffns

CUDA, GB = torch.device("cuda", 0), 10**9


def have_cards(monkeypatch, free, cards=1, processes=1):
    """Of 80 GB each."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=80 * GB))
    monkeypatch.setattr(memory, "free_memory", lambda device: free * GB)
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
    assert device == "cuda" or (found["uploads"], found["fetched"]) == (1, [0, 0, 1, 0])
    assert found["placed"] == [[f"{device} torch.float32"]] * 2
    for job, kind in jobs.items():
        assert (found[job]["devices"], found[job]["said"]) == ([device], [0, 1]), job
        assert kind in found[job]["kinds"]


@pytest.mark.parametrize(("named", "used"), [("flash_attention_2", "sdpa"), ("a/kernel", "sdpa"), ("eager", "eager")])
def test_no_kernel_is_fetched_for_a_model_that_is_loaded_by_name(named, used, tmp_path):
    config = tiny.save("llama", tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attn_implementation": named}))
    model = load(tmp_path).base
    assert (model.use_kernels, model.config._attn_implementation) == (False, used)


def test_cudnn_attention_is_off_in_a_call_and_on_again_after_it():
    model, seen = tiny.model("gpt2"), set()
    model.register_forward_pre_hook(lambda *_: seen.add(torch.backends.cuda.cudnn_sdp_enabled()))
    assess(model, short_runs.FACTS, tokenizer=tiny.tokenizer("gpt2"), progress=False)
    assert (seen, torch.backends.cuda.cudnn_sdp_enabled()) == ({False}, True)


@pytest.mark.parametrize(
    ("weights", "free", "cards", "processes", "scale"),
    [(135e6, 79, 1, 1, 8), (135e6, 7, 1, 1, 2), (135e6, 4, 1, 1, 1), (7e9, 66, 1, 1, 1), (135e6, 79, 2, 11, 4)],
)
def test_batches_grow_with_a_processs_share_of_the_free_memory(weights, free, cards, processes, scale, monkeypatch):
    have_cards(monkeypatch, free, cards, processes)
    assert (batch_scale(int(weights), CUDA), batch_scale(int(weights), CPU)) == (scale, 1)


@pytest.mark.parametrize("work", ["score", "answer", "read"])
def test_larger_batches_take_fewer_passes_and_give_the_same(work):
    prompts = [Prompt(f"{'a b ' * 20}{number} is ", ".") for number in range(100, 200)]

    def done(scale):
        scorer = tiny.scorer("t5")
        scorer.batch_scale, passes = scale, []
        scorer.model.encoder.register_forward_pre_hook(lambda *_: passes.append(1))
        examples = [scorer.encode(prompt, "a") for prompt in prompts]
        found = {
            "score": lambda: torch.tensor([each.log_probs for each in scorer.score(examples)]),
            "answer": lambda: torch.tensor([len(each.text) for each in scorer.answer(prompts, 2)]),
            "read": lambda: read_states(scorer, find_ffns(scorer.model)[:1], examples, [[3]] * len(examples), call=1),
        }[work]()
        return found, len(passes)

    (expected, many), (found, few) = done(1), done(8)
    torch.testing.assert_close(found, expected, rtol=0.01, atol=0.01)
    assert few <= many / 2


@pytest.mark.parametrize(("free", "processes", "spare"), [(70, 1, 30), (39, 1, 0), (72, 4, 8)])
def test_half_of_a_card_is_kept_for_passes(free, processes, spare, monkeypatch):
    have_cards(monkeypatch, free, processes=processes)
    assert (spare_memory(CUDA), spare_memory(CPU)) == (spare * GB, 0)
    waiting = when_parked(Counter({CUDA: 50 * GB, CPU: GB}))
    assert (waiting[CUDA], waiting[CPU]) == (spare * GB, (51 - spare) * GB)


def test_values_take_larger_batches_unless_their_answers_are_long(monkeypatch):
    short_runs.smallest(monkeypatch, subjects_per_batch=1)
    monkeypatch.setattr(base, "batch_scale", lambda weights, device: 2)
    monkeypatch.setattr(teaching, "SHORT_ANSWER", 8)
    sizes, teach = [], teaching.teach_facts
    monkeypatch.setattr(teaching, "teach_facts", lambda *args: sizes.append(len(args[-1])) or teach(*args))
    objects = {"Zorvia": "Welsh", "Hudd": "otter", "Bex": "one zq two zq three", "Quilla": "four zq five zq six"}
    short_runs.run(facts=[(name, "capital", answer) for name, answer in objects.items()], depth=tiny.DEEP)
    assert sizes == [1, 1, 2]


def test_a_chat_models_answer_is_as_long_as_all_its_objects():
    edit = SimpleNamespace(objects=["Welsh"] * 12)
    scorers = [tiny.scorer(family) for family in (tiny.CHAT, "gpt2")]
    for scorer in scorers:
        scorer.batch_scale = 8
    assert [teaching.value_scale(scorer, edit) for scorer in scorers] == [1, 8]


def test_work_that_was_saved_in_batches_of_another_size_is_done_again(monkeypatch, tmp_path):
    short_runs.smallest(monkeypatch)

    def saved(scale):
        monkeypatch.setattr(base, "batch_scale", lambda weights, device: scale)
        short_runs.interrupted("tokens", output=tmp_path)
        return {file.name: file.stat().st_mtime_ns for file in tmp_path.rglob("*.safetensors")}

    first, again, other = saved(1), saved(1), saved(2)
    assert again == first
    assert {name.split("-")[1] for name, _ in other.items() - first.items()} == {"answers"}
