import csv
import gc
import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import huggingface_hub
import hypothesis
import pytest
import torch

import tiny
from calinet_peft.editing import config as editing

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
hypothesis.settings.load_profile("seeded")

FULL = editing.DEFAULT


def pytest_configure(config):
    """A test run has one cache folder of its own, which its workers and their subprocesses inherit.

    It sees no GPU, on which runs do not repeat. test_accelerators.py gives the cards back to one process.
    """
    if not hasattr(config, "workerinput"):
        os.environ["HIDDEN_CARDS"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.environ["CALINET_CACHE"] = folder = tempfile.mkdtemp(prefix="calinet-cache-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_collection_modifyitems(items):
    """Real checkpoints take minutes each, so they start first. The first takes about as long as the others together.

    Each of two workers starts with one half of the list, and takes over from the other when it runs out.
    """
    real = [item for item in items if item.get_closest_marker("checkpoint")]
    rest, half = [item for item in items if item not in real], max(0, len(items) // 2 - 1)
    items[:] = [*real[:1], *rest[:half], *real[1:], *rest[half:]]


def pytest_collection_finish():
    gc.freeze()  # every full collection would go through all of torch's and transformers' objects


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Tiny models are edited with few prompts and steps. This is a hook, so that it precedes fixtures of any scope."""
    editing.DEFAULT = FULL if item.get_closest_marker("checkpoint") else tiny.EDITING


@pytest.fixture(autouse=True)
def isolated(request, monkeypatch):
    """Tests on tiny models use no network, and compute alike on any processor: in float32."""
    torch.set_num_threads(1)  # each core has a worker of its own
    if not request.node.get_closest_marker("checkpoint"):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr("calinet_peft.runtime.hardware.bf16_is_fast", lambda device: False)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A function from a family to the folder of its saved model, which tests share and must leave unchanged."""
    return cache(lambda family, depth=tiny.LAYERS: tiny.save(family, tmp_path_factory.mktemp(family), depth))


@pytest.fixture(scope="session")
def facts_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("facts") / "facts.csv"
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(tiny.FACTS[0]))
        writer.writeheader()
        writer.writerows(tiny.FACTS)
    return path


@pytest.fixture
def stored_adapter(model_folder, tmp_path):
    """The folder of a calibrated adapter with three facts, on the tiny Llama. It takes no training."""
    folder = shutil.copytree(Path(__file__).parent / "stored" / "version-3", tmp_path / "stored")
    (folder / "expected.jsonl").unlink()
    config = json.loads((folder / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = str(model_folder("llama"))
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def python(tmp_path):
    """Run a fresh interpreter outside the checkout, and return what it printed. It must succeed."""

    def run(*args, **environment):
        done = subprocess.run(
            [sys.executable, *map(str, args)],
            cwd=tmp_path,
            env=os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"} | environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
