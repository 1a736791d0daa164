"""The benchmarks that give times run, and measure what they name. The times are not checked."""

import json
import math
import re
import runpy
import sys
from importlib import import_module
from pathlib import Path

import pytest

import tiny
from calinet_peft import Fact
from calinet_peft.facts.template import Prompt
from calinet_peft.scoring.answer import Answer

BENCHMARKS = Path(__file__).resolve().parents[2] / "examples/benchmarks"
FACTS = [{"sub_label": name, "obj_label": "Welsh"} for name in ("Zorvia", "Quilla Bex")]


def write_rows(path, rows):
    path.parent.mkdir()
    path.write_text("\n".join(map(json.dumps, rows)))


def run(script, monkeypatch, *arguments):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr(sys, "argv", list(map(str, [script, *arguments])))
    runpy.run_path(str(BENCHMARKS / script), run_name="__main__")


def test_an_editing_benchmark_scores_the_merged_model_in_each_dtype(model_folder, tmp_path, monkeypatch, capsys):
    (tmp_path / "text").write_text("The capital of Zorvia is a big town on the river . " * 8)
    monkeypatch.syspath_prepend(BENCHMARKS)
    comparison, marks = import_module("comparison"), import_module("marking").Marks

    def score(scorer):
        (found,) = scorer.score([scorer.encode(Prompt.parse("The capital of Zorvia is"), "Welsh")])
        return marks({"Likelihood": math.exp(found.log_probs[0])})

    parser = comparison.with_merging(comparison.argument_parser("", "FILE", str(model_folder("gpt2")), 1))
    options = [
        tmp_path,
        "--wikitext",
        tmp_path / "text",
        "--wikitext-tokens",
        64,
        "--editors",
        "lora",
        "--lora-rate",
        0.1,
    ]
    args = parser.parse_args([*map(str, options), "--merged", "float32", "bfloat16"])
    comparison.compare(
        args, lambda base: comparison.Task([Fact("Zorvia", "capital", "Welsh")], None, score, score(base))
    )
    rows = re.findall(r"(?m)^ *(\w+) +([\d.]+)%", capsys.readouterr().out)
    assert [name for name, _ in rows] == ["unedited", "bfloat16", "lora", "float32", "bfloat16"]
    before, _, adapter, merged, rounded = (float(share) for _, share in rows)
    assert before < adapter == merged == pytest.approx(rounded, rel=0.2)


def test_it_reports_each_cost(tmp_path, monkeypatch, capsys):
    write_rows(tmp_path / "facts/P19.jsonl", FACTS)
    tiny.model("gpt2", num_hidden_layers=tiny.DEEP).save_pretrained(tmp_path / "model")
    tiny.tokenizer("gpt2").save_pretrained(tmp_path / "model")
    run("speed.py", monkeypatch, tmp_path, "--model", tmp_path / "model", "--facts", 2, "--repeats", 1)
    printed = capsys.readouterr().out
    assert "calinet --help: " in printed
    assert "assess, 2 facts: " in printed
    keys_and_values = 10 * 1_000 * (2 * tiny.WIDTH + 1) * 4
    assert re.search(r"1,000 subjects, one fact each: .* time, (.*) MB", printed)[1] == f"{keys_and_values / 1e6:.1f}"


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


def test_the_floor_reads_every_wording_before_and_after_a_job(pararel, tmp_path, monkeypatch, capsys):
    (text := tmp_path / "text").write_text("The otter of Zorvia swims in the river by the town . " * 5)
    passes = []
    monkeypatch.setattr("floor.BATCH_TOKENS", 2)
    monkeypatch.setattr("floor.forward", lambda _, examples, batches: passes.append(len(examples) - len(batches)))
    run("pararel.py", monkeypatch, *pararel, "--wikitext", text, "--wikitext-tokens", 20, "--editors", "lora")
    assert passes[0] > 0
    assert passes[1:] == [0, 0]
    assert re.search(r"floor [\d.]+, [\d.]+ s", capsys.readouterr().out)
