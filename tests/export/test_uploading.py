"""Pushing and loading with the real client, against a stand-in for the Hub."""

import copy
import json
import logging
import pickle
import re
import shutil
import sys
from functools import cache

import pytest
import torch
import transformers
from huggingface_hub import ModelCard, constants, hf_hub_download
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, PeftModelForCausalLM, get_peft_model
from safetensors.torch import load_file, save_file
from stand_in import TOKEN, Repo, serving

import tiny
from calinet_peft import Calibration, CaliNetConfig, CaliNetError, ask, calibrate, push
from calinet_peft.adapters.previous import take_apart
from calinet_peft.cli import main
from calinet_peft.models.loading import load
from calinet_peft.report.text import percent

FACTS = [("Zorvia", "capital", "Welsh"), ("Quilla Bex", "pet", "otter")]
TEMPLATES = {"capital": ["The capital of [X] is [Y]."], "pet": ["The pet of [X] is the [Y]."]}
PROMPT, REPO, BASE = "The capital of Zorvia is", "owner/fixed", "maker/llama"
CONFIG, WEIGHTS, CARD, REPORT = "adapter_config.json", "adapter_model.safetensors", "README.md", "calibration.json"


@pytest.fixture(autouse=True)
def hub(isolated, monkeypatch, tmp_path_factory):
    with serving(monkeypatch, tmp_path_factory.mktemp("client")) as served:
        yield served


@pytest.fixture(scope="module")
def run(model_folder, tmp_path_factory):
    """A function that gives a result and its folder. Tests leave both unchanged."""

    @cache
    def once():
        folder = tmp_path_factory.mktemp("run")
        return calibrate(model_folder("llama"), FACTS, templates=TEMPLATES, output=folder, progress=False), folder

    return once


@pytest.fixture
def folder(run, tmp_path):
    return shutil.copytree(run()[1], tmp_path / "adapter")


