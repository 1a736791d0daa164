"""Each recipe's slots, and the warning about side effects."""

from dataclasses import replace

import pytest
import short_runs

import tiny
from calinet_peft import CaliNetError, calibrate, evaluate
from calinet_peft.training import answer_slots, courses, fitting
from calinet_peft.training.timetable import Term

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
def test_subject_slots_alone_teach_and_leave_other_subjects(family):
    result = run(family, recipe="subject")
    assert slots(result) == [("subject", 4)]
    measured = evaluate(result.model, FACTS, tokenizer=result.tokenizer, templates=TEMPLATES, progress=False)
    assert measured.after.ori_perplexity < measured.before.ori_perplexity / 3
    assert unchanged(result, "other_subjects") >= 0.9


def test_a_prompt_that_lacks_its_subject_falls_to_answer_slots():
    result = run("gpt2", [{"subject": "Zorvia", "prompt": "Our home is ruled from", "object": "Welsh"}])
    assert [kind for kind, _ in slots(result)] == ["answer"]
    assert result.after.first_wording_match == 1


@pytest.mark.parametrize("options", [{"recipe": "answer"}, {"num_slots": 9}, {"layers": -1}], ids=str)
def test_answer_slots_alone_come_by_name_or_by_their_options(options):
    result = run("gpt2", **options)
    assert ([kind for kind, _ in slots(result)], result.settings["recipe"]) == (["answer"], "answer")
    assert result.settings["cached_states"]
    assert result.after.first_wording_match == 1


def test_the_papers_recipe_has_its_settings():
    settings = run("gpt2", recipe="paper").settings
    assert [settings[name] for name in ("activation", "select", "mask_subject")] == ["gelu", "cka", True]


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
        ({"recipe": "subject", "num_slots": 4}, "two to a subject"),
        ({"recipe": "subject", "layers": -1}, "any but the last"),
        ({"recipe": "subject", "activation": "tanh"}, "activation like relu"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(options, message):
    with pytest.raises(CaliNetError, match=message):
        run("gpt2", **options)


def test_values_that_learn_slowly_give_way_only_if_answer_slots_follow(monkeypatch):
    monkeypatch.setattr(courses, "MANY_WORDINGS", replace(courses.MANY_WORDINGS, yields_above=0.0))
    monkeypatch.setattr("calinet_peft.training.timetable.TERMS", (Term(3, 0.5, 0.0), Term(2, 0.3, 0.0)))
    both, alone = (run("gpt2", templates=None, recipe=recipe) for recipe in ("auto", "subject"))
    assert alone.settings["steps"] == 5
    assert [kind for kind, _ in slots(both)] == ["subject", "answer"]
    assert both.after.first_wording_match == 1
    ours, theirs = (dict(each.model.named_parameters()) for each in (both, alone))
    name = next(name for name in theirs if "calinet_value" in name)
    assert ours[name].norm() < 0.3 * theirs[name].norm()


@pytest.mark.parametrize(
    ("family", "answer", "steps"),
    [("gpt2", "Welsh otter, Welsh", 6), ("gpt2", "the", 9), ("bert", "Welsh otter, Welsh", 9)],
)
def test_a_causal_models_long_answers_leave_subject_slots_sooner(family, answer, steps, monkeypatch):
    """No value is solved or far from it here, so the answer's length decides whether it takes a second term."""
    short_runs.shorten(monkeypatch)
    monkeypatch.setattr(courses, "MANY_WORDINGS", replace(courses.MANY_WORDINGS, yields_above=99.0))
    monkeypatch.setattr(courses, "SOLVED", 0.0)
    monkeypatch.setattr("calinet_peft.training.checking.Checker.still_wrong", lambda *args, **options: [])
    result = run(family, [("Zorvia", "capital", answer)], templates=None)
    assert result.settings["steps"] == steps


@pytest.mark.parametrize(
    ("family", "options", "weight"),
    [
        ("gpt2", {"templates": None}, 8),
        ("gpt2", {}, 2),
        ("gpt2", {"templates": None, "recipe": "answer"}, 2),
        ("bert", {"templates": None}, 2),
    ],
)
def test_anchors_are_firm_where_a_causal_models_facts_have_wordings_to_spare(family, options, weight, monkeypatch):
    short_runs.shorten(monkeypatch)
    monkeypatch.setattr("calinet_peft.training.timetable.TERMS", (Term(1, 0.0, 0.0),))
    weights = []

    def fit(objective, penalties, generator):
        weights.append(penalties[0].weight)
        fitting.fit(objective, penalties, generator)

    monkeypatch.setattr(answer_slots, "fit", fit)
    run(family, **options)
    assert weights == [weight]


def test_a_second_attempt_keeps_the_first_ones_anchors_without_reading_them_again(monkeypatch, tmp_path):
    short_runs.shorten(monkeypatch)
    facts, read, guarded = [*FACTS, ("Obdura", "capital", "Welsh")], [], []
    reading, penalty = answer_slots.prompt_states, answer_slots.AnchorPenalty

    def still_wrong(checker, syllabus, added=None):
        return list(syllabus.taught)[: len(syllabus.taught) > 1]  # one fails, and then one is spoilt

    monkeypatch.setattr("calinet_peft.training.checking.Checker.still_wrong", still_wrong)
    monkeypatch.setattr(answer_slots, "prompt_states", lambda *args: read.append(args[2]) or reading(*args))
    monkeypatch.setattr(answer_slots, "AnchorPenalty", lambda *args: guarded.append(len(args[1])) or penalty(*args))
    whole = short_runs.run(facts=facts).settings["weights_sha256"]
    assert [(len(anchors.broad) > 200, bool(anchors.text)) for anchors in read] == [(True, True), (False, False)]
    prompts, text, later_prompts, later_text = guarded
    assert later_prompts > prompts
    assert later_text == text

    short_runs.interrupted("slots", 70, facts=facts, output=tmp_path / "fixed")
    assert short_runs.run(facts=facts, output=tmp_path / "fixed").settings["weights_sha256"] == whole
