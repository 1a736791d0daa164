"""Texts that are read as a tree have the states that each has alone."""

import random

import chat_families
import pytest
import torch

import tiny
from calinet_peft.editing import prefix_trees
from calinet_peft.editing.activations import read_states
from calinet_peft.editing.prefix_trees import read_branching
from calinet_peft.scoring import make_scorer
from calinet_peft.scoring.base import Example
from calinet_peft.tuner.ffn import find_ffns


def branching(scorer, seed):
    """Each text goes on from some part of an earlier one, or repeats it. Some are read nowhere."""
    rng, words = random.Random(seed), scorer.tokens.of("the quick brown fox")
    texts = [words]
    while len(texts) < 40:
        texts.append(rng.choice(texts)[: rng.randint(1, 30)] + rng.choices(words, k=rng.randrange(9)))
    places = [rng.sample(range(len(ids)), min(len(ids), rng.randrange(4))) for ids in texts]
    return [
        Example(ids, 0, ids[:1], range(1), ids[:1] * scorer.model.config.is_encoder_decoder) for ids in texts
    ], places


def check_same_states(scorer, seed=0):
    ffn, (examples, places) = find_ffns(scorer.model)[-1 if not scorer.reads_ahead else 0], branching(scorer, seed)
    expected = read_states(scorer, [ffn], examples, places)[0]
    torch.testing.assert_close(read_branching(scorer, ffn, examples, places), expected, rtol=0.02, atol=0.01)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("family", [*tiny.CAUSAL, tiny.CHAT, "bert", "t5"])
def test_every_family_gives_the_same_states(family, seed):
    check_same_states(tiny.scorer(family), seed)


def test_a_model_whose_layers_ignore_the_mask_gives_the_same_states():
    check_same_states(make_scorer(chat_families.model("lfm2", depth=3), chat_families.tokenizer("lfm2")))


def test_a_model_with_a_sliding_window_gives_the_same_states():
    model = tiny.model("phi3").eval()
    model.config.sliding_window = 25  # wider than the texts on which a model is tried
    scorer, ids = make_scorer(model, tiny.tokenizer("phi3")), random.Random(0).choices(range(5, 40), k=60)
    asked = find_ffns(model)[-1], [Example(ids, 0, ids[:1], range(1))], [[59]]
    torch.testing.assert_close(read_branching(scorer, *asked), read_states(scorer, [asked[0]], *asked[1:])[0])


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_what_texts_begin_with_is_read_once(family):
    scorer, tokens = tiny.scorer(family), []
    ffn, opening = find_ffns(scorer.model)[-1], list(range(5, 35))
    examples = [Example([*opening, last], 0, [last], range(1)) for last in range(5, 45)]
    assert prefix_trees._reads_trees(scorer, ffn)
    with ffn.up.register_forward_pre_hook(lambda _, args: tokens.append(args[0].shape[:-1].numel())):
        read_branching(scorer, ffn, examples, [[30]] * 40)
    assert tokens == [30 + 40]
