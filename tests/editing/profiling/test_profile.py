"""What a model's profile promises to the slots that are made from it."""

from dataclasses import replace

import torch

import tiny
from calinet_peft.editing.activations import read_states
from calinet_peft.editing.cache import Cache
from calinet_peft.editing.data import BLANKS, Sampler, seeded
from calinet_peft.editing.linear.whitening import scores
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
