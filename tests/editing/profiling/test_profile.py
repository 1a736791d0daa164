"""What a model's profile promises to the slots that are made from it."""

from dataclasses import replace

import pytest
import torch

import tiny
from calinet_peft.editing.activations import read_states
from calinet_peft.editing.cache import Cache
from calinet_peft.editing.data import BLANKS, Sampler, seeded
from calinet_peft.editing.linear.whitening import scores
from calinet_peft.editing.profiling import common_value
from calinet_peft.editing.profiling.profile import profile_of
from calinet_peft.facts.corpus import paragraphs
from calinet_peft.scoring import make_scorer
from calinet_peft.tuner.ffn import find_ffns


@torch.no_grad()
def profile(family):
    model, config = (
        tiny.model(family, depth=tiny.DEEP).eval().requires_grad_(False),
        replace(tiny.EDITING, text_tokens=900),
    )
    sampler = Sampler(make_scorer(model, tiny.tokenizer(family)))
    return profile_of(sampler, find_ffns(model), config, Cache("none", "none", writable=False), None)


def test_the_veto_tells_a_passages_later_sentinels_from_a_blank():
    found, rng = profile("t5"), seeded("sentinels")
    sampler, scorer, veto = found.sampler, found.sampler.scorer, found.background.blanks[BLANKS].veto
    passages = [scorer.passage(scorer.tokens.of(text)[20:70], rng) for text in paragraphs()[-20:]]
    later = [[i for i, token in enumerate(e.input_ids) if token in scorer.sentinels[1:3]] for e in passages]
    asked = [sampler.mention(sampler.draw_any(rng), "Zorvia").example for _ in range(20)]
    at_later, at_blanks = (
        scores(veto.key, read_states(scorer, found.ffns[1:2], examples, places)[0])
        for examples, places in ((passages, later), (asked, list(map(scorer.blank, asked))))
    )
    assert len(at_later) > 10
    assert at_later.median() < -0.7
    assert at_blanks.median().abs() < 0.15


@pytest.mark.parametrize(("family", "sizes"), [("t5", [5]), ("gpt2", [2, 2, 1])])
@torch.no_grad()
def test_the_common_value_is_a_multiple_of_the_mean_of_values_that_are_trained_in_batches(family, sizes, monkeypatch):
    model = tiny.model(family, depth=tiny.DEEP).eval().requires_grad_(False)
    config = replace(tiny.EDITING, common_answers=5, subjects_per_batch=2, uncached_factor=4, value_steps=3)
    fit, fitted = common_value.fit_values, []
    monkeypatch.setattr(common_value, "MOST_TOKENS", 20)  # a tiny tokenizer spells most words out
    monkeypatch.setattr(common_value, "fit_values", lambda *args: fitted.append(fit(*args)) or fitted[-1])
    value = common_value.common_value(Sampler(make_scorer(model, tiny.tokenizer(family))), find_ffns(model)[2], config)
    assert [len(each.vectors) for each in fitted] == sizes
    assert value.norm() > 0
    torch.testing.assert_close(value, config.common_weight / 5 * sum(each.vectors.sum(0) for each in fitted))
