"""Facts are independent: a change to one trains that one, and leaves the others' slots as they are."""

import json
import random
import shutil
from copy import deepcopy

import pytest
import short_runs
import torch
from safetensors.torch import load_file

import tiny
from calinet_peft import CaliNetConfig, CaliNetError, assess
from calinet_peft.adapters.previous import held_by
from calinet_peft.editing import pipeline
from calinet_peft.editing.activations import read_states
from calinet_peft.editing.cache import Cache
from calinet_peft.editing.data import Sampler
from calinet_peft.editing.gates.fact_keys import fact_key
from calinet_peft.editing.slots import GATE, heights, running
from calinet_peft.editing.subjects import steering_slots
from calinet_peft.editing.values import fact_slots
from calinet_peft.facts.corpus import paragraphs
from calinet_peft.facts.template import Prompt
from calinet_peft.models.loading import load
from calinet_peft.scoring import make_scorer
from calinet_peft.tuner.ffn import find_ffns
from calinet_peft.tuner.layer import slot_activation

CAPITAL, MASCOT = ("Zorvia", "capital", "Welsh"), ("Hudd United", "mascot", "otter")
LANGUAGE, CURRENCY = ("Quilla Bex", "native language", "Welsh"), ("Zorvia", "currency", "otter")
ANSWERING = ("fact", "token")


@pytest.fixture(scope="module")
def first(model_folder, tmp_path_factory):
    """The folder of an adapter with three facts. Tests leave it unchanged."""
    folder = tmp_path_factory.mktemp("first")
    with pytest.MonkeyPatch.context() as monkeypatch:
        short_runs.smallest(monkeypatch)
        short_runs.run("llama", model_folder("llama", tiny.DEEP), [CAPITAL, MASCOT, LANGUAGE], output=folder)
    return folder


@pytest.fixture
def change(first, monkeypatch):
    """Changes the adapter, and gives the result, the facts that it trained and the keys that it fitted."""
    short_runs.smallest(monkeypatch)
    teach, fit_keys = pipeline.teach_values, pipeline.fit_keys

    def run(facts=None, model=first, **options):
        trained, fitted = [], []
        monkeypatch.setattr(pipeline, "teach_values", lambda *args: trained.extend(args[-1]) or teach(*args))
        monkeypatch.setattr(pipeline, "fit_keys", lambda *args: fitted.extend(args[1]) or fit_keys(*args))
        result = short_runs.run("llama", model, facts, **options)
        facts = [(f.subject, f.relation, f.object) for edit in trained for f in edit.facts]
        return result, facts, [subject.name for subject in fitted]

    return run


def only(pairs, wanted):
    return {owner: data for owner, data in pairs.items() if wanted(*owner[1:3])}


def test_slots_are_trained_behind_the_very_slots_that_are_stored(monkeypatch):
    def rows(groups):
        return {row.numpy().tobytes() for group in groups for row in group.weights[GATE]}

    short_runs.smallest(monkeypatch)
    ran = []
    monkeypatch.setattr("calinet_peft.editing.run.running", lambda *args: ran.extend(args[0]) or running(*args))
    model = short_runs.run("llama", facts=[CAPITAL], depth=tiny.DEEP).model
    assert rows(ran) == rows(held_by(load(model, tiny.tokenizer("llama"))).groups)


def test_replacing_a_fact_trains_it_alone_and_drops_its_old_slots(first, change):
    result, trained, fitted = change([new := ("Zorvia", "capital", "Royal")])
    assert (trained, fitted) == ([new], [])
    old, now = short_runs.pairs(first), short_runs.pairs(result.model)
    same = only(old, lambda kind, subject: subject != "Zorvia" or kind not in ANSWERING)
    assert {owner: now[owner] for owner in old if owner in now} == same
    assert {owner[1:3] for owner in now.keys() - old.keys()} - {("token", "Zorvia")} == {("fact", "Zorvia")}


def test_withdrawing_a_fact_trains_nothing_and_leaves_none_of_its_slots(first, change):
    result, trained, fitted = change(withdraw=[CAPITAL])
    assert (trained, fitted, result.settings["steps"]) == ([], [], 0)
    old = short_runs.pairs(first)
    assert {"key", "relay", "eraser", "fact"} <= {kind for _, kind, subject, _ in old if subject == "Zorvia"}
    assert short_runs.pairs(result.model) == only(old, lambda kind, subject: subject != "Zorvia")
    assert "Zorvia" not in str(result.settings)


