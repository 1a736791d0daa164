"""The built-in names and text that keys are fitted against."""

from dataclasses import replace

import pytest
import torch

import tiny
from calinet_peft.editing.cache import Cache
from calinet_peft.editing.data import Sampler
from calinet_peft.editing.linear.whitening import scores
from calinet_peft.editing.profiling.profile import profile_of
from calinet_peft.editing.profiling.strangers import Strangers, read_strangers
from calinet_peft.editing.subjects.keys import fit_keys
from calinet_peft.editing.subjects.names import Names
from calinet_peft.editing.subjects.relays import Subject
from calinet_peft.facts.corpus import paragraphs
from calinet_peft.scoring import make_scorer
from calinet_peft.tuner.ffn import find_ffns


def sampler_of(family):
    return Sampler(
        make_scorer(tiny.model(family, depth=tiny.DEEP).eval().requires_grad_(False), tiny.tokenizer(family))
    )


@pytest.mark.parametrize("family", ["t5", "bert", "gpt2", tiny.CHAT])
@torch.no_grad()
def test_names_are_read_in_every_casing_and_then_the_paragraphs(family, monkeypatch):
    sampler, asked = sampler_of(family), []
    monkeypatch.setattr(sampler, "of_name", lambda *args, read=sampler.of_name: asked.append(args[1]) or read(*args))
    found = read_strangers(sampler, find_ffns(sampler.scorer.model)[1], tiny.EDITING)
    assert min(sum(map(test, asked)) for test in (str.isupper, str.islower)) >= len(asked) // 3
    assert any(map(str.istitle, asked))
    assert found.texts[-2:] == [text.casefold() for text in paragraphs()[:2]]
    assert len(found.states) == len(found.owners)
    assert found.owners.unique().tolist() == list(range(len(found.texts)))


@pytest.mark.parametrize(
    ("names", "places"),
    [(["Ann Lee"], [0, 1]), (["ANN"], [0, 1, 4]), (["Lee", "C++ (1985)"], [0, 1, 3]), (["Han"], []), ([], [])],
)
def test_a_key_may_fire_in_a_text_that_holds_its_whole_name(names, places):
    texts = ["ann lee", "hanna leeds", "c++ (1985)", "we met ann, at last."]
    assert Strangers(texts, torch.zeros(5, 2), torch.tensor([0, 0, 1, 2, 3])).places_of(names).tolist() == places


@torch.no_grad()
def test_a_key_is_fitted_against_a_stranger_unless_that_is_its_own_subject():
    sampler, no_cache = sampler_of("t5"), Cache("none", "none", writable=False)
    profile = profile_of(sampler, find_ffns(sampler.scorer.model), tiny.EDITING, no_cache, None)

    def key(strangers):
        among = replace(profile, strangers=strangers)
        return fit_keys(among, [Subject("Quilla Bex", 1)], Names.empty(profile), 0)[0][0]

    usual, first = profile.strangers, key(profile.strangers)
    alike = (first.typical + usual.states[0] - usual.states.float().mean(0)).expand(50, -1)
    assert scores(first.weights, alike[0]) > 0

    def with_it(text):
        owners = torch.cat([usual.owners, torch.full((len(alike),), len(usual.texts))])
        return Strangers([*usual.texts, text], torch.cat([usual.states, alike]), owners)

    assert scores(key(with_it("quilla vex")).weights, alike[0]) < 0
    torch.testing.assert_close(key(with_it("quilla bex")).weights, first.weights, atol=1e-3, rtol=1e-3)
