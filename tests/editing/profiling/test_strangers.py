"""The built-in names and text that keys are fitted against."""

import copy
from dataclasses import replace

import pytest
import torch
from tokenizers.normalizers import BertNormalizer

import tiny
from calinet_peft.editing.cache import Cache
from calinet_peft.editing.data import BLANKS, Sampler
from calinet_peft.editing.gates.fact_keys import Gate, fact_key
from calinet_peft.editing.linear.whitening import scores
from calinet_peft.editing.profiling.profile import profile_of
from calinet_peft.editing.profiling.strangers import Strangers, _spelled, read_strangers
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
    assert found.texts[-2:] == [_spelled(sampler, text) for text in paragraphs()[:2]]
    assert len(found.states) == len(found.owners)
    assert found.owners.unique().tolist() == list(range(len(found.texts)))


@pytest.mark.parametrize(
    ("family", "names", "places"),
    [
        ("t5", ["Ann Lee"], [0, 1]),
        ("t5", ["ANN"], [0, 1, 4]),
        ("t5", ["Lee", "Rex (2)"], [0, 1, 3]),
        ("t5", ["Han"], []),
        ("gpt2", ["Han"], [2]),
        ("gpt2", ["anna"], []),
    ],
)
def test_a_key_may_fire_in_a_text_that_holds_its_name_as_far_as_the_model_can_tell(family, names, places):
    sampler, texts = sampler_of(family), ["Ann Lee", "Hanna Leeds", "Rex (2)", "We met Ann, at last."]
    found = Strangers([_spelled(sampler, text) for text in texts], torch.zeros(5, 2), torch.tensor([0, 0, 1, 2, 3]))
    assert found.places_of(sampler, names).tolist() == places


def test_names_are_compared_without_the_accents_that_a_tokenizer_drops():
    sampler = sampler_of("bert")
    sampler.tokens.tokenizer = copy.deepcopy(sampler.tokens.tokenizer)
    sampler.tokens.tokenizer.backend_tokenizer.normalizer = BertNormalizer(strip_accents=True)
    found = Strangers([_spelled(sampler, "Peru"), _spelled(sampler, "Bogotá")], torch.zeros(2, 2), torch.arange(2))
    assert [found.places_of(sampler, [name]).tolist() for name in ("Perú", "Bogota")] == [[0], [1]]


@pytest.mark.parametrize("family", ["t5", "gpt2"])
@torch.no_grad()
def test_a_key_is_fitted_against_a_stranger_unless_that_is_its_own_subject(family):
    sampler, no_cache = sampler_of(family), Cache("none", "none", writable=False)
    profile = profile_of(sampler, find_ffns(sampler.scorer.model), tiny.EDITING, no_cache, None)

    def key(strangers):
        among = replace(profile, strangers=strangers)
        return fit_keys(among, [Subject("Quilla Bex", 1)], Names.empty(profile), 0)[0][0]

    usual, first = profile.strangers, key(profile.strangers)
    offset, along = usual.states[0] - usual.states.float().mean(0), first.weights[:-1]
    alike = (first.typical + offset - offset @ along / (along @ along) * along).expand(50, -1)
    assert scores(first.weights, alike[0]) > 0

    def with_it(text):
        owners = torch.cat([usual.owners, torch.full((len(alike),), len(usual.texts))])
        return Strangers([*usual.texts, text], torch.cat([usual.states, alike]), owners)

    assert scores(key(with_it("quilla vex")).weights, alike[0]) < 0
    torch.testing.assert_close(key(with_it("quilla bex")).weights, first.weights, atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_a_facts_key_is_held_down_on_running_text_that_the_veto_has_not_met():
    sampler, config = sampler_of("bert"), replace(tiny.EDITING, text_tokens=100, stranger_paragraphs=12)
    profile = profile_of(sampler, find_ffns(sampler.scorer.model), config, Cache("none", "none", writable=False), None)
    questions, none = profile.questions[BLANKS], profile.passages[:0]
    unmet = profile.passages[scores(questions.veto.key, profile.passages) < -0.5]
    gate = Gate(questions.whitening.fold(torch.ones(tiny.WIDTH + 1)), questions.states, none)
    with_text, without = (fact_key(replace(profile, passages=some), BLANKS, gate, 1, none) for some in (unmet, none))
    assert scores(with_text, unmet).max() < scores(without, unmet).max()