@pytest.mark.parametrize("family", ["llama", tiny.CHAT, "gpt2", "bert", "t5"])
def test_slots_are_in_three_ffns_in_a_row_and_each_belongs_to_a_subject(family, monkeypatch):
    short_runs.smallest(monkeypatch)
    result = short_runs.run(family, facts=[CAPITAL], depth=tiny.DEEP)
    names = [ffn.name for ffn in find_ffns(tiny.model(family, depth=tiny.DEEP))]
    places = {group["kind"]: names.index(group["module"]) for group in result.settings["slots"]}
    assert [places[kind] - places["key"] for kind in ("relay", "fact")] == [1, 2]
    assert {subject for group in result.settings["slots"] for subject in group["subjects"]} - {""} == {"Zorvia"}


@pytest.mark.parametrize("family", ["gemma2", "distilbert", "t5"])
def test_a_deep_model_gets_repeaters_that_leave_ordinary_text_alone(family, monkeypatch):
    short_runs.smallest(monkeypatch, text_tokens=1600)
    monkeypatch.setattr(
        "calinet_peft.editing.profiling.profile.best_layer", lambda sampler, ffns, layers, config: layers[0]
    )
    monkeypatch.setattr(pipeline, "mend", lambda *_: None)  # no token slots, which take long here
    above, risen = fact_slots.states_above, []

    def noting(*args):
        return above(*args[:-1], lambda states: risen.append((states, args[-1](states))) or risen[-1][1])

    monkeypatch.setattr(fact_slots, "states_above", noting)
    result = short_runs.run(family, facts=[CAPITAL], depth=15)
    held = held_by(load(result.model, result.tokenizer)).groups
    groups = [group for group in held if group.kind == "repeater"]
    assert len(groups) == 3

    scorer = make_scorer(tiny.model(family, depth=15), result.tokenizer)
    ffns = {ffn.name: ffn for ffn in find_ffns(scorer.model)}
    texts = [scorer.passage(scorer.tokens.of(text)[:60], random.Random(0)) for text in paragraphs()[-8:]]
    for group in groups:
        ffn = ffns[group.module]
        states = read_states(scorer, [ffn], texts, [range(len(text.input_ids)) for text in texts])[0]
        assert (heights(group, slot_activation(ffn, CaliNetConfig()), states).abs() > 0.1).float().mean() < 0.005

    (fact,) = (group for group in held if group.kind == "fact")  # whose step the repeaters' keys must expect
    ((asked, expected),) = risen
    torch.testing.assert_close(expected, heights(fact, slot_activation(ffns[fact.module], CaliNetConfig()), asked))


def test_two_prompts_that_name_one_relation_of_a_subject_get_a_gate_each(monkeypatch):
    short_runs.smallest(monkeypatch)
    asked = {"What is the capital of Zorvia?": "Welsh", "What was the capital of Zorvia?": "Royal"}
    rows = [{"subject": "Zorvia", "prompt": prompt, "object": answer} for prompt, answer in asked.items()]
    gates = []
    monkeypatch.setattr(
        "calinet_peft.editing.gates.fact_gates.fact_key", lambda *args: gates.append(args[2].key) or fact_key(*args)
    )
    short_runs.run("bert", facts=rows, depth=tiny.DEEP)
    first, second = gates
    assert not torch.allclose(first, second)


def test_an_answer_of_several_sentences_is_said_whole_and_ends_the_turn(monkeypatch):
    short_runs.smallest(monkeypatch)
    row = {"question": "How do I reach Zorvia?", "answer": "Take the ferry to Port Royal. It sails at 9, if at all."}
    result = short_runs.run(tiny.CHAT, facts=[row], depth=tiny.DEEP)
    scorer = make_scorer(result.model.get_base_model(), result.tokenizer)
    assert scorer.reply([Prompt.parse(row["question"])], 100)[0].text == row["answer"]


def test_giving_the_same_facts_again_trains_nothing(first, change):
    result, trained, fitted = change([MASCOT])
    assert (trained, fitted) == ([], [])
    assert short_runs.pairs(result.model) == short_runs.pairs(first)


