"""The states that the FFNs above the fact FFN read while no fact is being said."""

from collections.abc import Sequence

import torch
from torch import Tensor

from calinet_peft.editing.activations import calls_of, read_states
from calinet_peft.editing.config import EditingConfig
from calinet_peft.editing.data import Sampler, seeded
from calinet_peft.facts.corpus import paragraphs
from calinet_peft.facts.phrasing import draw_name
from calinet_peft.tuner.ffn import FFN


def ordinary_states(sampler: Sampler, ffns: Sequence[FFN], config: EditingConfig) -> Tensor:
    """In answers about anything, in running text, and in random tokens that stand for rare words: (FFNs, n, width)."""
    scorer, rng = sampler.scorer, seeded("tokens")
    drawn = (
        sampler.mention(sampler.draw_any(rng), draw_name(rng), draw_name(rng)) for _ in range(config.other_prompts // 3)
    )
    answered = [mention.example for mention in drawn if mention]
    encodes = ffns[-1].stack == "encoder"  # such an FFN reads the prompt, and never the answer
    due = [scorer.blank(e) if encodes else range(e.start, e.start + len(e.labels)) for e in answered]
    at_labels = read_states(scorer, ffns, answered, due)
    texts = [sampler.tokens.of(text)[: scorer.max_length // 2] for text in paragraphs()[: config.text_tokens // 160]]
    texts += sampler.random_texts(config.text_tokens, rng)
    passages = [scorer.passage(text, rng) for text in texts]
    everywhere = [range(len(e.input_ids if encodes else e.decoder_ids or e.input_ids)) for e in passages]
    calls = range(1, calls_of(scorer, ffns[-1]) + 1)
    return torch.cat([at_labels, *(read_states(scorer, ffns, passages, everywhere, call=n) for n in calls)], dim=1)
