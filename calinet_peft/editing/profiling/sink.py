"""Keep slots silent on a causal model's first token.

All later tokens attend to it, so whatever is added there changes every answer. Its state is unlike any other. In an FFN
without biases, the key that stands in for one scores about 0 there, so a step has no threshold and is a little open.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from calinet_peft.editing.activations import read_states
from calinet_peft.editing.data import seeded
from calinet_peft.editing.slots import GATE, Group
from calinet_peft.facts.phrasing import short_sentences
from calinet_peft.scoring.base import Scorer
from calinet_peft.tuner.ffn import FFN

RIDGE = 0.01
DISTINCT = 0.5  # a model has no such first token if a probe for it scores less there
SHUT, SOUND = 0.005, 0.3  # a multiplier is left alone if it is this near 0 on the first token, or this far above


@dataclass(frozen=True)
class Sink:
    """An FFN's mean input at the first token, and a probe that scores 1 there and about 0 on other tokens."""

    first: Tensor
    probe: Tensor

    def shut(self, rows: Tensor) -> Tensor:
        """These rows of weights, (n, width), changed so that they score 0 on the first token."""
        return rows - (rows @ self.first)[:, None] * self.probe


def find_sinks(scorer: Scorer, ffns: Sequence[FFN]) -> dict[str, Sink]:
    """By each FFN's name. Only gated FFNs without biases have any."""
    found: dict[str, Sink] = {}
    if scorer.reads_ahead or not ffns[0].gated or ffns[0].biased:
        return found
    texts = (scorer.tokens.of(text)[: scorer.max_length // 2] for text in short_sentences())
    examples = [scorer.passage(ids, seeded("sink")) for ids in texts]
    places = [range(len(example.input_ids)) for example in examples]
    is_first = torch.tensor([place == 0 for some in places for place in some])
    for ffn, states in zip(ffns, read_states(scorer, ffns, examples, places).float(), strict=True):
        moment, first = states.T @ states, states[is_first].mean(0)
        ridge = RIDGE * moment.diag().median() * torch.eye(len(moment))
        probe = torch.linalg.solve(moment + ridge, states[is_first].sum(0))
        if (level := probe @ first) > DISTINCT:
            found[ffn.name] = Sink(first, probe / level)
    return found


def level_on(ffn: FFN, centres: Tensor, sinks: Mapping[str, Sink]) -> Tensor:
    """For each of these states, a `level` for `steps` that scores 1 around it, however unusual it is."""
    if ffn.biased:
        return functional.pad(torch.zeros_like(centres), (0, 1), value=1.0)
    rows = sinks[ffn.name].shut(centres) if ffn.name in sinks else centres
    products = (rows * centres).sum(1, keepdim=True)
    return functional.pad(rows / products.where(products != 0, 1), (0, 1))  # a name that was never found has no state


def silenced(group: Group, sinks: Mapping[str, Sink]) -> Group:
    """With its slots multiplied by 0 on the first token, unless their thresholds hold there. The probe adds noise."""
    if group.module not in sinks:
        return group
    sink, rows = sinks[group.module], group.weights[GATE]
    levels = (rows @ sink.first)[:, None]
    shut = rows.where((levels.abs() < SHUT) | (levels > SOUND), sink.shut(rows))
    return replace(group, weights={**group.weights, GATE: shut})
