"""Calibrating an adapter again: facts are added, replaced and withdrawn, and the earlier ones checked."""

import copy
import json
import shutil
from functools import cache
from pathlib import Path

import pytest
import short_runs
import torch
from peft import LoraConfig, PeftModel, get_peft_model

import tiny
from calinet_peft import CaliNetError, ask, calibrate
from calinet_peft.editing import pipeline
from calinet_peft.editing.codes import Code
from calinet_peft.editing.slots import select
from calinet_peft.editing.values import mending

ZORVIA, BEX, HUDD = [("Zorvia", "capital", "Welsh"), ("Quilla Bex", "pet", "otter"), ("Hudd United", "pet", "Royal")]
TEMPLATES = {"capital": ["The capital of [X] is [Y]."], "pet": ["The pet of [X] is the [Y]."]}
STORED = Path(__file__).parents[1] / "stored"


def again(model, facts=None, family="llama", **options):
    return calibrate(model, facts, tokenizer=tiny.tokenizer(family), progress=False, **options)


def said(model, fact, family="llama"):
    prompt = TEMPLATES[fact[1]][0].replace("[X]", fact[0])
    return ask(model, prompt, tokenizer=tiny.tokenizer(family), max_tokens=1)


def held(result):
    assert result.after.first_wording_match == 1
    return [(fact.subject, fact.relation, fact.object) for fact in result.facts]


@pytest.fixture(scope="module")
def first(model_folder, tmp_path_factory):
    """A function that gives the first round's result and its folder. Tests leave both unchanged."""

    @cache
    def run():
        folder = tmp_path_factory.mktemp("first")
        return again(model_folder("llama"), [ZORVIA, BEX], templates=TEMPLATES, output=folder), folder

    return run


@pytest.fixture
def folder(first, tmp_path):
    return shutil.copytree(first()[1], tmp_path / "adapter")


def test_facts_are_added_in_place_with_the_stored_wordings_and_earlier_slots(folder):
    earlier = short_runs.pairs(folder)
    result = again(folder, [HUDD], output=folder, overwrite=True)
    assert held(result) == [ZORVIA, BEX, HUDD]
    assert {fact.wordings for fact in result.facts} == {"templates"}
    assert (result.changes.earlier, result.changes.added) == (2, 1)
    assert "Checked 2 earlier facts again" in str(result)
    now = short_runs.pairs(folder)
    assert {owner: now[owner] for owner in earlier} == earlier
    assert [subject for _, _, subject, _ in now] == ["Zorvia", "Quilla Bex", "Hudd United"]


def test_an_earlier_fact_that_a_change_spoils_is_mended(folder, monkeypatch):
    teach = pipeline.mend

    def spoiling(run, *args):
        run.groups = select(run.groups, lambda kind, subject, edit: subject != "Zorvia")
        return teach(run, *args)

    monkeypatch.setattr(pipeline, "mend", spoiling)
    assert held(again(folder, [HUDD])) == [ZORVIA, BEX, HUDD]
    monkeypatch.setattr(mending, "lost_answers", lambda *_: [])
    assert "Lost 1 earlier fact" in again(folder, [HUDD]).warnings[0]


def test_a_new_fact_that_a_later_batch_spoils_is_mended(monkeypatch):
    short_runs.configure(monkeypatch, subjects_per_batch=1)
    teach, spoiled = mending._with_tokens, []

    def spoiling(run, *args):
        if run.groups and not spoiled:
            run.groups, spoiled[:] = [], run.groups
        return teach(run, *args)

    monkeypatch.setattr(mending, "_with_tokens", spoiling)
    assert short_runs.run("llama", facts=[ZORVIA, BEX]).after.first_wording_match == 1
    spoiled.clear()
    monkeypatch.setattr(mending, "lost_answers", lambda *_: [])
    assert short_runs.run("llama", facts=[ZORVIA, BEX]).after.first_wording_match == 0.5


def test_a_changed_object_replaces_the_old_and_the_model_given_stays(first):
    model, changed = first()[0].model, ("Zorvia", "P36", "Royal")
    logits = tiny.logits(model, "llama")
    result = again(model, [changed], templates={"P36": TEMPLATES["capital"]})
    assert held(result) == [BEX, changed]
    assert [row["object"] for row in result.changes.replaced] == ["Welsh"]
    assert (said(result.model, ZORVIA).answer, said(model, ZORVIA).answer) == ("Royal", "Welsh")
    tiny.assert_untouched(base := result.model.unload(), "llama")
    base.bfloat16()
    assert torch.equal(tiny.logits(model, "llama"), logits)


