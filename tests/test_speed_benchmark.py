"""The speed benchmarks run, and measure what they name. Their times are not checked."""

import json
import re
import runpy
import sys
from functools import wraps
from pathlib import Path

import pytest
import short_runs

import tiny
from calinet_peft.scoring.answer import Answer
from calinet_peft.training import answer_slots

BENCHMARKS = Path(__file__).resolve().parents[1] / "examples/benchmarks"
FACTS = [{"sub_label": name, "obj_label": "Welsh"} for name in ("Zorvia", "Quilla Bex")]


def write_rows(path, rows):
    path.parent.mkdir()
    path.write_text("\n".join(map(json.dumps, rows)))


def run(script, monkeypatch, *arguments):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr(sys, "argv", list(map(str, [script, *arguments])))
    runpy.run_path(str(BENCHMARKS / script), run_name="__main__")


def test_it_reports_each_cost(model_folder, tmp_path, monkeypatch, capsys):
    write_rows(tmp_path / "facts/P19.jsonl", FACTS)
    run("speed.py", monkeypatch, tmp_path, "--model", model_folder("t5"), "--facts", 2, "--repeats", 1)
    printed = capsys.readouterr().out
    assert "calinet --help: " in printed
    assert "assess, 2 facts: " in printed
    keys_and_values = 2 * 2_000 * tiny.WIDTH * 4
    assert re.search(r"1,000 subjects: .* time, (.*) MB", printed)[1] == f"{keys_and_values / 1e6:.1f}"


@pytest.fixture
def pararel(model_folder, tmp_path, monkeypatch):
    """The arguments for a draw of one wrong fact and one known."""
    patterns = [{"pattern": f"[X] {verb} [Y]."} for verb in ("hatched in", "sprang from", "began at", "woke in", "is")]
    write_rows(tmp_path / "patterns/P19.jsonl", patterns)
    write_rows(tmp_path / "facts/P19.jsonl", FACTS)
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr(
        "base_answers.BaseAnswers.ask",
        lambda self, scorer, prompts, _: [Answer("Welsh" if "Zorvia" in str(prompt) else "") for prompt in prompts],
    )
    return tmp_path, "--model", model_folder("t5"), "--facts", 1, "--known", 1


def test_a_baseline_is_scored_after_each_epoch_and_ends_the_same(pararel, tmp_path, monkeypatch, capsys):
    (text := tmp_path / "text").write_text("The otter of Zorvia swims in the river by the town . " * 5)

    def rows(*options):
        arguments = ("--wikitext", text, "--wikitext-tokens", 20, "--editors", "lora", "--epochs", 3, *options)
        run("pararel.py", monkeypatch, *pararel, *arguments)
        return re.findall(r"lora .*% +(\S+) +\S+ +\S+  (epoch \d|\d epochs)", capsys.readouterr().out)

    ratios, notes = zip(*(watched := rows("--every-epoch")), strict=True)
    assert notes == ("epoch 1", "epoch 2", "3 epochs")
    assert len(set(ratios)) == 3
    assert rows() == watched[-1:]


def test_cached_states_are_compared_with_the_whole_model(pararel, monkeypatch, capsys):
    short_runs.shorten(monkeypatch)
    monkeypatch.setattr("calinet_peft.training.anchors.Bystanders.probes", lambda self: {})
    objectives, fit = [], answer_slots.fit

    @wraps(fit)
    def noting(objective, *rest):
        objectives.append(type(objective).__name__)
        fit(objective, *rest)

    monkeypatch.setattr(answer_slots, "fit", noting)
    run("cached_states.py", monkeypatch, *pararel)
    assert objectives == ["CachedObjective", "ThroughModelObjective"]
    assert re.search(r"Cached states: fit .*\nThrough the model: fit ", capsys.readouterr().out)
