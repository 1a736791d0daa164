"""`sweep_pruning` and `calinet prune --sweep`."""

import json

import pytest
import transformers

import tiny
from calinet_peft import CaliNetError, PruningSweep, probe, prune, sweep_pruning


def figures(rows):
    return {(row.task, row.subset): row.value for row in rows}


def test_each_amount_scores_as_the_model_that_prune_saves(tmp_path):
    model, tasks = tiny.model("gpt2"), ["blimp", "pep3k"]
    options = {"tokenizer": tiny.tokenizer("gpt2"), "progress": False}
    result = sweep_pruning(model, tasks, amounts=[0.7, 0, 0.3], per_layer=True, **options)
    tiny.assert_untouched(model, "gpt2")
    assert list(dict.fromkeys(row.amount for row in result.results)) == [0, 0.3, 0.7]

    before = figures(probe(model, tasks, **options).results)
    for amount in (0.3, 0.7):
        folder = prune(model, amount, tmp_path / str(amount), per_layer=True, **options).folder
        after = figures(probe(folder, tasks, **options).results)
        rows = [row for row in result.results if row.amount == amount]
        assert figures(rows) == after != before
        losses = [(before[key] - after[key]) / before[key] if before[key] else None for key in after]
        assert [row.relative_loss for row in rows] == pytest.approx(losses)
    change = after["pep3k", "all"] / before["pep3k", "all"] - 1
    assert f"{after['pep3k', 'all']:.1%} ({change:+.1%})" in str(result)


def test_the_command_sweeps_four_amounts_and_saves_no_model(calinet, model_folder, tmp_path):
    code, out, _ = calinet(model_folder("bert"), "--sweep", "--limit", 1, "--json", "s.json", "--plot", "s.svg", "-q")
    assert code == 0
    assert {file.name for file in tmp_path.iterdir()} == {"s.json", "s.svg"}
    assert "40% pruned" in (tmp_path / "s.svg").read_text()
    rows = json.loads((tmp_path / "s.json").read_text())["results"]
    assert {row["amount"] for row in rows} == {0, 0.1, 0.2, 0.3, 0.4}
    assert {row["task"] for row in rows} == {"lama", "cats", "blimp"}
    assert {row["relative_loss"] for row in rows if row["task"] == "lama"} == {None}  # it never knew a fact
    assert f"{PruningSweep.load('s.json')}\n" == out


def test_a_discriminator_is_pruned_and_stays_one(tmp_path):
    transformers.ElectraForPreTraining(tiny.model("electra").config).save_pretrained(tmp_path / "whole")
    tiny.tokenizer("electra").save_pretrained(tmp_path / "whole")
    result = prune(tmp_path / "whole", 0.2, tmp_path / "pruned")
    assert "discriminator_predictions.dense" in [layer.name for layer in result.layers]
    assert transformers.AutoConfig.from_pretrained(tmp_path / "pruned").architectures == ["ElectraForPreTraining"]


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("The amount is 30", "--sweep --amount 0.1 --amount 30"),
        ("an amount above 0", "--sweep --amount 0"),
        ("saves no model", "--sweep -o pruned"),
        ("no task 'glue'", "--sweep --task glue"),
        ("no known format", "--sweep --plot plot.bmp"),
        ("--task is for a sweep", "--task lama --amount 0.2 -o pruned"),
        ("Give --amount once", "-o pruned"),
        ("Give --amount once", "--amount 0.1 --amount 0.2 -o pruned"),
        ("Give -o DIR", "--amount 0.2"),
    ],
)
def test_mistakes_are_refused_before_the_model_is_sought(message, arguments, calinet):
    code, out, err = calinet("no/model", *arguments.split())
    assert (code, out) == (2, "")
    assert message in err


def test_amounts_must_be_a_list():
    with pytest.raises(CaliNetError, match="Give a list"):
        sweep_pruning("no/model", "lama", amounts=0.2)
