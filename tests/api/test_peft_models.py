"""The list of facts goes wherever an adapter is saved, and by no `push_to_hub`."""

import json
import os

import kills
import peft
import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM, PeftModel, get_peft_model
from stand_in import TOKEN, Repo, serving

import tiny
from calinet_peft import Calibration, CaliNetConfig, CaliNetError, calibrate
from calinet_peft.adapters.previous import take_apart
from calinet_peft.models.loading import load

REPORT, REPO = "calibration.json", "owner/fixed"
SUBJECTS = ["Zorvia", "Quilla Bex", "Hudd United"]


def subjects_in(adapter):
    return [fact.subject for fact in take_apart(load(adapter, tiny.tokenizer("llama")))[1].facts]


def loaded(folder, *args, **options):
    return PeftModel.from_pretrained(tiny.model("llama"), folder, *args, **options)


@pytest.fixture
def hub(isolated, monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "client") as served:
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield served


@pytest.mark.parametrize("family", ["t5", "bart", "bert"])
def test_a_saved_result_has_the_files_of_its_output_and_so_has_a_copy_of_that(family, model_folder, tmp_path):
    result = calibrate(model_folder(family), tiny.FACTS[1:2], output=tmp_path / "out", recipe="paper", progress=False)
    result.model.save_pretrained(tmp_path / "saved")
    PeftModel.from_pretrained(load(model_folder(family)).base, tmp_path / "saved").save_pretrained(tmp_path / "again")
    assert kills.visible(tmp_path / "out") == kills.visible(tmp_path / "saved") == kills.visible(tmp_path / "again")


@pytest.mark.parametrize(
    "way",
    [
        loaded,
        lambda folder: loaded(folder, config=CaliNetConfig.from_pretrained(folder), low_cpu_mem_usage=True),
        lambda folder: loaded(folder.parent, subfolder=folder.name).bfloat16(),
        lambda folder: AutoPeftModelForCausalLM.from_pretrained(str(folder)),
    ],
    ids=["plain", "given config", "subfolder and cast", "auto"],
)
def test_the_list_follows_every_loader_of_peft(way, stored_adapter, tmp_path):
    model = way(stored_adapter)
    (stored_adapter / REPORT).unlink()
    model.save_pretrained(tmp_path / "again")
    assert subjects_in(model) == subjects_in(tmp_path / "again") == SUBJECTS


def test_a_fact_is_withdrawn_from_a_saved_copy(stored_adapter, tmp_path):
    loaded(stored_adapter).save_pretrained(tmp_path / "again")
    result = calibrate(tmp_path / "again", withdraw=[("Zorvia", "capital", "Welsh")], recipe="paper", progress=False)
    assert [fact.subject for fact in result.facts] == SUBJECTS[1:]


def test_each_adapter_of_a_model_has_its_own_list(stored_adapter, tmp_path):
    model = get_peft_model(tiny.model("llama"), CaliNetConfig())
    model.load_adapter(stored_adapter, "facts")
    model.save_pretrained(tmp_path / "both")
    assert list((tmp_path / "both").rglob(REPORT)) == [tmp_path / "both" / "facts" / REPORT]
    assert subjects_in(tmp_path / "both" / "facts") == SUBJECTS


def test_other_weights_get_no_list(stored_adapter, tmp_path):
    other = tiny.fill_slots(loaded(stored_adapter))
    other.save_pretrained(tmp_path / "trained")
    loaded(stored_adapter).save_pretrained(tmp_path / "given", state_dict=other.state_dict())
    assert list(tmp_path.rglob(REPORT)) == [stored_adapter / REPORT]


def test_a_damaged_list_stops_a_save_and_no_inference(stored_adapter, tmp_path):
    expected = tiny.logits(loaded(stored_adapter), "llama")
    (stored_adapter / REPORT).write_text("{")
    model = loaded(stored_adapter)
    assert torch.equal(tiny.logits(model, "llama"), expected)
    with pytest.raises(CaliNetError, match=r"calibration\.json is damaged"):
        model.save_pretrained(tmp_path / "again")
    assert os.listdir(tmp_path) == ["stored"]


def test_pickled_weights_are_not_hidden_by_older_ones(stored_adapter):
    model = tiny.fill_slots(loaded(stored_adapter))
    model.save_pretrained(stored_adapter, safe_serialization=False)
    assert torch.equal(tiny.logits(loaded(stored_adapter), "llama"), tiny.logits(model, "llama"))


def test_a_list_on_the_hub_comes_along_or_its_absence_is_explained(hub, stored_adapter, tmp_path):
    hub.publish(REPO, stored_adapter)
    hub.failing = {REPORT: 503}
    with pytest.raises(CaliNetError, match=r"loaded again.*503"):
        loaded(REPO).save_pretrained(tmp_path / "again")
    hub.failing = {}
    loaded(REPO).save_pretrained(tmp_path / "again")
    assert [fact.subject for fact in Calibration.load(tmp_path / "again").facts] == SUBJECTS


def trainer(model, folder, **options):
    arguments = transformers.TrainingArguments(folder, hub_model_id=REPO, use_cpu=True, **options)
    return transformers.Trainer(model, arguments)


def saved_and_then_pushed(model, folder, private):
    (made := trainer(model, folder, hub_private_repo=private)).save_model()
    made.push_to_hub()


def trained(model, folder, private, steps=1, **options):
    options |= {"max_steps": steps, "save_steps": 1, "remove_unused_columns": False}
    made = trainer(model, folder, push_to_hub=True, hub_private_repo=private, **options)
    made.train_dataset = [{"input_ids": [5, 6], "labels": [5, 6]}]
    made.train()


