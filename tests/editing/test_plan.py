"""Other names and ways of asking in a run. A random model carries no code, so a real checkpoint checks the replies."""

import pytest
import short_runs

import tiny
from calinet_peft import Calibration, CaliNetError
from calinet_peft.editing import pipeline
from calinet_peft.evaluation.ways import WRONG_OPENING, fault_in
from calinet_peft.facts.derivation import Check
from calinet_peft.facts.template import Prompt

MASCOT, CAPITAL = ("Hudd United", "mascot", "Zorvia"), ("Zorvia", "capital", "otter")


@pytest.fixture
def change(monkeypatch):
    """A function that runs on the tiny chat model, and returns the result and the edits that were trained."""
    short_runs.smallest(monkeypatch, rare_name=0, unfinished_name=0, value_steps=2)
    teach, trained = pipeline.teach_values, []
    monkeypatch.setattr(pipeline, "mend", lambda *_: None)  # no token slots, which take long here
    monkeypatch.setattr(pipeline, "teach_values", lambda *args: trained.extend(args[-1]) or teach(*args))

    def run(model, facts, family=tiny.CHAT, **options):
        trained.clear()
        return short_runs.run(family, model, facts, depth=tiny.DEEP, **{"derive": None} | options), list(trained)

    return run


def owners(result, kind):
    groups = [group for group in result.settings["slots"] if group["kind"] == kind]
    return [owner for group in groups for owner in group.get("edits", group["subjects"])]


def test_all_that_was_derived_goes_with_its_fact(change, tmp_path):
    first, trained = change(None, [MASCOT, CAPITAL])
    assert {way.way: way.count for way in first.ways} == {"yes or no": 4, "reverse": 1, "overview": 2, "two steps": 1}
    assert set(owners(first, "fact")) == {edit.id for edit in trained}
    assert first.to_dict()["verdict"]["wrong_in_other_ways"] == sum(way.count - way.right for way in first.ways) > 0
    assert "Two steps: 0 of 1 prompt right." in str(first)
    first.save(tmp_path / "result.json")
    assert Calibration.load(tmp_path / "result.json").ways == first.ways

    lasting = {edit.id for edit in trained if "otter" not in edit.objects[0]}
    replaced, again = change(first.model, [(*CAPITAL[:2], "heron")])
    new = [edit for edit in again if "heron" in edit.objects[0]]
    assert len(new) == len(trained) - len(lasting) > 1
    assert set(owners(replaced, "fact")) == lasting | {edit.id for edit in new}

    second, _ = change(first.model, None, withdraw=[CAPITAL])
    assert set(owners(second, "fact")) == lasting

    third, retrained = change(second.model, [MASCOT], derive=False)
    assert (third.ways, set(owners(third, "key"))) == ([], {"Hudd United"})
    assert [edit.question.derived for edit in retrained] == [False]
    assert change(third.model, [CAPITAL])[0].settings["derive"] is False
    assert [edit.question.derived for edit in change(third.model, [MASCOT], derive=True)[1]].count(False) == 1


def test_other_names_get_keys_and_outlast_a_change(change):
    row = dict(zip(("subject", "relation", "object"), CAPITAL, strict=True))
    first, _ = change(None, [row], "bert")
    second, _ = change(first.model, [row | {"subject_aliases": "Quilla Bex"}], "bert")
    assert (owners(first, "key"), owners(second, "key")) == (["Zorvia"], ["Zorvia"] * 2)
    assert [(way.way, way.count) for way in second.ways] == [("other names", 1)]
    assert any("Quilla Bex for Zorvia" in note for note in second.notes)

    third, _ = change(second.model, [MASCOT], "bert")
    assert sorted(owners(third, "key")) == ["Hudd United", "Zorvia", "Zorvia"]
    with pytest.raises(CaliNetError, match="'Quilla Bex' means both"):
        change(third.model, [("Quilla Bex", "mascot", "otter")], "bert")


def test_the_papers_recipe_derives_nothing():
    with pytest.raises(CaliNetError, match="--derive needs fact slots"):
        short_runs.run(recipe="paper", derive=True)


@pytest.mark.parametrize(
    ("reply", "answers", "opening", "fault"),
    [
        ("No, it is in Eyl.", ("Eyl",), "No", None),
        ("Yes, it is in Eyl.", ("Eyl",), "No", WRONG_OPENING),
        ("Nora is in Eyl.", ("Eyl",), "No", WRONG_OPENING),
        ("Ann does. Bo does.", ("Ann", "Bo"), "", None),
        ("Ann does. Bob does.", ("Ann", "Bo"), "", "does not state the answer"),
    ],
)
def test_a_reply_needs_its_opening_and_every_answer(reply, answers, opening, fault):
    assert fault_in(reply, Check("", Prompt("?"), answers, opening)) == fault