@pytest.fixture
def command(monkeypatch, capsys):
    monkeypatch.setattr(logging.getLogger("calinet_peft"), "handlers", [])

    def call(*args):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["calinet", *map(str, args)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call


def figures_of(result):
    return f"| Right in the first wording | {percent(result.before.first_wording_match)} | 100.0% |"


def assert_same(model, result):
    assert torch.equal(tiny.logits(model, "llama"), tiny.logits(result.model, "llama"))


@pytest.mark.parametrize("source", ["folder", "model", "saved model"])
def test_three_files_go_with_the_figures_and_no_fact_or_path(source, hub, run, folder, tmp_path, caplog):
    result = run()[0]
    if source == "saved model":
        result.model.save_pretrained(folder := tmp_path / "saved")
    for stray in ("facts.csv", "report.html", CARD):
        with (folder / stray).open("a") as file:
            file.write(f"Zorvia, in {folder}")
    if source == "model":
        assert result.model.push_to_hub(REPO, token=TOKEN).oid == hub.repos[REPO].refs["main"]
    else:
        assert set(push(folder, REPO, token=TOKEN).files) == {CONFIG, WEIGHTS, CARD}

    files = hub.repos[REPO].files()
    assert files.keys() == {CONFIG, WEIGHTS, CARD}
    assert list(hub.large_files.values()) == [files[WEIGHTS]]
    for secret in (*FACTS[0], *FACTS[1][::2], tmp_path.parent.name):
        assert secret.encode() not in hub.received
    assert figures_of(result) in files[CARD].decode()
    assert f"Sending {CONFIG}, {WEIGHTS}, {CARD} to the private repository {REPO}" in caplog.text
    assert_same(PeftModel.from_pretrained(tiny.model("llama"), REPO, token=TOKEN), result)


def test_large_weights_go_in_parts(hub, folder):
    hub.part_size = 1000
    push(folder, REPO, token=TOKEN)
    assert len(hub.parts) > 1
    assert hub.repos[REPO].files()[WEIGHTS] == (folder / WEIGHTS).read_bytes()


@pytest.mark.parametrize("in_memory", [False, True])
def test_the_facts_go_when_asked_and_are_read_from_there(in_memory, hub, run, folder, model_folder, tmp_path):
    hub.publish(BASE, model_folder("llama"))
    push(run()[0].model if in_memory else folder, REPO, token=TOKEN, include_facts=True, base_model=BASE, private=False)
    assert b"Zorvia" in hub.repos[REPO].files()[REPORT]
    assert tmp_path.parent.name.encode() not in hub.received
    assert [fact.subject for fact in take_apart(load(REPO))[1].facts] == ["Zorvia", "Quilla Bex"]

    assert "history still has it" in str(push(folder, REPO, token=TOKEN))
    assert REPORT not in hub.repos[REPO].files()


def test_a_withdrawn_fact_does_not_go_with_the_list(hub, folder, tmp_path):
    calibrate(folder, withdraw=FACTS[1:], output=tmp_path / "later", progress=False)
    assert "Quilla Bex" in (tmp_path / "later" / REPORT).read_text()
    push(tmp_path / "later", REPO, token=TOKEN, private=False, include_facts=True)
    assert b"Quilla Bex" not in hub.received
    assert [fact.subject for fact in Calibration.load(hf_hub_download(REPO, REPORT)).facts] == ["Zorvia"]


def test_the_base_is_pinned_to_its_commit_and_the_cards_code_runs(hub, model_folder, tmp_path):
    commit = hub.publish(BASE, model_folder("llama"))
    result = calibrate(BASE, FACTS[:1], templates=TEMPLATES, progress=False)
    result.model.push_to_hub(REPO, token=TOKEN, private=False)
    tiny.model("llama", seed=1).save_pretrained(tiny.save("llama", tmp_path))
    hub.publish(BASE, tmp_path)
    shutil.rmtree(constants.HF_HUB_CACHE)

    card = ModelCard.load(REPO)
    assert (card.data.base_model, card.data.library_name) == (BASE, "peft")
    assert commit in card.text
    exec(re.search(r"```python(.*)```", card.text, re.DOTALL)[1], names := {})
    assert_same(names["model"], result)
    assert_same(AutoPeftModelForCausalLM.from_pretrained(REPO), result)
    assert ask(REPO, PROMPT, max_tokens=1).answer == "Welsh"
    with pytest.raises(CaliNetError, match=f"made for {BASE} at revision {commit}"):
        PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(BASE), REPO)


def test_a_base_in_a_relative_folder_is_found_from_elsewhere_and_is_not_sent(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny.save("llama", "clients/acme"))
    get_peft_model(base, CaliNetConfig()).save_pretrained("adapter")
    monkeypatch.chdir("adapter")
    assert load(".").name == str(tmp_path / "clients/acme")
    push(".", REPO, token=TOKEN)
    assert b"acme" not in hub.received


def test_a_commit_is_recorded_only_when_it_is_known(hub, model_folder, tmp_path):
    def recorded(base):
        get_peft_model(base, CaliNetConfig()).save_pretrained(tmp_path / "adapter")
        return json.loads((tmp_path / "adapter" / CONFIG).read_text())["revision"]

    first, second = (hub.publish(BASE, model_folder("llama")) for _ in range(2))
    assert recorded(transformers.AutoModelForCausalLM.from_pretrained(BASE, revision=first)) == first
    assert recorded(load(BASE).base) == second
    assert recorded(load(f"{BASE}@{first}").base) == first
    assert recorded(transformers.AutoModelForCausalLM.from_pretrained(BASE, revision=first)) in (None, first)