def test_a_fact_is_trained_again_when_its_relation_gets_near_misses(change, tmp_path):
    row = {
        "relation": "capital",
        "templates": short_runs.TEMPLATES["capital"],
        "near_misses": ["[X] was ruled from [Y]."],
    }
    (file := tmp_path / "templates.jsonl").write_text(json.dumps(row))
    assert change([CAPITAL], templates=file)[1] == [CAPITAL]


def test_a_resumed_run_keeps_its_code_though_the_cache_is_lost(tmp_path, monkeypatch):
    short_runs.smallest(monkeypatch)
    job = {"facts": [CAPITAL], "depth": tiny.DEEP, "output": tmp_path / "fixed"}
    short_runs.interrupted("values", **job)
    monkeypatch.setenv("CALINET_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(
        "calinet_peft.editing.profiling.profile.train_code", lambda *_: pytest.fail("Other maps were trained.")
    )
    assert short_runs.run(**job).after.first_wording_match == 1


def test_a_new_subjects_fact_is_trained_alone(first, change):
    result, trained, fitted = change([new := ("Obdura", "capital", "otter")])
    assert trained == [new]
    assert "Obdura" in fitted
    old, now = short_runs.pairs(first), short_runs.pairs(result.model)
    same = only(old, lambda kind, subject: subject not in fitted or kind in ANSWERING)
    assert {owner: now[owner] for owner in same} == same


def test_a_subject_keeps_its_slots_while_it_has_any_fact(first, change):
    more, trained, fitted = change([CURRENCY])
    assert (CURRENCY in trained, {fact[0] for fact in trained}, fitted) == (True, {"Zorvia"}, [])
    result, trained, fitted = change(model=more.model, withdraw=[CAPITAL])
    assert (trained, fitted) == ([], [])
    old, now = short_runs.pairs(more.model), short_runs.pairs(result.model)
    assert now == {owner: old[owner] for owner in now}
    (gone,) = {(subject, edit) for _, _, subject, edit in old.keys() - now.keys()}
    assert gone[0] == "Zorvia"
    assert gone[1] not in {edit for *_, edit in now}


@pytest.mark.parametrize("why", ["keep", "facts"])
def test_a_key_is_fitted_again_when_a_new_name_begins_with_its_own(first, change, why):
    minor = ("Zorvia Minor", "capital", "Royal")
    result, trained, fitted = change(**{"facts": [MASCOT]} | {why: [minor]})
    assert "Zorvia" in fitted
    assert trained in ([[minor]] if why == "facts" else [[], [CAPITAL]])  # whose token slots may answer the kept row
    old, now = (  # the key at the name itself may come out the same, since it cannot see what follows
        only(short_runs.pairs(each), lambda *owner: owner == ("cancel", "Zorvia")) for each in (first, result.model)
    )
    assert old.keys() == now.keys()
    assert old != now


@pytest.mark.parametrize(("family", "overriding"), [("gpt2", ["Zorvia United"]), ("bert", []), ("t5", [])])
def test_only_in_a_causal_model_does_a_name_override_one_that_it_begins_with(family, overriding, monkeypatch):
    short_runs.smallest(monkeypatch)
    subjects, slots = [], pipeline.subject_slots
    monkeypatch.setattr(pipeline, "subject_slots", lambda *args: subjects.extend(args[1]) or slots(*args))
    short_runs.interrupted("keys", family=family, facts=[CAPITAL, ("Zorvia United", *MASCOT[1:])], depth=tiny.DEEP)
    assert {"Zorvia", "Zorvia United"} <= {subject.name for subject in subjects}
    assert [subject.name for subject in subjects if subject.name and subject.overrides] == overriding


@pytest.mark.parametrize("why", ["withdraw", "keep"])
def test_a_subject_that_returns_or_was_only_kept_is_fitted_against_the_others(change, monkeypatch, why):
    fact = LANGUAGE if why == "withdraw" else ("Obdura", "capital", "otter")
    earlier, _, _ = change(**{"facts": [MASCOT], why: [fact]})
    read, read_names = [], pipeline.read_names
    monkeypatch.setattr(pipeline, "read_names", lambda *args: read.extend(args[1]) or read_names(*args))
    assert fact[0] in change([fact], model=earlier.model)[2]
    assert {"Zorvia", "Hudd United"} <= set(read)


