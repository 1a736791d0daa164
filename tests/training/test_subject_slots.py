import random
from dataclasses import replace
from functools import partial

import pytest
import torch
from peft import PeftModel

import tiny
from calinet_peft import CaliNetConfig, Fact
from calinet_peft.facts.kinship import kin_of
from calinet_peft.facts.template import parse_template
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.training.adapter import save_adapter
from calinet_peft.training.anchors import Bystanders, sentences
from calinet_peft.training.courses import Courses
from calinet_peft.training.groups import running
from calinet_peft.training.mentions import NOBODY, Readings, mention
from calinet_peft.training.subject_keys import fit_keys
from calinet_peft.training.subject_slots import paired_slots, subject_ffn
from calinet_peft.training.syllabus import Syllabus
from calinet_peft.tuner.ffn import find_ffns
from calinet_peft.tuner.layer import slot_activation

BOOK = Phrasebook({}, lambda template: template.ends_in_blank)


def syllabus(*facts, spared=()):
    taught, left = ({fact: BOOK.of(fact) for fact in group} for group in (facts, spared))
    return Syllabus(taught, left, BOOK.everyday(), {fact: [fact.object] for fact in facts}, seed=0)


@pytest.mark.parametrize("family", ["t5", "bart", "bert", "gpt2", tiny.CHAT])
@pytest.mark.parametrize("template", ["[X] specializes in [Y].", "The capital of [X], then, is [Y].", "Who is [X]?"])
@pytest.mark.parametrize("name", ["Zorvia", "Quilla Bex", "Acme Inc.", "Up (film)", "C++"])
def test_a_mention_ends_on_the_names_last_letter(family, template, name):
    scorer = tiny.scorer(family)
    found = mention(scorer, parse_template(template), name)
    spelled = scorer.tokens.text([found.example.input_ids[place] for place in found.span])
    assert "".join(spelled.split()) == "".join(name.rstrip(".)").split())


@pytest.mark.parametrize("family", ["bert", "t5", "llama"], ids=["biased", "bias-free", "gated"])
@pytest.mark.parametrize(("seed", "crowd"), [(0, 3), (1, 3), (2, 3), (0, 2)])
@torch.no_grad()
def test_saved_slots_add_one_vector_on_their_subject_and_nothing_elsewhere(family, seed, crowd, tmp_path, monkeypatch):
    """States as a real model has them: each subject's cluster, near misses of it, and a direction that all share."""
    torch.manual_seed(seed)
    monkeypatch.setattr("calinet_peft.training.subject_keys.CROWD", crowd)
    base, centres, values = tiny.model(family), torch.randn(3, tiny.WIDTH), torch.randn(3, tiny.WIDTH)
    ffn = subject_ffn(find_ffns(base))

    def draw():
        owners = torch.arange(3).repeat(40)
        named = centres[owners] + 0.1 * torch.randn(120, tiny.WIDTH)
        alike = 0.3 * centres[owners] + 0.3 * torch.randn(120, tiny.WIDTH)
        states = torch.cat([named, alike, torch.randn(2000, tiny.WIDTH)])
        states[:, 0] = 5
        return Readings(states, torch.cat([owners, torch.full((2120,), NOBODY)]), [0] * 2240, [""] * 2240)

    keys = fit_keys(draw(), ["A", "B", "C"], ffn.biased)
    save_adapter(base, CaliNetConfig(), [paired_slots(ffn, keys, values, ["A", "B", "C"])], tmp_path)
    PeftModel.from_pretrained(base, tmp_path)
    fresh = draw()
    deltas = base.get_submodule(ffn.name).delta(fresh.states)
    torch.testing.assert_close(deltas[:120], values[fresh.owners[:120]], rtol=0.02, atol=0.02)
    drifted = fresh.states + 2 * torch.eye(tiny.WIDTH)[0]  # where a threshold with no bias is off
    firing, awake = keys.firing(drifted, ffn.gated, [])
    trained = firing @ values[awake]
    torch.testing.assert_close(base.get_submodule(ffn.name).delta(drifted), trained, rtol=0.05, atol=0.15)
    group, act = paired_slots(ffn, keys, values, ["A", "B", "C"]), partial(slot_activation, config=CaliNetConfig())
    plain = tiny.model(family)
    with running([group], find_ffns(plain), act):  # it skips the pairs that are silent
        for rows in (slice(0, 3), slice(120, 123), slice(None)):
            own = next(each for each in find_ffns(plain) if each.name == ffn.name)
            inner = torch.zeros_like(own.up(fresh.states[rows]))[:, : tiny.INNER]
            torch.testing.assert_close(own.down(inner) - own.down.forward(inner), deltas[rows], rtol=1e-3, atol=1e-3)
    assert (deltas[120:].norm(dim=1) > 0.1).float().mean() < 0.005


