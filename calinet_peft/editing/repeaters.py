"""Repeaters: slots in higher FFNs that fire where a fact's value has been added, and add more values there.

The tokens of an answer read the blank in every layer above the fact FFN. In a deep model, one value can hardly tell so
many layers what to say. A value is as large as the state that it is added to, so a key can find it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from calinet_peft.editing.activations import Batch, watching
from calinet_peft.editing.sink import Sink, level_on
from calinet_peft.editing.slots import Weights, steps
from calinet_peft.editing.values import Target
from calinet_peft.editing.whitening import Whitening, scores
from calinet_peft.scoring.base import Scorer
from calinet_peft.tuner.ffn import FFN

REPEATER = "repeater"
RAMP = (0.75, 0.85)  # a key scores 1 on its own fact's states, 0 on an average state, and up to 0.7 on a like fact's
LEAST_ONE = 0.3  # values can push the key that stands in for a bias to 0, and a threshold must stay above that
COUNT, LEAST_GAP = 3, 2
CONTEXTS = 4  # in which a fact's states are read


def repeater_ffns(ffns: Sequence[FFN], fact: FFN) -> Sequence[FFN]:
    """Evenly spaced, with as much room above the last. A model with few layers above its fact FFN needs none."""
    above = [ffn for ffn in ffns[ffns.index(fact) + 1 :] if ffn.stack == fact.stack]
    gap = len(above) // (COUNT + 1)
    return above[gap - 1 :: gap][:COUNT] if gap >= LEAST_GAP else []


@dataclass(frozen=True)
class Ordinary:
    """The mean and the standard deviation of an FFN's ordinary input, and the key that scores about 1 on it."""

    mean: Tensor
    deviation: Tensor
    one: Tensor

    @classmethod
    def of(cls, states: Tensor, biased: bool) -> "Ordinary":
        deviation = states.float().std(0)
        return cls(
            states.float().mean(0), deviation.clamp(min=0.1 * deviation.median()), Whitening.fit(states, biased).one
        )


def repeater_slots(
    scorer: Scorer,
    ffns: Sequence[FFN],
    ordinary: Sequence[Ordinary],
    sinks: Mapping[str, Sink],
    targets: Sequence[Target],
    values: Tensor,
) -> Iterator[Weights]:
    """For each FFN but the first, a pair for each target. Its key reads the sum of the values that lie below it.

    Args:
        ffns: The fact FFN and the repeaters' FFNs.
        values: What each target adds in each, (targets, FFNs, width).
    """
    for place, centres in enumerate(_centres(scorer, ffns, targets, values) if ordinary else ()):
        ffn, usual = ffns[place + 1], ordinary[place]
        keys = values[:, : place + 1].sum(1) / usual.deviation
        keys = functional.pad(keys, (0, 1)) - (keys @ usual.mean)[:, None] * usual.one
        keys = keys / scores(keys, centres).diag()[:, None]
        one = usual.one / scores(usual.one, centres).clamp(min=LEAST_ONE)[:, None]
        yield steps(ffn, keys, RAMP, one, values[:, place + 1], level_on(ffn, centres, sinks))


@torch.no_grad()
def _centres(scorer: Scorer, ffns: Sequence[FFN], targets: Sequence[Target], values: Tensor) -> Tensor:
    """The mean input of each FFN but the first, where each target's values are added: (FFNs - 1, targets, width)."""
    found = []
    for turn in range(CONTEXTS):
        examples, places = zip(*(target.at(turn) for target in targets), strict=True)
        batch = Batch(scorer, examples, list(map(min, places)), ffns[-1].up)
        with batch.adding_each(ffns, values, places), watching(ffns[1:], len(targets)) as states:
            batch.run(until=ffns[-1].up)
        where = batch.mask(places, states[0])[..., None]
        found.append((torch.stack(states) * where).sum(2) / where.sum(1))
    return torch.stack(found).mean(0).cpu()
