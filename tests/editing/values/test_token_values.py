import pytest
import torch

import tiny
from calinet_peft.editing.activations import Batch, read_states
from calinet_peft.editing.values.token_values import fit_token_values
from calinet_peft.facts.template import Prompt
from calinet_peft.scoring import make_scorer
from calinet_peft.tuner.ffn import find_ffns


@pytest.mark.parametrize("family", ["gpt2", "t5", "bert", "gemma2"])
def test_each_value_brings_its_own_token_and_each_example_is_read_once(family):
    model = tiny.model(family).eval().requires_grad_(False)
    scorer, ffn = make_scorer(model, tiny.tokenizer(family)), find_ffns(model)[-1]
    starts = ("Not this one: ", "Zorvia is ruled from ", "The capital of Zorvia is, and has long been, ")
    examples = [scorer.encode(Prompt(start, "."), "Port Royal") for start in starts]
    slots = [[(2, 1), (1, 1)], [(2, 0)]]  # in no order
    values, typical = fit_token_values(scorer, ffn, examples, slots, tiny.EDITING)
    for due, vector, mean in zip(slots, values.vectors, typical, strict=True):
        asked, places = [examples[row] for row, _ in due], [[examples[row].start + place] for row, place in due]
        assert torch.allclose(read_states(scorer, [ffn], asked, places)[0].float().mean(0), mean, atol=0.05)
        with (batch := Batch(scorer, asked[:1])).adding(ffn, vector, places[:1]):
            assert batch.run().argmax(1)[due[0][1]] == asked[0].labels[due[0][1]]

    passes = []
    with find_ffns(model)[0].down.register_forward_hook(lambda *_: passes.append(1)):
        fit_token_values(scorer, ffn, examples, slots, tiny.EDITING)
    assert len(passes) < 5 < values.steps
