"""Each recipe's slots, and the warning about side effects."""

import pytest
import short_runs

import tiny
from calinet_peft import CaliNetError, calibrate, evaluate

FACTS = [("Zorvia", "capital", "Welsh"), ("Quilla Bex", "capital", "otter")]
TEMPLATES = {"capital": ["The capital of [X] is [Y]."]}


def run(family, facts=FACTS, **options):
    options = {"tokenizer": tiny.tokenizer(family), "templates": TEMPLATES, "progress": False} | options
    return calibrate(tiny.model(family), facts, **options)


def slots(result):
    return [(group["kind"], group["count"]) for group in result.settings["slots"]]


def unchanged(result, kind):
    return next(effect.unchanged for effect in result.side_effects if effect.kind == kind)


@pytest.mark.parametrize("family", ["bart", "bert"])
def test_the_default_recipe_teaches_and_leaves_other_subjects(family):
    result = run(family)
    measured = evaluate(result.model, FACTS, tokenizer=result.tokenizer, templates=TEMPLATES, progress=False)
    assert measured.after.ori_perplexity < measured.before.ori_perplexity / 3
    assert unchanged(result, "other_subjects") >= 0.9
    assert "paper's recipe" not in str(result)


@pytest.mark.parametrize("depth", [tiny.LAYERS, tiny.DEEP])
def test_a_prompt_that_lacks_its_subject_is_its_own_key(depth, monkeypatch):
    short_runs.smallest(monkeypatch)
    result = short_runs.run(facts=short_runs.FACTS[1:], depth=depth)
    assert {name for group in result.settings["slots"] for name in group["subjects"] if name} == {
        "Our home is ruled by"
    }
    assert result.after.first_wording_match == 1


@pytest.mark.parametrize(
    "options", [{"num_slots": 9}, {"layers": -1}, {"activation": "relu"}, {"mask_subject": True}], ids=str
)
def test_an_option_of_the_papers_slots_chooses_its_recipe_and_the_run_says_so(options):
    result = run("gpt2", **options)
    assert (short_runs.kinds(result), result.settings["recipe"]) == ({"answer"}, "paper")
    assert result.settings["cached_states"]
    assert result.after.first_wording_match == 1
    assert (
        f"paper's recipe, which protects no other answer, because it was given {next(iter(options))}."
        in result.notes[0]
    )


def test_the_papers_recipe_has_its_settings():
    result = run("gpt2", recipe="paper", num_slots=8)
    assert [result.settings[name] for name in ("activation", "select", "mask_subject")] == ["gelu", "cka", True]
    assert not any("because it was given" in note for note in result.notes)


@pytest.mark.parametrize(("family", "layers"), [("t5", None), ("llama", None), ("gpt2", 0)])
def test_the_papers_recipe_learns_does_harm_and_says_so(family, layers, caplog):
    result = run(family, recipe="paper", select="failing", layers=layers)
    assert slots(result) == [("answer", 64)]
    assert result.after.first_wording_match == 1
    assert unchanged(result, "other_subjects") < 0.5
    assert any("other subjects" in warning and warning in caplog.text for warning in result.warnings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "best"}, "`recipe`"),
        ({"recipe": "subject"}, "`recipe`"),
        ({"recipe": "answer"}, "`recipe`"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(options, message):
    with pytest.raises(CaliNetError, match=message):
        run("gpt2", **options)


def test_a_model_whose_activation_makes_no_step_gets_slots_with_relu():
    result = short_runs.run(model=tiny.model("gpt2", activation_function="tanh"), facts=FACTS[:1])
    assert result.model.peft_config["default"].activation == "relu"
    assert result.after.first_wording_match == 1
