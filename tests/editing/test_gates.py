"""Gates, steering and cancel slots, on tiny models that are deep enough for them."""

from dataclasses import replace
from functools import cache
from itertools import pairwise

import chat_families
import pytest
import torch

import tiny
from calinet_peft import Fact
from calinet_peft.editing import gates
from calinet_peft.editing.activations import read_states
from calinet_peft.editing.cache import Cache
from calinet_peft.editing.data import Sampler, seeded
from calinet_peft.editing.hop import carries
from calinet_peft.editing.longer_names import cancelling_key
from calinet_peft.editing.probe import hunt
from calinet_peft.editing.profile import profile_of
from calinet_peft.editing.requests import edits_of
from calinet_peft.editing.whitening import scores
from calinet_peft.facts.template import Prompt
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.scoring import make_scorer
from calinet_peft.tuner.ffn import find_ffns

CONFIG = replace(tiny.EDITING, code_steps=4, code_batches=1, gate_hunt=24)
FACT = Fact("Zorvia", "capital", "Welsh")
NO_CACHE = Cache("none", "none", writable=False)

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@cache
def profile(family):
    model = tiny.model(family, depth=tiny.DEEP).eval().requires_grad_(False)
    return profile_of(Sampler(make_scorer(model, tiny.tokenizer(family))), find_ffns(model), CONFIG, NO_CACHE, None)


def prepared(family):
    book = Phrasebook({}, profile(family).sampler.scorer.supports)
    (edit,) = edits_of({FACT: book.of(FACT)})
    found = gates.Gates(profile(family), NO_CACHE, [edit])
    found.prepare({FACT.subject})
    return found, edit, book


@pytest.mark.parametrize(("family", "steered"), [("bert", [True]), ("gpt2", [False]), (tiny.CHAT, [True, False])])
def test_only_a_blank_that_is_a_token_of_its_own_is_steered(family, steered):
    assert profile(family).background.steering.any(1).tolist() == steered


def test_a_hunt_asks_about_the_subject_and_in_no_wording_of_the_checks():
    found, edit, book = prepared("gpt2")
    sampler, key = found.profile.sampler, found.of([edit])[edit.id, "blanks"].key
    lots = hunt(found.profile, edit.question, "blanks", key, [FACT.subject])
    wrong, right = ({sampler.tokens.text(example.input_ids).strip().lower() for example, _ in lot} for lot in lots)
    checks = {t.about(FACT.subject).before.strip().lower() for each in book.everyday() for t in each.unseen}
    assert (len(wrong) > len(right) > 0, len(checks) > 100) == (True, True)
    assert all("zorvia" in text for text in wrong | right)
    assert not wrong & right
    assert not [text for text in wrong | right if text in checks]
    assert max(len(places) for _, places in lots[0]) > max(len(places) for _, places in lots[1]) == 1


def test_a_gate_that_leaks_in_the_hunt_is_fitted_against_what_it_found(monkeypatch):
    found, edit, _ = prepared("bert")
    key = found.of([edit])[edit.id, "blanks"].key
    asked = hunt(found.profile, edit.question, "blanks", key, [FACT.subject])[1]
    states = found.profile.read_blanks(*zip(*asked, strict=True), ["blanks"] * len(asked))
    opening = int(scores(key, states).argmax())
    monkeypatch.setattr(gates, "hunt", lambda *_: [[asked[opening]], asked[:opening] + asked[opening + 1 :]])
    mended = found.of([edit])[edit.id, "blanks"].key
    assert scores(key, states[opening]) > CONFIG.gate_ramp[1]
    assert scores(mended, states[opening]) < scores(key, states[opening]) - 1


def test_a_gate_is_fitted_against_the_very_prompt_of_a_row_to_keep():
    alone, edit, book = prepared("bert")
    sampler, key = alone.profile.sampler, alone.of([edit])[edit.id, "blanks"].key
    prompts = [f"The {word} capital of Zorvia is [Y]." for word in ("old", "first", "summer", "second", "new", "lost")]
    examples = [sampler.scorer.encode(Prompt.parse(prompt), "Royal") for prompt in prompts]
    states = alone.profile.read_blanks(examples, [[each.start] for each in examples], ["blanks"] * len(prompts))
    leak = int(scores(key, states).argmax())
    row = Fact("Zorvia", "", "Royal", prompt=prompts[leak])
    (kept,) = edits_of({row: book.of(row)})
    both = gates.Gates(alone.profile, NO_CACHE, [edit, kept])
    both.prepare({FACT.subject})
    assert (
        scores(both.of([edit])[edit.id, "blanks"].key, states[leak]) < CONFIG.gate_ramp[0] < scores(key, states[leak])
    )
    assert both.confuses(edit, [kept])


def test_a_code_is_not_sent_through_a_layer_that_cannot_see_the_name():
    model = chat_families.model("lfm2", depth=3)
    sampler, ffns = Sampler(make_scorer(model, chat_families.tokenizer("lfm2"))), find_ffns(model)
    assert [carries(sampler, *pair) for pair in pairwise(ffns)] == [True, False]  # attention, and then a convolution


@pytest.mark.parametrize("family", ["gpt2", tiny.CHAT])
def test_a_cancel_slot_keeps_off_prompts_in_which_the_name_is_whole(family):
    found, rng = profile(family), seeded("cancel")
    sampler = found.sampler
    key = cancelling_key(found, "Quilla Bex", [sampler.draw_any(rng) for _ in range(12)], [], rng)
    examples = [sampler.mention(sampler.draw_any(rng), name).example for name in ["Quilla Bex", "quilla bex"] * 15]
    places = [range(max(1, example.context), len(example.input_ids)) for example in examples]
    fired = scores(key, read_states(sampler.scorer, found.ffns[:1], examples, places)[0]) > CONFIG.key_ramp[0]
    assert fired.float().mean() < 0.03  # a random model tells little apart