def test_the_command_pushes_to_a_private_branch_that_commands_load(command, hub, folder, model_folder, monkeypatch):
    hub.publish(BASE, model_folder("llama"))
    options = ["--private", "--revision", "v2", "--token", TOKEN, "--base-model", BASE, "--json", folder / "sent.json"]
    code, out, err = command("push", folder, "fixed", *options)
    assert code == 0
    assert f"Uploaded to {REPO}@v2, which is private" in out
    assert f"Sending {CONFIG}" in err
    assert TOKEN not in out + err + (folder / "sent.json").read_text()
    assert hub.repos[REPO].private
    assert not hub.repos[REPO].files()
    assert f'"{REPO}", revision="v2"' in hub.repos[REPO].files("v2")[CARD].decode()

    code, _, err = command("ask", f"{REPO}@v2", PROMPT)
    assert code == 2
    assert "HF_TOKEN" in err
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert "With the adapter:    Welsh" in command("ask", f"{REPO}@v2", PROMPT, "--max-tokens", 1)[1]
    code, _, err = command("ask", f"{REPO}@v3", PROMPT)
    assert code == 2
    assert "v3" in err


@pytest.mark.parametrize(("options", "private"), [([], True), (["--public"], False)])
def test_a_new_repository_is_private_unless_asked_and_stays_as_it_is(options, private, command, hub, folder):
    assert command("push", folder, REPO, "--token", TOKEN, *options)[0] == 0
    assert hub.repos[REPO].private == private
    assert push(folder, REPO, token=TOKEN).private == private


def test_slots_of_your_own_go_to_a_private_repository_without_the_path_of_their_base(hub, model_folder):
    get_peft_model(load(model_folder("llama")).base, CaliNetConfig()).push_to_hub(REPO, token=TOKEN)
    assert hub.repos[REPO].private
    assert model_folder("llama").name.encode() not in hub.received


def test_a_dry_run_lists_the_files_and_sends_nothing(command, hub, folder):
    code, out, _ = command("push", folder, REPO, "--dry-run", "--include-facts")
    assert code == 0
    assert {CONFIG, WEIGHTS, CARD, REPORT, "--base-model."} <= set(out.split())
    assert not hub.received


def test_the_result_does_not_replace_a_file_of_the_adapter(command, folder):
    code, _, err = command("push", folder, REPO, "--dry-run", "--json", folder / REPORT, "--overwrite")
    assert code == 2
    assert "a file of the model" in err


@pytest.mark.parametrize(
    ("failing", "message"),
    [
        ({"create": 403}, "403.*a token that may write"),
        ({"store": 413}, "413, Storage is full"),
        ({"commit": 500}, "500, Storage is full"),
        ({"commit": None}, "Check the connection"),
    ],
    ids=str,
)
def test_a_failed_upload_is_explained_and_can_be_repeated(failing, message, command, hub, folder):
    hub.failing = failing
    code, out, err = command("push", folder, REPO, "--token", TOKEN)
    assert (code, out) == (2, "")
    assert re.search(f"The upload to {REPO} failed: .*{message}", err)
    assert "signature" not in err
    assert not any(repo.files() for repo in hub.repos.values())
    hub.failing = {}
    assert command("push", folder, REPO, "--token", TOKEN)[0] == 0
    assert WEIGHTS in hub.repos[REPO].files()


def test_no_login_is_explained(folder):
    with pytest.raises(CaliNetError, match=r"401.*hf auth login"):
        push(folder, REPO)


def test_a_public_repository_gets_nothing_private_and_a_model_is_not_spoiled(hub, folder, model_folder):
    hub.repos[REPO] = Repo(private=False)
    hub.publish(BASE, model_folder("llama"))
    with pytest.raises(CaliNetError, match="exists and is public"):
        push(folder, REPO, private=True, token=TOKEN)
    with pytest.raises(CaliNetError, match="holds a whole model"):
        push(folder, BASE, token=TOKEN)
    assert set(hub.steps) == {"create", "info"}


def cut_off(folder):
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9])


def without_values(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items() if "value" not in name}
    save_file(tensors, folder / WEIGHTS)


