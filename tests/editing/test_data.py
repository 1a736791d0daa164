"""Where a name stands among a model's tokens, and the text that slots must leave alone."""

import copy
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from calinet_peft.editing.data import Sampler
from calinet_peft.facts.template import parse_template
from calinet_peft.scoring import make_scorer
from calinet_peft.scoring.base import stretches

FAMILIES = ["t5", "bart", "bert", "gpt2", tiny.CHAT]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("template", ["[X] specializes in [Y].", "The capital of [X], then, is [Y].", "Who is [X]?"])
def test_a_mention_ends_on_the_names_last_letter(family, template):
    sampler = Sampler(tiny.scorer(family))
    for name in ("Zorvia", "Quilla Bex", "Acme Inc.", "Up (film)", "C++"):
        found = sampler.mention(parse_template(template), name)
        spelled = sampler.tokens.text(found.example.input_ids[: found.place + 1])
        assert "".join(spelled.split()).endswith("".join(name.rstrip(".)").split()))


def test_a_name_in_the_reply_is_not_the_mention():
    sampler = Sampler(tiny.scorer(tiny.CHAT))
    asked, answered = (sampler.mention(parse_template("Who is [X]?"), "Bex", answer) for answer in (None, "Just Bex"))
    assert len(sampler.find(answered.example, "Bex")) == 2
    assert answered.place == asked.place


def test_tokens_that_have_no_embedding_are_never_drawn():
    model, tokenizer = tiny.model("gpt2"), copy.deepcopy(tiny.tokenizer("gpt2"))
    readable, rng = len(tokenizer), random.Random(0)
    tokenizer.add_tokens([f"added{number}" for number in range(readable)])
    sampler = Sampler(make_scorer(model, tokenizer))
    names = [sampler.tokens.of(sampler.similar("Quilla Bex", rng)) for _ in range(300)]
    assert readable / 2 < max(map(max, [*sampler.random_texts(400, rng), *names])) < readable


def test_a_wording_that_is_too_long_gives_no_mention():
    assert Sampler(tiny.scorer("gpt2")).mention(parse_template("the " * 600 + "[X] is [Y]."), "Bex") is None


@given(st.integers(0, 80), st.integers(0, 99))
def test_stretches_hold_every_token_once_and_in_order(length, seed):
    pairs = list(stretches(list(range(length)), random.Random(seed)))
    assert [token for shown, hidden in pairs for token in shown + hidden] == list(range(length))
    assert all(shown for shown, _ in pairs)
    assert all(hidden for _, hidden in pairs[:-1])


@pytest.mark.parametrize("name", ["Port Royal", "Hudd United Football Club", "van der Bex"])
def test_a_name_of_the_same_kind_ends_alike_and_differs_before(name):
    sampler, rng = Sampler(make_scorer(tiny.model("t5"), tiny.tokenizer("t5"))), random.Random(0)
    others = [sampler.of_same_kind(name, rng) for _ in range(100)]
    assert {other.split()[-1] for other in others} == {name.split()[-1]}
    assert len(set(others) - {name}) > 60


def test_a_name_is_found_where_its_closing_mark_is_part_of_a_token():
    tokenizer = copy.deepcopy(tiny.tokenizer("t5"))
    tokenizer.add_tokens(["(1998)"])
    sampler = Sampler(make_scorer(tiny.model("t5", vocab_size=len(tokenizer)), tokenizer))
    mention = sampler.mention(parse_template("[X] was made by [Y]."), "Zorvia (1998)")
    assert mention.example.input_ids[mention.place] == tokenizer.convert_tokens_to_ids("(1998)")


@pytest.mark.parametrize("name", ["Port Royal", "Hudd United Football Club", "van der Bex"])
def test_a_name_of_the_same_start_begins_alike_and_differs_after(name):
    sampler, rng = Sampler(tiny.scorer("t5")), random.Random(0)
    others = [sampler.of_same_start(name, rng) for _ in range(100)]
    assert {other.split()[0] for other in others} == {name.split()[0]}
    assert name.split()[0] in others
    assert len(set(others) - {name}) > 50


@pytest.mark.parametrize("family", ["t5", "bart", "bert"])
@pytest.mark.parametrize(
    ("name", "counts", "stem"),
    [
        ("Xqzzyvork of the sea", {}, "Xqzzyvork"),
        ("the Xqzzyvork, a sea", {}, "the Xqzzyvork"),
        ("Xqzzyvork of Bex", {"xqzzyvork": 40}, "Xqzzyvork of Bex"),
        ("the F.... Bexley", {}, "the F.... Bexley"),
        ("a Xqzzy++", {}, "a Xqzzy++"),
        ("+", {}, "+"),
    ],
)
def test_a_model_that_reads_ahead_is_keyed_on_the_rarest_word(family, name, counts, stem):
    sampler = Sampler(tiny.scorer(family))
    assert sampler.stem(name, counts) == stem
    mention = sampler.mention(parse_template("Is [X] in [Y]?"), name)
    for place in [sampler.key_place(sampler.at_stem(mention, stem)), *[sampler.key_place(mention)] * (not counts)]:
        spelled = sampler.tokens.text(mention.example.input_ids[: place + 1])
        assert "".join(spelled.split()) == "".join(f"Is {stem}".split())


def test_a_causal_model_is_keyed_on_the_whole_name():
    sampler = Sampler(tiny.scorer("gpt2"))
    mention = sampler.mention(parse_template("Is [X] in [Y]"), "Xqzzyvork of the sea")
    assert sampler.key_place(mention) == mention.place
