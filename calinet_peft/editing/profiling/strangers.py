"""More states on which no subject's key may fire: built-in names in every casing, and all the built-in text.

A name is split into other tokens in lower case or in capitals, and its one key must fire on them all. Such a key leans
on the tokens themselves, and fires inside other words that hold them, unless it has been fitted against many.
"""

import random
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

import torch
from torch import Tensor

from calinet_peft.editing.activations import read_states
from calinet_peft.editing.config import EditingConfig
from calinet_peft.editing.data import Sampler, seeded
from calinet_peft.facts.corpus import paragraphs
from calinet_peft.facts.phrasing import draw_name
from calinet_peft.scoring.base import Example
from calinet_peft.tuner.ffn import FFN


@dataclass(frozen=True)
class Strangers:
    """The key FFN's input at the tokens of some names and paragraphs.

    Attributes:
        texts: Each of those, as `_spelled` gives it.
        states: (n, width).
        owners: The place of each state's text among the `texts`, (n,).
    """

    texts: list[str]
    states: Tensor
    owners: Tensor

    def places_of(self, sampler: Sampler, names: Iterable[str]) -> Tensor:
        """Those of the states of any text that holds one of these names, which the built-in text may by chance.

        A causal model cannot see that a word goes on, so to it "Nigeria" may hold "Niger".
        """
        holding, end = torch.zeros(len(self.texts), dtype=torch.bool), r"(?!\w)" * sampler.scorer.reads_ahead
        for name in (_spelled(sampler, name) for name in names):
            held = re.compile(rf"(?<!\w){re.escape(name)}{end}")
            holding[[place for place, text in enumerate(self.texts) if name in text and held.search(text)]] = True
        return holding[self.owners].nonzero()[:, 0]


def read_strangers(sampler: Sampler, ffn: FFN, config: EditingConfig) -> Strangers:
    """`ffn` is the key FFN."""
    rng, read = seeded("strangers"), list[tuple[str, Example, Sequence[int]]]()
    casings: list[Callable[[str], str]] = [str.upper, str.lower, str]
    for case in islice(cycle(casings), config.stranger_names):
        name = case(draw_name(rng))
        if mention := sampler.of_name(replace(sampler.draw_any(rng), earlier=()), name):
            read.append((name, mention.example, sampler.span(mention, name)))
    read += [(text, example, range(len(example.input_ids))) for text, example in _passages(sampler, config, rng)]
    texts, examples, places = zip(*read, strict=True)
    states = read_states(sampler.scorer, [ffn], examples, places, "Reading other names")[0]
    owners = torch.arange(len(read)).repeat_interleave(torch.tensor(list(map(len, places))))
    return Strangers([_spelled(sampler, text) for text in texts], states, owners)


def read_passages(sampler: Sampler, ffn: FFN, config: EditingConfig) -> Tensor:
    """An FFN's input at every token of the same paragraphs, (n, width)."""
    examples = [example for _, example in _passages(sampler, config, seeded("passages"))]
    return read_states(sampler.scorer, [ffn], examples, [range(len(each.input_ids)) for each in examples])[0]


def _passages(sampler: Sampler, config: EditingConfig, rng: random.Random) -> list[tuple[str, Example]]:
    scorer, texts = sampler.scorer, paragraphs()[: config.stranger_paragraphs]
    return [(text, scorer.passage(sampler.tokens.of(text)[: scorer.max_length // 2], rng)) for text in texts]


def _spelled(sampler: Sampler, text: str) -> str:
    """Case-folded, and as the model reads it, since a tokenizer may drop accents."""
    return sampler.tokens.text(sampler.tokens.of(text)).strip().casefold()