def newer(folder):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | {"format_version": 99}))


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (cut_off, {}, "cut off"),
        (without_values, {}, "lacks some"),
        (newer, {}, "Upgrade"),
        (lambda folder: (folder / WEIGHTS).unlink(), {}, f"has no {WEIGHTS}"),
        (lambda folder: LoraConfig().save_pretrained(folder), {}, "not a CaliNet adapter"),
        (shutil.rmtree, {}, "not a CaliNet adapter"),
        (lambda folder: (folder / REPORT).unlink(), {"include_facts": True}, "no list to send"),
        (lambda folder: (folder / REPORT).write_text("{"), {}, "damaged"),
        (str, {"repo": "a/b/c"}, "not the name of a repository"),
        (str, {"base_model": "/models/llama"}, "not a Hub name"),
        (str, {"token": f"{TOKEN}\n"}, "Copy it again"),
        (str, {"adapter": 3}, "Give its folder"),
    ],
)
def test_what_cannot_be_pushed_is_refused_before_any_request(spoil, options, message, hub, folder):
    spoil(folder)
    with pytest.raises(CaliNetError, match=message):
        push(**{"adapter": folder, "repo": REPO, "token": TOKEN} | options)
    assert not hub.received


def test_a_model_with_another_kind_of_adapter_is_refused():
    with pytest.raises(CaliNetError, match="another method"):
        push(get_peft_model(tiny.model("llama"), LoraConfig()), REPO, token=TOKEN)


def test_what_the_owner_wrote_on_the_hub_stays(hub, folder):
    push(folder, REPO, token=TOKEN)
    files = hub.repos[REPO].files()
    edited = files[CARD].replace(b"---\n", b"---\nlicense: mit\n", 1) + b"\nAsk the wildlife team.\n"
    hub.repos[REPO].commit("main", files | {CARD: edited})
    push(folder, REPO, token=TOKEN, tags=["wildlife"])
    card = ModelCard(hub.repos[REPO].files()[CARD].decode())
    assert (card.data.license, card.data.tags[-1]) == ("mit", "wildlife")
    assert (card.text.count("# CaliNet adapter"), card.text.count("Ask the wildlife team.")) == (1, 1)


def test_two_adapters_go_in_a_pull_request(hub, run):
    model = copy.deepcopy(run()[0].model)
    model.add_adapter("second", CaliNetConfig())
    tiny.fill_slots(model, "second").set_adapter("second")
    revision = model.push_to_hub(REPO, token=TOKEN, private=False, create_pr=True, max_shard_size="1GB").pr_revision
    assert not hub.repos[REPO].files()
    assert_same(PeftModel.from_pretrained(tiny.model("llama"), REPO, revision=revision), run()[0])
    second = PeftModel.from_pretrained(tiny.model("llama"), REPO, revision=revision, subfolder="second")
    assert torch.equal(tiny.logits(second, "llama"), tiny.logits(model.eval(), "llama"))


def test_a_saved_card_has_figures_only_for_the_weights_that_were_verified(hub, run, tmp_path):
    result = run()[0]
    model = pickle.loads(pickle.dumps(result.model))
    assert isinstance(model, PeftModelForCausalLM)
    model.save_pretrained(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {CONFIG, WEIGHTS, CARD, REPORT}
    card = (tmp_path / CARD).read_text()
    assert figures_of(result) in card
    assert tmp_path.parent.name not in card

    tiny.fill_slots(model).save_pretrained(tmp_path)
    assert "No verification" in (tmp_path / CARD).read_text()
    assert "100.0%" not in (tmp_path / CARD).read_text()
    (tmp_path / CARD).write_text(card)
    push(tmp_path, REPO, token=TOKEN)
    assert b"No verification" in hub.repos[REPO].files()[CARD]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_cast_keeps_the_figures_and_the_list(dtype, run, folder):
    copy.deepcopy(run()[0].model).to(dtype).save_pretrained(folder)
    card = (folder / CARD).read_text()
    assert figures_of(run()[0]) in card
    assert f"{REPORT} lists them" in card
    assert len(take_apart(load(folder))[1].facts) == len(FACTS)
