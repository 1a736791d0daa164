"""The pretraining example and the benchmark that restores pruned facts, at the smallest size."""

import json
import runpy
import sys
from importlib import import_module
from pathlib import Path

import pytest
import short_runs
import torch
import two_processes

import tiny
from calinet_peft import Probing, probe

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
WORDING = "[X] was born in [Y] ."


@pytest.fixture
def script(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(name, *args):
        monkeypatch.syspath_prepend((EXAMPLES / name).parent)
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    return run


@pytest.mark.parametrize("objective", ["mlm", "rtd"])
def test_pretraining_saves_checkpoints_that_its_probes_score(objective, script):
    Path("text.txt").write_text("Some running text, of no great length.")
    options = f"--objective {objective} --reset --steps 4 --checkpoints 2 --people 5 --layers 1".split()
    with pytest.raises(SystemExit, match="0"):
        script("pretraining/pretrain.py", "text.txt", "run", *options)
    result = probe("run", ["lama", "cats", "blimp"], "run/probes", limit=2, vocabulary="answers", progress=False)
    rows = [(row.step, row.count, row.skipped) for row in result.results if row.subset == "all"]
    assert rows == [(step, count, 0) for step in (2, 4) for count in (4, 2, 2)]


def test_two_processes_train_on_other_sentences_and_stay_alike_through_resets_and_probes(tmp_path):
    (tmp_path / "text.txt").write_text("Some running text, of no great length.")
    done = two_processes.launch(Path(two_processes.__file__).with_name("trained_together.py"), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    for run, resets in {"trainer": 1, "mlm": 2, "rtd": 2}.items():
        assert first[run]["inputs"] != second[run]["inputs"]
        assert first[run]["zeros"] == second[run]["zeros"] == pytest.approx([0.4] * resets, abs=1e-3)
        assert [name for name, weight in first[run]["weights"].items() if weight != second[run]["weights"][name]] == []
    assert [row.step for row in Probing.load(tmp_path / "trainer/probes.json").results] == [0, 2, 4]
    for run in ("mlm", "rtd"):
        assert sorted(path.name for path in (tmp_path / run).iterdir()) == ["checkpoint-5", "probes"]


def test_no_training_sentence_joins_the_words_that_a_probe_pairs(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES / "pretraining")
    world = import_module("world").World(5, seed=0)
    world.save_probes(tmp_path)

    def pair(sentence, first, second):
        words = [word.removesuffix("s") for word in sentence.split()]
        return words[first], words[second]

    plausibility = [line.split("\x01")[1:] for line in (tmp_path / "cats/plausibility.txt").read_text().splitlines()]
    agreement = [json.loads(line) for line in (tmp_path / "blimp/agreement.jsonl").read_text().splitlines()]
    assert not {pair(s, 2, 4) for both in plausibility for s in both} & {pair(s, 2, 4) for s in world.events}
    assert not {pair(row["sentence_good"], 1, 2) for row in agreement} & {pair(s, 1, 2) for s in world.events}


@pytest.fixture
def data(tmp_path):
    """The tiny model's own answers as six facts that it knows, two facts that it does not, and a few pairs."""
    model, words = tiny.model("bert"), tiny.tokenizer("bert")
    rows = []
    for subject in (word.title() for word in sorted(words.vocab) if word.isalpha() and len(word) > 6):
        ids = words(f"{subject} was born in [MASK] .", return_tensors="pt").input_ids
        with torch.no_grad():
            answer = words.decode(model(ids).logits[ids == words.mask_token_id].argmax(1))
        if answer.isalpha() and answer != "Welsh" and all(row["sub_label"] != subject for row in rows):
            rows.append({"sub_label": subject, "obj_label": answer if len(rows) < 6 else "Welsh"})
        if len(rows) == 8:
            break
    for name, text in {
        "lama/relations.jsonl": json.dumps({"relation": "P19", "template": WORDING}),
        "lama/TREx/P19.jsonl": "\n".join(map(json.dumps, rows)),
        "cats/pairs.txt": "0\x01The city is a place.\x01The place is a year.\n0\x01Yes.\x01No, it is not a city.",
        "blimp/pairs.jsonl": json.dumps({"sentence_good": "It is here.", "sentence_bad": "It are here."}),
    }.items():
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_text(text)
    return tmp_path / "data"


def test_restoring_teaches_the_lost_facts_in_other_wordings(script, data, model_folder, monkeypatch, capsys):
    short_runs.shorten(monkeypatch)
    options = ["--amount", 0.6, "--lost", 2, "--top-up", 3, "--longest", 5, "-o", "out", "--json", "result.json", "-q"]
    script("benchmarks/restore.py", data, "--model", model_folder("bert"), *options)
    assert "Calibrating 3 facts" in capsys.readouterr().out
    result, report = (json.loads(Path(name).read_text()) for name in ("result.json", "out/adapter/calibration.json"))

    groups = {row["group"]: row for row in result["groups"]}
    lost, added = groups["Lost, and given to the adapter"], groups["Never known, and given to the adapter"]
    assert (lost["items"], lost["Before"], lost["Pruned"], added["items"], added["Before"]) == (2, 1, 0, 1, 0)
    assert lost["Restored"] > 0
    assert [fact["object"] == "Welsh" for fact in report["facts"]] == [False, False, True]
    [taught] = report["settings"]["templates"]
    assert "[X] is a native of [Y]." in taught["templates"]
    assert "[X] was born in [Y]." not in taught["templates"]
    again = probe([model_folder("bert"), "out/pruned", "out/adapter"], "lama", data, progress=False)
    figures = [row.value for row in again.results if row.subset == "all"]
    assert [rows[0]["value"] for rows in result["probes"].values()] == figures
    assert [(row["task"], row["items"]) for row in result["changes"]] == [("cats", 1), ("blimp", 1)]
