from collections import Counter
from dataclasses import replace

import pytest
import short_runs

import tiny
from calinet_peft.adapters.previous import held_by
from calinet_peft.editing import estimate
from calinet_peft.editing.data import Sampler
from calinet_peft.editing.estimate import Estimate, adapter_bytes, estimate_fact_slots, estimate_paper_slots
from calinet_peft.editing.paper.training import train_paper_slots
from calinet_peft.editing.requests import edits_of
from calinet_peft.editing.slots import select
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.template import Prompt
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.models.loading import load
from calinet_peft.runtime.memory import CPU, Allocations
from calinet_peft.scoring import make_scorer
from calinet_peft.tuner.ffn import find_ffns


def estimated(monkeypatch, family="llama", facts=2, held=0, profiled=True, config=tiny.EDITING, slowness=1, **settings):
    """For an adapter that has `held` facts already, by a clock that ticks for each row that the model reads."""
    model = tiny.model(family, depth=tiny.DEEP, **settings).requires_grad_(False)
    scorer, rows = make_scorer(model, tiny.tokenizer(family)), short_runs.rows_read(model)
    monkeypatch.setattr(estimate, "perf_counter", lambda: slowness * len(rows))
    edits = capitals(scorer, [f"Zorvia {number}" for number in range(held + facts)])
    return estimate_fact_slots(scorer, edits[held:], edits[:held], held, config, profiled, True)


def capitals(scorer, subjects):
    table = [Fact(subject, "capital", "Welsh") for subject in subjects]
    book = Phrasebook({}, scorer.supports, table)
    return edits_of({fact: book.of(fact) for fact in table})


def test_time_follows_the_clock_the_table_and_the_cache(monkeypatch):
    seconds = estimated(monkeypatch).seconds
    assert estimated(monkeypatch, slowness=3).seconds == pytest.approx(3 * seconds)
    assert 10 * seconds < estimated(monkeypatch, facts=40).seconds <= 20 * seconds
    assert estimated(monkeypatch, profiled=False).seconds > 2 * seconds


def test_time_counts_the_keys_of_an_adapter_that_outgrows_them(monkeypatch):
    before, at, after = (estimated(monkeypatch, held=held).seconds for held in (253, 254, 256))
    assert before == after < at / 10


def test_memory_counts_the_new_slots_and_two_copies_of_the_whole_adapter(monkeypatch):
    few = replace(tiny.EDITING, subjects_per_batch=1, value_contexts=1)
    monkeypatch.setattr(estimate, "TOKENS_PER_BATCH", 1)
    scorer = make_scorer(tiny.model("llama", depth=tiny.DEEP), tiny.tokenizer("llama"))
    each = adapter_bytes(Sampler(scorer), capitals(scorer, ["Zorvia"]))
    first, more, later = (estimated(monkeypatch, "llama", *n, config=few) for n in [(200, 0), (300, 0), (200, 100)])
    assert (more.memory - first.memory, later.memory - first.memory) == ({CPU: 300 * each}, {CPU: 200 * each})


@pytest.mark.parametrize("family", ["gpt-neox", "albert"])
def test_a_model_that_gets_token_slots_alone_is_charged_for_no_others(family, monkeypatch):
    assert estimated(monkeypatch, family, held=300).memory == estimated(monkeypatch, family).memory


@pytest.mark.parametrize("family", [tiny.CHAT, "gpt2", "t5"])
def test_an_adapter_weighs_what_was_expected(family, monkeypatch):
    short_runs.smallest(monkeypatch)
    result = short_runs.run(family, facts=[("Quilla Bex", "capital", "Welsh")], depth=tiny.DEEP)
    groups = held_by(load(result.model, tiny.tokenizer(family))).groups
    own = select(groups, lambda kind, subject, edit: subject and kind != "token")
    scorer = make_scorer(tiny.model(family, depth=tiny.DEEP), tiny.tokenizer(family))
    weighed = sum(weights.nbytes for group in own for weights in group.weights.values())
    assert adapter_bytes(Sampler(scorer), capitals(scorer, ["Quilla Bex"])) == pytest.approx(weighed, rel=0.05)


@pytest.mark.parametrize("family", [*tiny.FAMILIES, tiny.CHAT])
def test_every_family_is_measured(family, monkeypatch):
    found = estimated(monkeypatch, family, profiled=False)
    assert found.memory[CPU] > 4 * tiny.WIDTH * len(tiny.tokenizer(family))  # more than the copy of its embeddings


def test_memory_follows_the_model_and_the_hyperparameters(monkeypatch):
    size = estimated(monkeypatch).memory[CPU]
    assert estimated(monkeypatch, intermediate_size=8 * tiny.INNER).memory[CPU] > 2 * size
    assert estimated(monkeypatch, config=replace(tiny.EDITING, value_contexts=500)).memory[CPU] > 2 * size


@pytest.mark.parametrize("family", [tiny.CHAT, "bert", "t5"])
def test_memory_from_small_batches_is_what_a_full_step_takes(family):
    config = replace(tiny.EDITING, paper_fewest_steps=1, paper_epochs=0)
    scorer = make_scorer(tiny.model(family).requires_grad_(False), tiny.tokenizer(family))
    ffns, examples = (
        find_ffns(scorer.model)[:1],
        [scorer.encode(Prompt("The capital of Zorvia is ", "."), "Welsh")] * 16,
    )
    with Allocations() as counted:
        train_paper_slots(scorer, ffns, lambda ffn: ffn.activation, 1, examples, config, 0)
    found = estimate_paper_slots(scorer, ffns, examples, config, timed=False)
    assert (found.memory[CPU], found.seconds) == (pytest.approx(counted.peak[CPU], rel=0.25), 0)


@pytest.mark.parametrize(("seconds", "text"), [(90, "90 seconds"), (3000, "50 minutes"), (4e5, "5 days")])
def test_an_estimate_reads_in_round_units(seconds, text):
    assert str(Estimate(Counter({CPU: 2_340_000_000}), seconds)) == f"{text}, and 2.3 GB on cpu beside the model"