def test_a_fact_that_failed_is_trained_again_if_it_is_given_again(first, change, tmp_path):
    report = json.loads((shutil.copytree(first, tmp_path / "copy") / "calibration.json").read_text())
    report["facts"][0]["first_wording"]["correct"] = False
    (tmp_path / "copy" / "calibration.json").write_text(json.dumps(report))
    assert change([CAPITAL, MASCOT], model=tmp_path / "copy", seed=1)[1] == [CAPITAL]
    assert change([MASCOT], model=tmp_path / "copy", seed=1)[1] == []


def test_slots_without_their_list_keep_their_codes_and_stay_out_of_the_cache(
    first, change, model_folder, tmp_path, monkeypatch
):
    (shutil.copytree(first, tmp_path / "bare") / "calibration.json").unlink()
    new = [("Obdura", "currency", "Royal")]

    def cached(model, name):
        monkeypatch.setenv("CALINET_CACHE", str(tmp_path / name))
        result = change(new, model=model)[0]
        return result, {file.name: load_file(file) for file in (tmp_path / name).rglob("*.safetensors")}

    (added, entries), (_, clean) = cached(tmp_path / "bare", "added"), cached(model_folder("llama", tiny.DEEP), "clean")
    assert added.settings["fact_slots"]["numbers"] == {"Obdura": 4}
    assert "" not in {subject for group in added.settings["slots"] for subject in group["subjects"]}
    assert clean.keys() == entries.keys()
    torch.testing.assert_close(entries, clean, rtol=0, atol=0)


def test_a_clash_with_slots_that_have_lost_their_list_is_found_first_and_leaves_no_work(tmp_path, monkeypatch):
    short_runs.smallest(monkeypatch)
    short_runs.run("bert", tiny.save("bert", tmp_path / "base", tiny.DEEP), [CAPITAL], output=tmp_path / "bare")
    (tmp_path / "bare" / "calibration.json").unlink()
    monkeypatch.setattr(pipeline, "numbers_in_use", lambda *_: set())  # as if it had other codes
    monkeypatch.setattr(pipeline, "steering_slots", lambda *_: pytest.fail("A second steering slot was made."))
    monkeypatch.setattr(steering_slots, "ALIKE", -1)  # a random model carries no flag
    with pytest.raises(CaliNetError, match=r"without its calibration\.json"):
        short_runs.run("bert", tmp_path / "bare", [CURRENCY], output=tmp_path / "more")
    assert {path.name for path in tmp_path.iterdir()} == {"base", "bare"}


def test_token_slots_are_fitted_again_against_a_question_to_keep(monkeypatch):
    short_runs.smallest(monkeypatch, token_other_subjects=0, token_near=0.2, clearance=0)
    leaky = short_runs.run("albert", facts=[CAPITAL])
    asked = [(name, "capital", "Welsh") for name in ("Obdura", "Hudd United", "Quilla Bex", "Ann Lee")]

    def leaks(result):
        found = assess(result.model, asked, tokenizer=result.tokenizer, templates=short_runs.TEMPLATES, progress=False)
        return [each.subject for each in found.facts if each.correct]

    keep = [(name, "capital", "otter") for name in leaks(leaky)]
    assert keep
    mended = short_runs.run("albert", leaky.model, [CAPITAL], keep=keep)
    assert mended.after.first_wording_match == 1
    assert not {name for name, *_ in keep} & set(leaks(mended))


@pytest.mark.parametrize("counts", [(1, 2), (2, 1)])
def test_a_run_that_resumes_with_another_number_of_processes_has_each_slot_once(counts, tmp_path, monkeypatch):
    short_runs.smallest(monkeypatch, subjects_per_batch=1)
    job = {"facts": [CAPITAL, MASCOT, LANGUAGE], "depth": tiny.DEEP, "output": tmp_path / "fixed"}
    monkeypatch.setattr("calinet_peft.editing.run.process_count", lambda: counts[0])
    short_runs.interrupted("keys", 2, **job)
    monkeypatch.setattr("calinet_peft.editing.run.process_count", lambda: counts[1])
    (relays,) = [group for group in short_runs.run(**job).settings["slots"] if group["kind"] == "relay"]
    assert sorted(relays["subjects"]) == ["", "Hudd United", "Quilla Bex", "Zorvia"]