PUSHES = {
    "its own": lambda model, _, private: model.push_to_hub(REPO, private=private),
    "peft's": lambda model, _, private: peft.PeftModel.push_to_hub(model, REPO, private=private),
    "a pipeline's": lambda model, _, private: transformers.pipeline(
        "text-generation", model, tokenizer=tiny.tokenizer("llama"), device="cpu"
    ).push_to_hub(REPO, private=private),
    "a Trainer's": saved_and_then_pushed,
    "a Trainer that always pushes": lambda model, folder, private: trainer(
        model, folder, push_to_hub=True, hub_private_repo=private
    ).save_model(),
    "a checkpoint's": trained,
}


@pytest.fixture
def pushable(stored_adapter):
    config = json.loads((stored_adapter / "adapter_config.json").read_text())
    (stored_adapter / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": None}))
    model = loaded(stored_adapter, is_trainable=True)
    model.config._name_or_path = "maker/llama"  # the Hub refuses a card without it
    return model


@pytest.mark.parametrize("private", [True, False])
@pytest.mark.parametrize("way", PUSHES)
def test_no_push_to_hub_sends_the_list(way, private, hub, pushable, tmp_path):
    PUSHES[way](pushable, tmp_path / "trainer", private)
    assert hub.repos[REPO].private == private
    assert "adapter_model.safetensors" in hub.repos[REPO].files()
    assert REPORT not in hub.repos[REPO].files()
    assert b"Quilla Bex" not in hub.received


@pytest.mark.parametrize("way", [way for way in PUSHES if way != "its own"])
def test_no_push_to_hub_makes_weights_public_unasked(way, hub, pushable, tmp_path):
    for private in (None, True):  # the second finds the public repository that the first has made
        with pytest.raises(CaliNetError, match=r"is public.*private=False"):
            PUSHES[way](pushable, tmp_path / "trainer", private)
    assert not hub.repos[REPO].files()
    assert not hub.large_files
    hub.repos[REPO].private = True
    PUSHES[way](pushable, tmp_path / "trainer", None)
    assert "adapter_model.safetensors" in hub.repos[REPO].files()


@pytest.fixture
def local_base(stored_adapter, tmp_path):
    tiny.model("llama").save_pretrained(base := tmp_path / "base")
    config = json.loads((stored_adapter / "adapter_config.json").read_text())
    (stored_adapter / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(base)}))


def after_load_adapter(folder):
    (model := tiny.model("llama")).load_adapter(str(folder))
    return model


def in_a_pipeline(folder):
    return transformers.pipeline("text-generation", str(folder), tokenizer=tiny.tokenizer("llama"), device="cpu")


def for_another_task(_):
    return get_peft_model(tiny.model("llama").model, CaliNetConfig(task_type="FEATURE_EXTRACTION"))


def while_saving(model, folder, private):
    model.save_pretrained(folder, push_to_hub=True, repo_id=REPO, private=private)


@pytest.mark.parametrize(
    ("make", "send"),
    [
        (transformers.AutoModelForCausalLM.from_pretrained, PUSHES["its own"]),
        (in_a_pipeline, PUSHES["its own"]),
        (for_another_task, PUSHES["its own"]),
        (after_load_adapter, PUSHES["its own"]),
        (after_load_adapter, while_saving),
        (after_load_adapter, saved_and_then_pushed),
    ],
    ids=["from_pretrained", "pipeline", "another task", "load_adapter", "while saving", "Trainer"],
)
def test_a_model_of_another_class_is_not_made_public_unasked(make, send, hub, local_base, stored_adapter, tmp_path):
    model = make(str(stored_adapter))
    model.save_pretrained(tmp_path / "local")
    assert (tmp_path / "local" / "adapter_model.safetensors").is_file()
    assert not hub.steps
    for private in (None, True):
        with pytest.raises(CaliNetError, match=r"is public.*private=False"):
            send(model, tmp_path / "sent", private)
    assert not hub.repos[REPO].files()
    assert not hub.large_files
    send(model, tmp_path / "sent", False)
    assert "adapter_model.safetensors" in hub.repos[REPO].files()


def test_a_config_alone_may_be_public(hub):
    CaliNetConfig().push_to_hub(REPO)
    assert "adapter_config.json" in hub.repos[REPO].files()


def test_no_push_to_hub_goes_on_if_the_visibility_is_unknown(hub, pushable):
    hub.failing = {"info": 503}
    with pytest.raises(CaliNetError, match=r"Cannot tell whether.*503"):
        PUSHES["a pipeline's"](pushable, None, True)
    assert not hub.large_files


def test_a_trainer_asks_the_hub_at_one_checkpoint_only(hub, pushable, tmp_path):
    hub.repos[REPO] = Repo(private=True)
    trained(pushable, tmp_path / "trainer", None, steps=2)
    assert hub.steps.count("info") == 1


def test_a_trainer_keeps_checkpoints_that_it_does_not_push(hub, pushable, tmp_path):
    trained(pushable, tmp_path / "trainer", None, hub_strategy="end")
    assert (tmp_path / "trainer" / "checkpoint-1" / "adapter_model.safetensors").is_file()
    assert not hub.large_files


def test_a_trainer_does_not_send_a_list_that_was_in_its_folder(hub, stored_adapter):
    with pytest.raises(CaliNetError, match="would be uploaded"):
        trainer(loaded(stored_adapter), stored_adapter).push_to_hub()
    assert b"Quilla Bex" not in hub.received
