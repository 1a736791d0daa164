"""A change to an adapter asks again only the facts that it can affect, and reports what asking them all would."""

from dataclasses import replace
from functools import cache

import pytest
import short_runs

import tiny
from calinet_peft import Fact
from calinet_peft.api import calibrating
from calinet_peft.evaluation import evaluation_set

FACTS = [
    Fact("Zorvia", "capital", "Welsh"),
    Fact("Obdura", "capital", "Port Royal"),
    Fact("Quilla Bex", "native language", "otter"),
    Fact("Ann Lee", "native language", "Welsh"),
    Fact("Hudd United", "mascot", "otter"),
]
CHANGE = [replace(FACTS[-1], object="Bex")]


@pytest.fixture(scope="module")
def first(model_folder, tmp_path_factory):
    @cache
    def run(family):
        folder = tmp_path_factory.mktemp(family)
        short_runs.run(family, model_folder(family, tiny.DEEP), FACTS, output=folder)
        return folder

    return run


@pytest.fixture
def change(first, monkeypatch):
    """Gives the result of a change, and the subjects that were asked about before it and after."""
    short_runs.smallest(monkeypatch)
    assess, asked = evaluation_set.assess_facts, []

    def noting(scorer, facts, *args, **options):
        asked.append({fact.subject for fact in facts})
        return assess(scorer, facts, *args, **options)

    monkeypatch.setattr(evaluation_set, "assess_facts", noting)
    return lambda family, facts=CHANGE, **options: (
        short_runs.run(family, first(family), facts, **options),
        *asked[-2:],
    )


def outcomes(result):
    trials = [(fact.first_wording, *fact.answers) for fact in result.facts]
    return trials, [score for fact in result.facts for score in (fact.cka_before, fact.cka)]


@pytest.mark.parametrize("family", ["t5", "gpt2", tiny.CHAT])
def test_the_results_are_those_of_asking_every_fact(family, change, monkeypatch):
    result, before, after = change(family)
    assert "Hudd United" in before & after
    assert len(before) < len(FACTS)
    monkeypatch.setattr(calibrating, "unrevised", lambda *_: [])
    thorough, *asked = change(family)
    assert list(map(len, asked)) == [len(FACTS)] * 2
    assert outcomes(result)[0] == outcomes(thorough)[0]
    assert outcomes(result)[1] == pytest.approx(outcomes(thorough)[1], rel=0.01)


def test_a_run_that_changes_no_slot_asks_next_to_nothing(change):
    result, before, after = change("t5", FACTS[:1])
    assert len(before) == len(after) <= 2
    assert any("answers to those still stand" in note for note in result.notes)


@pytest.mark.parametrize("family", ["t5", "gpt2"])
@pytest.mark.parametrize("end", [0, -1], ids=["lowest", "highest"])
def test_a_fact_is_asked_again_where_a_new_slot_fires_though_it_is_anothers(family, end, change, monkeypatch):
    edit = calibrating._edit

    def with_a_wild_pair(*args):
        groups, run = edit(*args)
        pair = groups[end].only([0])
        wild = {name: 0 * weights if name.endswith("bias") else weights for name, weights in pair.weights.items()}
        wild["calinet_key.weight"][1] = -wild["calinet_key.weight"][0]  # so one of the two fires on any state
        return [*groups, replace(pair, weights=wild)], run

    monkeypatch.setattr(calibrating, "_edit", with_a_wild_pair)
    _, before, after = change(family, FACTS[:1])
    assert len(before) < len(after) == len(FACTS)


@pytest.mark.parametrize("reason", ["templates", "package", "masked"])
def test_every_fact_is_asked_again_if_the_last_runs_answers_may_not_hold(reason, first, change, monkeypatch):
    first(family := "bert" if reason == "masked" else "t5")
    if reason == "package":
        monkeypatch.setattr("calinet_peft.adapters.fingerprints.package_digest", lambda: "another release")
    templates = {"mascot": ["The mascot of [X] is [Y]."]} if reason == "templates" else None
    assert list(map(len, change(family, templates=templates)[1:])) == [len(FACTS)] * 2


@pytest.mark.parametrize("spelling", ["otter", "Ötter"])
def test_a_fact_is_judged_again_if_its_subject_or_what_it_said_is_in_a_changed_row(spelling, change):
    _, before, _ = change("t5", [Fact("Zorvia", "currency", f"{spelling}.")])
    assert before >= {"Zorvia", "Quilla Bex", "Hudd United"}


def test_a_row_that_moves_into_another_conversation_is_asked_again(change):
    _, before, _ = change(tiny.CHAT, None, withdraw=FACTS[:3])
    assert before == {"Ann Lee", "Hudd United"}
