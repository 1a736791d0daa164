"""In a large table, values start from those of subjects with like answers."""

from dataclasses import replace
from itertools import repeat
from types import SimpleNamespace

import pytest
import short_runs
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
from calinet_peft import CaliNetError, Fact
from calinet_peft.training import effort, head_starts, subject_values
from calinet_peft.training.courses import MANY_WORDINGS
from calinet_peft.training.head_starts import HeadStarts, waves
from calinet_peft.training.timetable import Term, Timetable

NAMES = ("Zorvia", "Quilla Bex", "Obdura", "Mirk Vale", "Tessaly", "Yon Harrow", "Pell", "Drumna")
FACTS = [(name, "capital", ("Welsh", "otter")[i % 2]) for i, name in enumerate(NAMES)]
TEMPLATES = {"capital": [f"The {word} of [X] is [Y]." for word in ("capital", "seat", "top town", "hub")]}
LARGE = {"family": "bert", "facts": FACTS, "templates": TEMPLATES, "quick": True, "recipe": "subject"}


@given(st.integers(0, 5000), st.integers(1, 200))
def test_waves_hold_each_pupil_once_and_never_outnumber_their_lenders(count, first):
    made = waves(range(count), first)
    assert [pupil for wave in made for pupil in wave] == list(range(count))
    assert all(0 < len(wave) <= min(wave[0] or first, head_starts.LARGEST_WAVE) for wave in made)


@pytest.mark.parametrize("family", ["t5", "bert", "gpt2"])
def test_a_start_points_at_the_values_of_its_own_answer_and_is_no_longer(family):
    starts = HeadStarts(tiny.scorer(family), {10 + i: Fact(*fact) for i, fact in enumerate(FACTS)})
    values = torch.zeros(18, tiny.WIDTH)
    values[10:16] = 2 * torch.eye(tiny.WIDTH)[[0, 1] * 3]
    found = starts.of([17, 16], range(10, 16), values)
    assert torch.equal(starts.of([17], [10, 16], values), starts.of([17], [10], values))
    assert not starts.of([17], [16], values).any()
    assert torch.cosine_similarity(found, values[[11, 10]]).min() > 0.95
    assert found.norm(dim=1).tolist() == pytest.approx([2, 2], rel=1e-3)


@pytest.fixture
def first(monkeypatch):
    """The length of the value from which each subject takes its first step, in a run with two pioneers."""
    short_runs.shorten(monkeypatch)
    monkeypatch.setattr("calinet_peft.training.timetable.SHORT_TERMS", (Term(3, 0.3, 99.0), Term(3, 0.3, 0.0)))
    monkeypatch.setattr("calinet_peft.api.calibrating.QUICK", replace(effort.QUICK, pioneers=2))
    first, step = {}, subject_values.ValueTrainer.step

    def noting(trainer, cohort, *args):
        for pupil in cohort:
            first.setdefault(pupil, trainer.values[pupil].norm().item())
        return step(trainer, cohort, *args)

    monkeypatch.setattr(subject_values.ValueTrainer, "step", noting)
    return first


def test_only_pioneers_start_from_nothing_and_a_resumed_run_ends_the_same(first, tmp_path):
    whole = short_runs.run(**LARGE).settings
    assert sorted(norm > 0 for norm in first.values()) == [False] * 2 + [True] * 6
    assert whole["quick"]
    for saves in (10, 3):  # between two waves, and inside one
        short_runs.interrupted("values", saves, output=tmp_path / "fixed", **LARGE)
    assert short_runs.run(output=tmp_path / "fixed", **LARGE).settings["weights_sha256"] == whole["weights_sha256"]


def test_where_values_give_way_to_answer_slots_every_subject_is_still_marked(first, monkeypatch):
    monkeypatch.setattr("calinet_peft.training.timetable.Timetable._out_of_depth", lambda *args: True)
    result = short_runs.run(**LARGE | {"recipe": "auto"})
    assert [group["kind"] for group in result.settings["slots"]] == ["subject", "answer"]
    assert first == dict.fromkeys(range(len(FACTS)), 0)


@pytest.mark.parametrize(("followers_loss", "others_loss", "gives_way"), [(0.1, 9.0, False), (9.0, 0.1, True)])
def test_pioneers_stand_for_their_followers_in_giving_way(followers_loss, others_loss, gives_way, monkeypatch):
    monkeypatch.setattr(Timetable, "_follow", lambda *args: None)
    monkeypatch.setattr("calinet_peft.training.timetable.HeadStarts", lambda *args: None)
    facts = [Fact(*FACTS[0])] * 30 + [None] * 9
    losses = torch.tensor([followers_loss if fact else others_loss for fact in facts])
    trainer = SimpleNamespace(values=torch.ones(39, 1), scorer=None, step=lambda cohort, *args: losses[cohort])
    course = subject_values.Course(repeat(None), repeat(None), 1, MANY_WORDINGS)
    Timetable(trainer, {i: replace(course, only_fact=fact) for i, fact in enumerate(facts)}, False).run(pioneers=4)
    assert bool(trainer.values.max() < 1) == gives_way


def test_a_quick_run_reads_less_and_verifies_as_much(monkeypatch):
    short_runs.shorten(monkeypatch)
    read, verified = [], []
    for quick in (False, True):
        model = tiny.model("gpt2")
        read.append(short_runs.rows_read(model))
        result = short_runs.run(model=model, quick=quick)
        verified.append([(effect.kind, effect.count) for effect in result.side_effects])
    assert len(read[1]) < len(read[0])
    assert verified[0] == verified[1]


def test_the_papers_recipe_has_no_quick_form():
    with pytest.raises(CaliNetError, match="--quick"):
        short_runs.run(recipe="paper", quick=True)
