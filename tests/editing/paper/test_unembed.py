import pytest
import torch

import tiny
from calinet_peft.editing.paper.unembed import find_unembed
from calinet_peft.facts.template import Prompt
from calinet_peft.tuner.ffn import find_ffns

TAILLESS = ("albert", "gemma2")  # the last FFN of one also runs earlier, and the other caps its logits
PROMPT = Prompt.parse("The capital of Zorvia is [Y].")


@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family not in TAILLESS])
@torch.no_grad()
def test_the_last_ffns_unembed_predicts_what_slots_do_to_another_prompt(family):
    scorer = tiny.scorer(family)
    unembed = find_unembed(scorer, find_ffns(scorer.model)[-1], scorer.encode(PROMPT, "Port Royal"))
    assert unembed is not None

    example, seen = scorer.encode(Prompt.parse("Bex speaks"), "Naypyidaw"), []
    with unembed.entry.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        scorer.logits([example])
    stream = seen[-1].reshape(-1, tiny.WIDTH)[example.start : example.start + len(example.labels)]
    delta = torch.linspace(-2, 2, tiny.WIDTH)
    with tiny.projections(scorer.model, family)[1].register_forward_hook(lambda _, args, output: output + delta):
        torch.testing.assert_close(unembed.logits(stream + delta), scorer.logits([example]), rtol=0, atol=1e-3)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_an_ffn_that_more_than_a_chain_follows_has_none(family):
    scorer = tiny.scorer(family)
    earlier = find_ffns(scorer.model)[: None if family in TAILLESS else -1]
    assert {find_unembed(scorer, ffn, scorer.encode(PROMPT, "Port Royal")) for ffn in earlier} == {None}