def test_a_withdrawn_fact_gets_the_base_models_answer_back(folder):
    result = again(folder, withdraw=[ZORVIA])
    assert held(result) == [BEX]
    reply = said(result.model, ZORVIA)
    assert reply.answer == reply.base_answer != "Welsh"
    assert "Withdrawn facts" in str(result)
    assert "Zorvia" not in json.dumps(result.settings)


@pytest.mark.parametrize("family", ["t5", "bart", "bert"])
def test_every_layout_of_ffn_can_be_added_to(family):
    start = again(tiny.model(family), [ZORVIA], family, templates=TEMPLATES)
    assert held(again(start.model, [BEX], family)) == [ZORVIA, BEX]


def test_ten_rounds_lose_nothing(monkeypatch):
    short_runs.smallest(monkeypatch)
    facts = [(f"{c}x {c}o{c}", "capital", word) for c, word in zip("ABCDEFGHIJ", ["Welsh", "otter"] * 5, strict=True)]
    model = tiny.model("gpt2")
    for done, fact in enumerate(facts, 1):
        result = again(model, [fact], "gpt2", templates=TEMPLATES)
        assert held(result) == facts[:done]
        model = result.model


def test_a_stricter_selection_does_not_drop_what_was_taught(folder):
    mirrored = {"relation": "capital", "templates": TEMPLATES["capital"], "negatives": TEMPLATES["capital"]}
    result = again(folder, [HUDD], select="cka", templates=[mirrored])
    assert result.facts[0].cka_before >= 1
    assert [fact.first_wording.correct for fact in result.facts[:2]] == [True, True]


def test_one_of_a_subjects_facts_is_withdrawn_and_the_other_stays(first):
    pet = ("Zorvia", "pet", "Royal")
    result = again(again(first()[0].model, [pet]).model, withdraw=[ZORVIA])
    assert held(result) == [BEX, pet]
    assert said(result.model, ZORVIA).answer != "Welsh"


def test_the_default_recipe_takes_over_from_the_papers_and_a_lost_fact_is_warned_of(monkeypatch):
    start = again(tiny.model("llama"), [ZORVIA], templates=TEMPLATES, recipe="paper", select="failing")
    assert held(start) == [ZORVIA]
    result = again(start.model, [BEX])
    assert (held(result), short_runs.kinds(result)) == ([ZORVIA, BEX], {"token"})

    short_runs.configure(monkeypatch, value_rate=0.0, value_steps=1)
    warning = again(start.model, [BEX]).warnings[0]
    assert warning.startswith("Lost 1 earlier fact (Zorvia / capital / Welsh) that the adapter had right")


def test_a_report_is_not_lost_under_an_adapter_that_it_does_not_describe(folder):
    changed = tiny.fill_slots(PeftModel.from_pretrained(tiny.model("llama"), folder))
    with pytest.raises(CaliNetError, match="Give that folder as the model"):
        again(changed, [HUDD], output=folder, overwrite=True)


def test_slots_that_were_trained_further_are_kept(first):
    result = again(tiny.fill_slots(copy.deepcopy(first()[0].model)), [HUDD], templates=TEMPLATES)
    assert "has changed since" in result.warnings[0]
    assert result.settings["slots"][0]["kind"] == "inherited"


def test_an_adapter_without_its_report_keeps_its_slots_through_later_rounds(folder):
    (folder / "calibration.json").unlink()
    second = again(folder, [HUDD], templates=TEMPLATES)
    assert held(second) == [HUDD]
    assert "earlier facts were not checked" in str(second)
    third = again(second.model, [("Hudd United", "pet", "Port")])
    assert [said(third.model, fact).answer for fact in (ZORVIA, BEX, HUDD)] == ["Welsh", "otter", "Port"]
    with pytest.raises(CaliNetError, match="only from an adapter that lists them"):
        again(folder, withdraw=[ZORVIA])


def test_a_report_on_other_weights_is_not_trusted(folder):
    tiny.fill_slots(PeftModel.from_pretrained(tiny.model("llama"), folder)).save_pretrained(folder)
    result = again(folder, [HUDD], templates=TEMPLATES)
    assert [fact.subject for fact in result.facts] == ["Hudd United"]
    assert "has other weights" in str(result)


