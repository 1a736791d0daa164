"""Run some jobs on a device, and print what came of them: accelerator.py DEVICE FAMILY:RECIPE..."""

import json
import sys
from importlib import import_module
from tempfile import TemporaryDirectory

import pytest
import short_runs
import torch
from peft import PeftModel, get_peft_model

import tiny
from calinet_peft import CaliNetConfig
from calinet_peft.editing import config, slots
from calinet_peft.runtime import memory
from calinet_peft.scoring import base
from calinet_peft.tuner.ffn import find_ffns


def refuses_mixing(device):
    try:
        torch.ones(2, device=device) + torch.ones(2)
    except RuntimeError as error:
        return "two devices" in str(error)
    return False


def uploads_in_three_passes(simulated):
    """How often the values of running slots are copied to the device."""
    model = tiny.model("gpt2").to(simulated.DEVICE)
    ffn, keys = find_ffns(model)[0], torch.ones(3, tiny.WIDTH + 1)
    group = slots.Group(ffn.name, "key", slots.steps(ffn, keys, (0, 1), keys[0], keys[:, 1:]))
    with slots.running([group], [ffn], lambda _: torch.relu):
        for _ in range(3):
            model(tiny.inputs("gpt2")["input_ids"].to(simulated.DEVICE))
    return simulated.uploads[tuple(group.weights[slots.VALUES].shape)]


def fetched_from_the_cpu(simulated):
    """For three tensors of which two fit the spare memory, and for another once those have gone."""

    def fetched(parked):
        before = simulated.uploads[(7,)]
        assert parked.fetch().tolist() == [1] * 7
        return simulated.uploads[(7,)] - before

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(memory, "spare_memory", lambda device: 60)
        ones = torch.ones(7).to(simulated.DEVICE)
        first = list(map(fetched, [memory.Parked(ones) for _ in range(3)]))
        return [*first, fetched(memory.Parked(ones))]


def placed_sparingly(family, device):
    """Where slots end up, and in what dtype, if they are read on the CPU for a half-precision model on the device."""
    with TemporaryDirectory() as folder:
        get_peft_model(tiny.model(family), CaliNetConfig(num_slots=4)).save_pretrained(folder)
        base = tiny.model(family).bfloat16().to(device)
        model = PeftModel.from_pretrained(base, folder, low_cpu_mem_usage=True, torch_device="cpu", check_base=False)
    return sorted({f"{each.device.type} {each.dtype}" for name, each in model.named_parameters() if "calinet" in name})


def outcome(family, recipe, device):
    result = short_runs.run(family, tiny.model(family, depth=tiny.DEEP).to(device), recipe=recipe)
    return {
        "devices": sorted({weight.device.type for weight in result.model.parameters()}),
        "kinds": sorted(short_runs.kinds(result)),
        "said": [result.before.first_wording_match, result.after.first_wording_match],
    }


if __name__ == "__main__":
    config.DEFAULT, (device, *jobs), found = tiny.EDITING, sys.argv[1:], {}
    short_runs.smallest(pytest.MonkeyPatch(), estimating=True, paper_fewest_steps=60)
    if device == "simulated":
        simulated = import_module("simulated")
        found = {"uploads": uploads_in_three_passes(simulated), "fetched": fetched_from_the_cpu(simulated)}
        memory.spare_memory, base.batch_scale = lambda device: 10**5, lambda weights, device: 2  # as on a small card
    found["refuses mixing"] = refuses_mixing(device)
    found["placed"] = [placed_sparingly(family, device) for family in ("gpt2", "bert")]
    print(json.dumps(found | {job: outcome(*job.split(":"), device) for job in jobs}))
