import json
import shutil
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from peft import PeftModel, get_peft_model

import tiny
from calinet_peft import CaliNetConfig, CaliNetError, Explanation, calibrate, explain
from calinet_peft.analysis.explain.findings import CODE_KINDS
from calinet_peft.cli import main
from calinet_peft.editing.config import EditingConfig

PROMPT = "The chief town of Zorvia is [Y]."
FACTS = [("Zorvia", "capital", "Welsh"), ("Quilla Bex", "capital", "otter")]
TEMPLATES = {"capital": ["The chief town of [X] is [Y]."]}
SMALL = EditingConfig(
    prompts_per_relation=3,
    other_prompts=60,
    text_tokens=400,
    trial_subjects=2,
    steering_prompts=20,
    steering_steps=6,
    gate_hunt=8,
    lone_hunt=8,
    code_steps=60,
    relay_steps=20,
    code_batches=6,
    key_contexts=12,
    gate_prompts=20,
    gate_near_misses=8,
    longer_contexts=4,
    value_contexts=4,
    value_steps=20,
)


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    """Fact slots need three layers."""
    root = tmp_path_factory.mktemp("explained")
    tiny.model("bert", num_hidden_layers=4).save_pretrained(root / "base")
    tiny.tokenizer("bert").save_pretrained(root / "base")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("CALINET_CACHE", str(root / "cache"))
        monkeypatch.setattr("calinet_peft.editing.config.DEFAULT", SMALL)
        monkeypatch.setattr("calinet_peft.runtime.hardware.bf16_is_fast", lambda device: False)
        monkeypatch.setattr("calinet_peft.evaluation.evaluation_set.EvaluationSet._locality", lambda *_: {})
        result = calibrate(root / "base", FACTS, templates=TEMPLATES, output=root / "adapter", progress=False)
    return root / "adapter", result


def random_adapter(family="gpt2", slots=3):
    return tiny.fill_slots(get_peft_model(tiny.model(family), CaliNetConfig(num_slots=slots)))


def explained(model, *facts, family="gpt2", **options):
    return explain(model, *facts, tokenizer=tiny.tokenizer(family), progress=False, **options)


def test_each_pair_has_the_kind_and_the_subject_that_the_report_lists(calibrated):
    folder, calibration = calibrated
    result = explain(folder, prompt=PROMPT, progress=False)
    listed = [(group["kind"], name) for group in calibration.settings["slots"] for name in group["subjects"]]
    assert sorted((value.kind, value.subject or "") for value in result.values) == sorted(listed)
    assert {"key", "steering", "relay", "eraser", "fact"} <= {kind for kind, _ in listed}
    assert all(len(value.indices) == 2 and bool(value.tokens) != (value.kind in CODE_KINDS) for value in result.values)
    for shown in (str(result), result._repr_html_()):
        assert "4 fact slots" in shown
        assert shown.index("relation is asked") < shown.index("It holds no fact")
    assert explained(calibration.model, family="bert", prompt=PROMPT).values == result.values


def test_a_key_is_fired_by_its_own_subject(calibrated):
    result = explain(calibrated[0], progress=False)
    keys = [value for value in result.values if value.kind == "key"]
    assert (result.fact_count, [key.subject for key in keys]) == (2, [name for name, *_ in FACTS])
    for key in keys:
        assert key.firings[0].prompt == f"The chief town of {key.subject} is [Y]."
        assert not key.firings[0].writing


def test_a_table_takes_the_place_of_the_adapters_facts(calibrated):
    values = explain(calibrated[0], [("Quilla Bex", "capital", "Port Royal")], progress=False).values
    assert {firing.object for value in values for firing in value.firings} == {"Port Royal"}


def test_a_chat_models_fact_runs_as_a_blank_and_as_a_question_and_counts_once():
    read, model = [], random_adapter(tiny.CHAT)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: read.extend(args[0].tolist()))
    values = explained(model, FACTS[:1], family=tiny.CHAT).values
    texts = [text for text in map(tiny.tokenizer(tiny.CHAT).decode, read) if "Zorvia" in text]
    assert {"<|start|>" in text for text in texts} == {True, False}
    assert {(value.fired_by, len(value.firings)) for value in values} == {(1, 1)}


@pytest.mark.parametrize(
    ("version", "kinds"), [(1, {"answer"}), (2, {"subject", "answer"}), (3, {"subject", "answer"})]
)
def test_adapters_of_earlier_releases_are_explained(version, kinds):
    model = PeftModel.from_pretrained(tiny.model("llama"), Path(__file__).parents[1] / f"stored/version-{version}")
    result = explained(model, family="llama")
    assert {value.kind for value in result.values} == kinds
    subjects = [value.subject for value in result.values if value.kind == "subject"]
    assert subjects == [fact["subject"] for fact in tiny.FACTS if "subject" in kinds]
    assert ("Subject slots" in str(result)) == ("subject" in kinds)


def test_slots_that_were_added_to_without_their_report_are_inherited(stored_adapter):
    (stored_adapter / "calibration.json").unlink()
    added = calibrate(stored_adapter, [("Wend", "capital", "otter")], num_slots=2, progress=False)
    result = explained(added.model, family="llama")
    counts = Counter((value.kind, len(value.indices)) for value in result.values)
    assert counts == {("inherited", 2): 3, ("inherited", 1): 16, ("answer", 1): 2}
    assert "Inherited slots" in str(result)