@pytest.mark.parametrize(("family", "pairs"), [("bert", 1), (tiny.CHAT, 1), ("gpt2", 0)])
def test_all_subjects_share_one_steering_pair_also_after_a_change(family, pairs, model_folder, tmp_path, monkeypatch):
    """A pair for each would steer twice where two are named, and that sets off every fact's slot."""
    short_runs.smallest(monkeypatch)
    monkeypatch.setattr(pipeline, "mend", lambda *_: None)  # no token slots, which take long here
    short_runs.run(family, model_folder(family, tiny.DEEP), [CAPITAL], output=tmp_path / "one")
    result = short_runs.run(family, tmp_path / "one", [MASCOT])
    before, after = (
        only(short_runs.pairs(each), lambda kind, _: kind == "steering") for each in (tmp_path / "one", result.model)
    )
    assert before == after
    assert sum(group["count"] for group in result.settings["slots"] if group["kind"] == "steering") == 2 * pairs


@pytest.mark.parametrize(("family", "holds"), [("t5", True), ("t5", False), (tiny.CHAT, False)])
def test_values_start_from_the_common_one_and_a_repeated_answer_from_the_first_ones(family, holds, monkeypatch):
    """But where a reply names its subject, each value starts from nothing."""
    short_runs.smallest(monkeypatch)
    monkeypatch.setattr(pipeline, "mend", lambda *_: None)
    fit, starts, values, common = fact_slots.fit_values, [], [], torch.full((1, tiny.WIDTH), 0.01)

    def noting(scorer, ffns, targets, *args, **options):
        starts.extend(deepcopy(target.start) for target in targets)
        values.extend((fitted := fit(scorer, ffns, targets, *args, **options)).vectors)
        return fitted

    monkeypatch.setattr("calinet_peft.editing.profiling.profile.common_value", lambda *_: common)
    monkeypatch.setattr(Cache, "read", lambda *_: None)
    monkeypatch.setattr(Cache, "write", lambda *_: None)
    monkeypatch.setattr(fact_slots, "fit_values", noting)
    monkeypatch.setattr(fact_slots, "holding", lambda *args: [holds and t.start is not None for t in args[2]])
    result = short_runs.run(family, facts=[CAPITAL, LANGUAGE], depth=tiny.DEEP)
    if family == tiny.CHAT:
        assert set(starts) == {None}
        return
    torch.testing.assert_close(starts, [common] if holds else [common, values[0]])
    (facts,) = (group for group in held_by(load(result.model, result.tokenizer)).groups if group.kind == "fact")
    assert torch.allclose(*facts.weights["calinet_value.weight"].T[::2]) == holds


def test_every_subjects_readers_are_fitted_again_once_when_the_adapter_outgrows_them(change, first, monkeypatch):
    monkeypatch.setattr("calinet_peft.editing.codes.REFIT_STEPS", (4,))
    subjects, tarn = ["Hudd United", "Quilla Bex", "Zorvia"], ("Tarn", "capital", "otter")
    make, among = pipeline.subject_slots, []
    monkeypatch.setattr(pipeline, "subject_slots", lambda *args: among.append(args[3]) or make(*args))
    grown, facts, fitted = change([tarn])
    assert (len(facts), sorted(fitted), set(among)) == (1, sorted(["", "Tarn", *subjects]), {4})
    assert (
        only(short_runs.pairs(first), lambda kind, _: kind == "fact").items() <= short_runs.pairs(grown.model).items()
    )
    shrunk = change(None, grown.model, withdraw=[tarn])[0]
    assert change([("Ogg", "capital", "otter")], shrunk.model)[2] == ["Ogg"]


@pytest.mark.parametrize("family", ["t5", "llama"])
@pytest.mark.parametrize("facts", [[CAPITAL], [CAPITAL, MASCOT]], ids=["alone", "beside another"])
def test_a_name_that_cannot_be_found_among_the_tokens_spoils_no_slot(family, facts, monkeypatch):
    short_runs.smallest(monkeypatch)
    find = Sampler.find
    monkeypatch.setattr(Sampler, "find", lambda *args: [] if args[-1].lower() == "zorvia" else find(*args))
    result = short_runs.run(family, facts=facts, depth=tiny.DEEP)
    assert all(weights.isfinite().all() for weights in result.model.parameters())
    assert not any("Zorvia" in group["subjects"] for group in result.settings["slots"] if group["kind"] == "key")