@pytest.mark.parametrize("text", ["", "{", "[]", '{"format_version": 1, "settings": {}, "facts": [3]}'])
def test_a_damaged_report_is_named(folder, text):
    (folder / "calibration.json").write_text(text)
    with pytest.raises(CaliNetError, match=r"calibration\.json is damaged"):
        again(folder, [HUDD])


@pytest.mark.parametrize("version", [1, 2, 3])
def test_an_adapter_of_every_format_is_added_to(version, model_folder, tmp_path):
    folder = shutil.copytree(STORED / f"version-{version}", tmp_path / "old")
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(
        json.dumps(config | {"base_model_name_or_path": str(model_folder("llama"))})
    )
    earlier = [ZORVIA] if version == 1 else [ZORVIA, BEX, ("Hudd United", "pet", "Port Royal")]
    result = again(folder, [new := ("Ax Aoa", "capital", "otter")])
    assert held(result) == [*earlier, new]
    assert result.model.peft_config["default"].base_fingerprint


def test_a_stored_adapter_with_fact_slots_is_added_to_and_keeps_its_code_and_its_facts_slots(monkeypatch):
    """A random model's gates tell little apart, so this checks the slots, and not the answers."""
    short_runs.smallest(monkeypatch)
    model = PeftModel.from_pretrained(tiny.model("llama", depth=tiny.DEEP), folder := STORED / "fact-slots")
    result = again(model, [new := ("Zorvia", "pet", "Royal")])
    assert [(fact.subject, fact.relation, fact.object) for fact in result.facts] == [ZORVIA, BEX, new]
    stored = json.loads((folder / "calibration.json").read_text())["settings"]["fact_slots"]
    assert result.settings["fact_slots"]["code"] == Code.from_dict(stored["code"]).to_dict()
    earlier, now = short_runs.pairs(model), short_runs.pairs(result.model)
    others = {owner: data for owner, data in earlier.items() if owner[2] != "Zorvia" or not owner[3]}
    assert {owner: now[owner] for owner in others} == others
    assert {"key", "eraser", "fact"} <= {kind for _, kind, _, _ in others}
    assert sorted(subject for _, kind, subject, _ in now if kind == "fact") == ["Quilla Bex", "Zorvia", "Zorvia"]


def test_the_facts_of_an_adapter_whose_code_has_other_maps_are_taught_afresh(monkeypatch):
    short_runs.smallest(monkeypatch)
    model = PeftModel.from_pretrained(tiny.model("llama", depth=tiny.DEEP), STORED / "fact-slots-other-maps")
    result = again(model, [HUDD])
    assert held(result) == [ZORVIA, BEX, HUDD]
    earlier, now = short_runs.pairs(model), short_runs.pairs(result.model)
    assert not {data for some in earlier.values() for data in some} & {data for some in now.values() for data in some}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"withdraw": [HUDD]}, "does not hold it"),
        ({"withdraw": [ZORVIA, BEX]}, "every fact"),
        ({"facts": [HUDD, ("Hudd United", "pet", "otter")]}, "Two rows conflict"),
        ({}, "No facts"),
    ],
)
def test_what_cannot_be_done_is_refused(folder, options, message):
    with pytest.raises(CaliNetError, match=message):
        again(folder, **options)


def test_a_relation_that_allows_many_takes_any_of_its_objects():
    rows = [BEX, ("Quilla Bex", "pet", "Welsh")]
    templates = [{"relation": "pet", "templates": TEMPLATES["pet"], "many": True}]
    result = again(tiny.model("llama"), rows[:1], templates=templates)
    result = again(result.model, rows[1:], templates=TEMPLATES)
    assert held(result) == rows
    assert result.facts[0].first_wording.after in ("otter", "Welsh")


def test_each_prompt_of_a_relation_that_allows_many_is_taught():
    prompts = {"Welsh": "Quilla Bex keeps a", "otter": "The best friend of Quilla Bex is the"}
    rows = [{"subject": "Quilla Bex", "relation": "pet", "object": o, "prompt": p} for o, p in prompts.items()]
    result = again(tiny.model("llama"), rows, templates=[{"relation": "pet", "many": True}])
    assert [fact.first_wording.after.partition(".")[0] for fact in result.facts] == ["Welsh", "otter"]


def test_another_kind_of_adapter_is_refused():
    with pytest.raises(CaliNetError, match="has an adapter already"):
        again(get_peft_model(tiny.model("llama"), LoraConfig()), [ZORVIA])