def test_an_adapter_without_its_report_shows_its_pairs_and_says_that_no_facts_ran(calibrated, tmp_path):
    shutil.copytree(calibrated[0], tmp_path / "bare", ignore=shutil.ignore_patterns("calibration.json"))
    result = explain(tmp_path / "bare", progress=False)
    assert {(value.kind, value.subject, value.fired_by) for value in result.values if value.tokens} == {
        ("pair", None, 0)
    }
    assert "No facts were run" in str(result)
    assert "No fact fires" not in str(result) + result._repr_html_()


def test_an_object_that_cannot_be_spelled_is_left_out_with_a_note():
    rows = [tiny.FACTS[0], {"subject": "Hudd", "relation": "capital", "object": "東京"}]
    result = explained(random_adapter("bert"), rows, family="bert")
    assert result.fact_count == 1
    assert "東京" in result.notes[0]


def test_the_command_saves_what_it_prints_and_replaces_nothing(calibrated, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("logging.Logger.addHandler", lambda *_: None)
    stored, page = tmp_path / "why.json", tmp_path / "why.html"
    flags = ["--prompt", PROMPT, "--value", "0:5", "--value", "-1:2", "--top", "3", "--json", stored, "--html", page]
    monkeypatch.setattr(sys, "argv", ["calinet", "explain", *map(str, [calibrated[0], *flags, "-q"])])

    def run():
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    code, out, _ = run()
    loaded = Explanation.load(stored)
    assert (code, out) == (0, f"{loaded}\n")
    assert loaded == explain(calibrated[0], prompt=PROMPT, values=["0:5", "-1:2"], top=3, progress=False)
    assert json.loads(stored.read_text("utf-8"))["format_version"] == 1
    html = page.read_text("utf-8")
    assert html.count('<table class="heat"') == 2
    assert "calinet explain" in html
    code, out, err = run()
    assert (code, out) == (2, "")
    assert "exists already" in err


def test_text_and_tokens_stay_text(tmp_path):
    odd = "<script>alert(1)</script>\x1b[31m\u202e[bold]{{ 7*7 }}"
    rows = [{"subject": odd, "relation": "capital", "object": odd}]
    result = explained(random_adapter(), rows, prompt=f"{odd} is")
    layers = [replace(layer, after=[replace(t, text=odd) for t in layer.after]) for layer in result.trace.layers]
    values = [replace(value, tokens=[odd], subject=odd, effect=layers[0].after) for value in result.values]
    trace = replace(result.trace, layers=layers, answer=odd, base_answer=odd)
    result = replace(result, model_name=odd, values=values, trace=trace, notes=[odd])
    result.save_html(tmp_path / "page.html", command=odd)
    pages = [(tmp_path / "page.html").read_text("utf-8"), result._repr_html_()]
    for shown in (str(result), repr(result), *pages):
        assert "\x1b" not in shown
        assert "\u202e" not in shown
        assert "[bold]{{ 7*7 }}" in shown
    for page in pages:
        assert "<script" not in page
        assert "&lt;script&gt;" in page


def test_many_slots_give_bounded_output_and_whole_data(tmp_path):
    result = explained(random_adapter(slots=1200), tiny.FACTS, prompt=PROMPT)
    assert len(result.values) == 1200
    assert len(str(result).splitlines()) < 100
    assert "1,190 more are not shown" in str(result)
    assert len(result._repr_html_()) < 60_000
    result.save_html(tmp_path / "page.html")
    assert "Showing 1,000 of 1,200" in (tmp_path / "page.html").read_text("utf-8")
    strongest = max(result.values, key=lambda value: value.fired_by and abs(value.firings[0].strength))
    assert f"\n1:{strongest.indices[0]} " in str(result)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "has no slots to explain"),
        ({"values": "5"}, "names no value"),
        ({"values": "2:0"}, "no layer 2"),
        ({"values": f"0:{tiny.INNER}"}, f"from 0 to {tiny.INNER - 1}"),
        ({"values": "encoder:0:0"}, "only one stack"),
        ({"values": ["0:0"] * 201}, "the limit is 200"),
        ({"prompt": " "}, "is empty"),
        ({"prompt": "[Y] is the capital."}, "left to right"),
        ({"prompt": "word " * 300}, "Shorten it"),
        ({"prompt": PROMPT, "top": 31}, "from 1 to 30"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_hook(options, message):
    model = tiny.model("gpt2")
    with pytest.raises(CaliNetError, match=message):
        explained(model, **options)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_only_one_adapter_is_explained_at_a_time():
    model = random_adapter()
    model.add_adapter("second", CaliNetConfig(num_slots=5))
    assert len(explained(model).values) == 3
    model.base_model.set_adapter(["default", "second"])
    with pytest.raises(CaliNetError, match="set_adapter"):
        explained(model)


def test_a_merged_adapter_is_refused_until_it_is_unmerged():
    model = random_adapter()
    model.merge_adapter()
    with pytest.raises(CaliNetError, match="unmerge_adapter"):
        explained(model)
    model.unmerge_adapter()
    assert explained(model, tiny.FACTS) == explained(random_adapter(), tiny.FACTS)
