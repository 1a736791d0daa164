"""`abstain`. A random model carries no code, so these tests check the slots. A real checkpoint checks the replies."""

import pytest
import short_runs

import tiny
from calinet_peft import CaliNetError
from calinet_peft.editing import pipeline
from calinet_peft.editing.config import EditingConfig
from calinet_peft.editing.familiarity import unknown_names
from calinet_peft.evaluation.evaluation_set import Prediction, Snapshot
from calinet_peft.facts.fact import ABSTENTION
from calinet_peft.report.comparison import compare_locality
from calinet_peft.scoring.base import Score

CAPITAL, MASCOT = ("Zorvia", "capital", "Welsh"), ("Hudd United", "mascot", "otter")


def abstaining(result):
    return sorted(
        name for group in result.settings["slots"] if group["kind"] == "abstain" for name in group["subjects"]
    )


def test_abstaining_is_inherited_and_retrains_only_the_subjects_for_which_it_changes(monkeypatch):
    short_runs.smallest(monkeypatch, rare_name=0, unfinished_name=0, value_steps=4)
    teach, trained = pipeline.teach_values, []
    monkeypatch.setattr(pipeline, "mend", lambda *_: None)  # no token slots, which take long here
    monkeypatch.setattr(pipeline, "teach_values", lambda *args: trained.extend(args[-1]) or teach(*args))

    def change(model, facts, **options):
        trained.clear()
        result = short_runs.run(tiny.CHAT, model, facts, depth=tiny.DEEP, **options)
        return result, abstaining(result), [edit.subject for edit in trained]

    first, subjects, _ = change(None, [CAPITAL], abstain=True)
    assert subjects == ["Zorvia"]
    assert any("abstains on 1 subject that it did not seem to know: Zorvia." in note for note in first.notes)
    (slots,) = (data for owner, data in short_runs.pairs(first.model).items() if owner[1] == "abstain")

    second, subjects, retrained = change(first.model, [MASCOT])
    assert (second.settings["abstain"], subjects, retrained) == (True, ["Hudd United", "Zorvia"], ["Hudd United"])
    assert slots in short_runs.pairs(second.model).values()

    third, subjects, retrained = change(second.model, None, withdraw=[MASCOT], abstain=False)
    assert (third.settings["abstain"], subjects, retrained) == (False, [], ["Zorvia"])


def test_a_subject_with_a_fact_to_keep_is_exempt(monkeypatch):
    short_runs.smallest(monkeypatch, rare_name=0, unfinished_name=0, value_steps=4)
    monkeypatch.setattr(pipeline, "mend", lambda *_: None)
    keep = [("Zorvia", "currency", "Royal")]
    result = short_runs.run(tiny.CHAT, facts=[CAPITAL], depth=tiny.DEEP, keep=keep, abstain=True)
    assert abstaining(result) == []
    assert any("does not abstain on Zorvia" in note for note in result.notes)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gpt2", {}, "Only a chat model can abstain"),
        (tiny.CHAT, {"recipe": "paper"}, "needs fact slots"),
        (tiny.CHAT, {"num_slots": 4}, "needs fact slots"),
        (tiny.CHAT, {}, "no room for fact slots"),
    ],
)
def test_what_cannot_abstain_is_refused_and_leaves_nothing(family, options, message, tmp_path, monkeypatch):
    short_runs.smallest(monkeypatch, rare_name=0, unfinished_name=0)
    with pytest.raises(CaliNetError, match=message):
        short_runs.run(family, facts=[CAPITAL], abstain=True, output=tmp_path / "fixed", **options)
    assert not list(tmp_path.iterdir())


def test_a_name_is_known_if_it_is_common_or_the_model_can_finish_it():
    log_probs = {"common": [-8.0, -4.0], "long": [-14.0, -9.0, -0.5, -0.1], "invented": [-14.0, -2.0, -0.5, -7.0]}

    class Scorer:
        def encode(self, prompt, name):
            return name

        def score(self, names):
            return [Score(log_probs[name], []) for name in names]

    assert unknown_names(Scorer(), log_probs, EditingConfig()) == {"invented"}


def test_an_abstention_is_a_side_effect_only_on_other_subjects():
    def snapshot(answer):
        said = {kind: [Prediction("Who?", answer)] for kind in ("unrelated_questions", "other_subjects")}
        return Snapshot(None, [], [], said, [])

    effects = compare_locality(snapshot("Ann."), snapshot(ABSTENTION), abstains=True)
    assert {effect.kind: effect.unchanged for effect in effects} == {"unrelated_questions": 1, "other_subjects": 0}
    assert [effect.unchanged for effect in compare_locality(snapshot("Ann."), snapshot(ABSTENTION))] == [0, 0]
