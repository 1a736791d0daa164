"""From outcomes to figures."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from calinet_peft.analysis.probes.items import Cloze
from calinet_peft.analysis.probes.rows import Outcome, headlines, summarised
from calinet_peft.evaluation.intervals import auc, rate
from calinet_peft.facts.template import Prompt

SCORES = st.lists(st.integers(0, 5), min_size=1, max_size=12)


@given(st.integers(0, 50), st.integers(1, 50))
def test_a_rate_has_wilsons_interval(right, wrong):
    n, z = right + wrong, 1.959964
    centre, spread = (right + z**2 / 2) / (n + z**2), z / (n + z**2) * (right * wrong / n + z**2 / 4) ** 0.5
    assert rate([True] * right + [False] * wrong) == pytest.approx(
        (right / n, centre - spread, centre + spread), abs=1e-6
    )


@given(SCORES, SCORES)
def test_auc_is_the_share_of_pairs_in_order(positives, negatives):
    value, low, high = auc(positives, negatives)
    pairs = [(p > n) + (p == n) / 2 for p in positives for n in negatives]
    assert value == pytest.approx(sum(pairs) / len(pairs))
    assert 0 <= low <= value <= high <= 1
    assert low < high


def test_the_interval_of_auc_covers_the_truth_95_times_in_100():
    rng, truth = random.Random(0), 0.7602  # of two unit normals that lie 1 apart
    found = [auc([rng.gauss(1) for _ in range(40)], [rng.gauss(0) for _ in range(60)]) for _ in range(600)]
    assert 0.93 < sum(low <= truth <= high for _, low, high in found) / len(found) < 0.98


def test_subsets_are_pooled_into_sets_and_skipped_items_are_counted_apart():
    ranks = {"trex/P1": [1, 10, None], "trex/P2": [11], "squad": [None], "conceptnet": [1]}
    outcomes = [Outcome(Cloze(s, "", "", "", "", Prompt("")), rank) for s, own in ranks.items() for rank in own]
    rows = summarised("model", "lama", outcomes)
    assert [(r.subset, r.kind, r.count, r.skipped, r.p_at_1, r.p_at_10) for r in rows] == [
        ("trex/P1", "factual", 2, 1, 0.5, 1),
        ("trex/P2", "factual", 1, 0, 0, 0),
        ("trex", "factual", 3, 1, 1 / 3, 2 / 3),
        ("squad", "factual", 0, 1, None, None),
        ("conceptnet", "commonsense", 1, 0, 1, 1),
        ("all", "mixed", 4, 2, 0.5, 0.75),
    ]
    assert [row.value for row in rows] == [row.p_at_1 for row in rows]
    assert [row.subset for row in headlines(rows)] == ["trex", "squad", "conceptnet"]