@pytest.mark.parametrize("seed", range(3))
def test_a_crowd_of_keys_leans_less_on_directions_that_new_text_may_take(seed, monkeypatch):
    """Like names differ in directions that are faint in the text read, and that other text fills."""
    torch.manual_seed(seed)
    count, spread = 40, torch.logspace(0, -1, 64)
    centres = (torch.randn(4, 64).repeat(10, 1) + 0.5 * torch.randn(count, 64)) * spread
    owners = torch.cat([torch.arange(count).repeat(10), torch.full((1000,), NOBODY)])
    states = torch.cat([centres.repeat(10, 1) + 0.1 * torch.randn(400, 64) * spread, torch.randn(1000, 64) * spread])
    readings, text = Readings(states, owners, [0] * 1400, [""] * 1400), torch.randn(2000, 64) * spread**0.7

    def strays(crowd):
        monkeypatch.setattr("calinet_peft.training.subject_keys.CROWD", crowd)
        keys, everyone = fit_keys(readings, [f"S{i}" for i in range(count)], biased=True), list(range(count))
        assert keys.firing(centres, False, everyone)[0].diag().mean() > 0.9
        return keys.firing(text, False, everyone)[0].sum()

    assert strays(crowd=count - 1) < 0.75 * strays(crowd=count)


def anchors_of(fact, count=600, **options):
    scorer = tiny.scorer("gpt2")
    course = Courses(scorer, syllabus(fact, **options), sentences(), random.Random(0)).of(fact.subject)
    return {scorer.tokens.text(next(course.anchors).input_ids) for _ in range(count)}


def starts(subject, relation):
    return {t.about(subject).before.strip() for t in BOOK.of(Fact(subject, relation, "x")).own}


@pytest.mark.parametrize(
    "fact", [Fact("Jane Roe", "place of birth", "Ulm"), Fact("Jane Roe", "", "Ulm", "Jane Roe was born in")], ids=str
)
def test_anchors_guard_related_questions_but_not_those_that_mean_the_fact(fact):
    anchors = anchors_of(fact)
    assert anchors & starts("Jane Roe", "place of death")
    assert not anchors & (starts("Jane Roe", "place of birth") | starts("Jane Roe", "country of citizenship"))
    probes = Bystanders({fact: BOOK.of(fact)}, BOOK.everyday(), 0, held_out=True).probes()
    assert not anchors & {prompt.before.strip() for prompts in probes.values() for prompt in prompts}


def test_a_prompt_is_kin_to_every_relation_that_has_it_as_a_wording():
    everyday = BOOK.everyday()
    for wordings in everyday:
        for template in wordings.own[::3]:
            assert wordings.relation in kin_of(BOOK.of(Fact("Ob", "", "x", str(template))), everyday), template


@pytest.mark.parametrize(
    "kept", [Fact("Paris Hilton", "place of birth", "Ulm"), Fact("Ob", "", "Ulm", "Ob met Paris Hilton in")], ids=str
)
def test_a_fact_to_keep_is_an_anchor_of_any_subject_that_it_names(kept):
    anchors = anchors_of(Fact("Paris", "country", "Wales"), 50, spared=[kept])
    assert any("Paris Hilton" in anchor and anchor.endswith("Ulm") for anchor in anchors)


def test_a_subject_has_frames_when_no_other_relation_is_usable():
    fact = Fact("Paris", "country", "Wales")
    courses = Courses(tiny.scorer("gpt2"), replace(syllabus(fact), everyday=[]), sentences(), random.Random(0))
    assert len(courses.frames("Paris")) == 10
    assert next(courses.of("Paris").anchors)
