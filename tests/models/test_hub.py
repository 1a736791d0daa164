"""Loading from a Hub that fails, or that has no safetensors. The real client talks to a stand-in."""

import shutil

import pytest
import torch
from huggingface_hub import constants, snapshot_download
from stand_in import TOKEN, serving

import tiny
from calinet_peft import CaliNetError, calibrate, push
from calinet_peft.adapters.previous import take_apart
from calinet_peft.analysis.explain.entities import Labeller
from calinet_peft.models.loading import load

BASE, REPO, REPORT = "maker/llama", "owner/fixed", "calibration.json"
CAUSES = {503: "answered 503", 429: "answered 429", None: "disconnected"}


@pytest.fixture(autouse=True)
def hub(isolated, monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "client") as served:
        yield served


@pytest.mark.parametrize("status", CAUSES)
def test_a_list_that_the_hub_fails_to_give_is_not_taken_for_absent(status, hub, stored_adapter):
    hub.publish(REPO, stored_adapter)
    hub.failing = {REPORT: status}
    with pytest.raises(CaliNetError, match=f"{REPORT} could not be fetched from {REPO}: .*{CAUSES[status]}"):
        calibrate(REPO, tiny.FACTS[:1], recipe="paper", progress=False)
    with pytest.raises(CaliNetError, match=CAUSES[status]):
        push(REPO, "owner/copy", token=TOKEN)


@pytest.mark.parametrize("status", CAUSES)
def test_a_hub_that_is_down_is_not_taken_for_a_wrong_name(status, hub, model_folder):
    hub.publish(BASE, model_folder("llama"))
    hub.failing = dict.fromkeys(["info", "tree", "resolve"], status)
    with pytest.raises(CaliNetError, match=f"{BASE} could not be looked up: .*{CAUSES[status]}.*Try again"):
        load(BASE)


@pytest.mark.parametrize(
    "file", ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "chat_template.jinja"]
)
def test_a_model_does_not_load_without_a_file_that_it_has(file, hub, model_folder):
    hub.publish(BASE, model_folder(tiny.CHAT))
    hub.failing = {file: 503}
    with pytest.raises(CaliNetError, match=f"{file} could not be fetched from {BASE}: the Hub answered 503"):
        load(BASE)


@pytest.mark.parametrize("status", [403, 404])
def test_a_mirror_may_say_in_its_own_way_that_a_file_is_absent(status, hub, model_folder):
    hub.publish(BASE, model_folder("llama"))
    hub.failing = dict.fromkeys(["adapter_config.json", "vocab.txt"], status)
    assert load(BASE).adapted is None


@pytest.mark.parametrize("offline", [False, True])
@pytest.mark.parametrize("download", [lambda name: take_apart(load(name)), snapshot_download], ids=["used", "whole"])
def test_what_was_downloaded_loads_without_the_hub(download, offline, hub, stored_adapter, monkeypatch):
    (stored_adapter / REPORT).unlink()
    hub.publish(REPO, stored_adapter)
    download(REPO)
    hub.failing = dict.fromkeys(["info", "tree", "resolve"], 429)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    assert "came without its" in take_apart(load(REPO))[1].notes[0]


def test_offline_an_adapter_runs_without_its_list_and_is_not_changed_without_it(hub, stored_adapter, monkeypatch):
    hub.publish(REPO, stored_adapter)
    load(REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    loaded = load(REPO)
    with pytest.raises(CaliNetError, match="offline mode is on"):
        take_apart(loaded)


def test_a_pull_request_loads_when_it_is_named(hub, model_folder):
    hub.publish(BASE, model_folder("llama"))
    hub.repos[BASE].commit("refs/pr/1", hub.repos[BASE].files())
    hub.repos[BASE].commit("main", {})
    tiny.assert_untouched(load(f"{BASE}@refs/pr/1").base, "llama")


def test_the_list_is_that_of_the_commit_that_was_loaded(hub, stored_adapter):
    hub.publish(REPO, stored_adapter)
    loaded = load(REPO)
    (stored_adapter / REPORT).unlink()
    hub.publish(REPO, stored_adapter)
    assert len(take_apart(loaded)[1].facts) == 3


@pytest.mark.parametrize("pull_request", [False, True])
@pytest.mark.parametrize("loader", [load, lambda name: Labeller(name, torch.device("cpu"))], ids=["model", "NER"])
def test_pickled_weights_start_no_conversion_and_no_pull_request_is_read(
    loader, pull_request, hub, model_folder, tmp_path
):
    folder = shutil.copytree(model_folder("bert"), tmp_path / "pickled")
    converted = {"model.safetensors": (folder / "model.safetensors").read_bytes()}
    (folder / "model.safetensors").unlink()
    torch.save(tiny.model("bert").state_dict(), folder / "pytorch_model.bin")
    hub.publish(BASE, folder)
    if pull_request:
        hub.repos[BASE].commit("refs/pr/1", hub.repos[BASE].files() | converted)
    with pytest.raises(CaliNetError, match=r"did not load.*in safetensors"):
        loader(BASE)
    assert set(hub.steps) <= {"info", "tree", "resolve"}
