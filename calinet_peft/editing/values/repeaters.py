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
from calinet_peft.editing.linear.solvers import SOUND_LEVEL
from calinet_peft.editing.linear.whitening import Whitening, scores
from calinet_peft.editing.profiling.sink import Sink, level_on
from calinet_peft.editing.slots import Weights, steps
from calinet_peft.editing.values.training import Target
from calinet_peft.scoring.base import Scorer
from calinet_peft.tuner.ffn import FFN

REPEATER = "repeater"
RAMP = (0.75, 0.85)  # a key scores 1 on its own fact's states, 0 on an average state, and up to 0.7 on a like fact's
ORDINARY_CEILING, INSEPARABLE = 0.65, 0.9  # of the highest score on an ordinary state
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
    """An FFN's ordinary inputs, (n, width), and the key that scores about 1 on them."""

    states: Tensor
    one: Tensor

    @classmethod
    def of(cls, states: Tensor, biased: bool) -> "Ordinary":
        one = Whitening.fit(states, biased).one
        return cls(states[scores(one, states) > SOUND_LEVEL], one)  # sink.py looks after the others

    def keys_for(self, directions: Tensor) -> Tensor:
        """Keys that read these directions, (n, width), and score 0 on an average state."""
        deviation = self.states.float().std(0)
        keys = directions / deviation.clamp(min=0.1 * deviation.median())
        return functional.pad(keys, (0, 1)) - (keys @ self.states.float().mean(0))[:, None] * self.one

    def avoided_by(self, keys: Tensor, one: Tensor) -> Tensor:
        """These keys, with thresholds that no ordinary state reaches. A key that cannot tell them apart never fires.

        Args:
            one: For each key, what its threshold multiplies. Both score 1 where the key should fire.
        """
        highest = (scores(keys, self.states) / scores(one, self.states)).amax(0)[:, None]
        raised = (highest.clamp(ORDINARY_CEILING, INSEPARABLE) - ORDINARY_CEILING) / (1 - ORDINARY_CEILING)
        return ((keys - raised * one) / (1 - raised)).where(highest < INSEPARABLE, -one)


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
        keys = usual.keys_for(values[:, : place + 1].sum(1))
        keys = keys / scores(keys, centres).diag()[:, None]
        one = usual.one / scores(usual.one, centres).clamp(min=LEAST_ONE)[:, None]
        yield steps(ffn, usual.avoided_by(keys, one), RAMP, one, values[:, place + 1], level_on(ffn, centres, sinks))


@torch.no_grad()
def _centres(scorer: Scorer, ffns: Sequence[FFN], targets: Sequence[Target], values: Tensor) -> Tensor:
    """The mean input of each FFN but the first, where each target's values are added: (FFNs - 1, targets, width)."""
    found = []
    for turn in range(CONTEXTS):
        examples, places = zip(*(target.at(turn) for target in targets), strict=True)
        batch = Batch(scorer, examples, list(map(min, places)), ffns[-1].up)
        with batch.adding_each(ffns, values, places), watching(ffns[1:], len(targets)) as states:
            batch.run(until=ffns[-1].up)
        read = torch.stack([each.cpu() for each in states])  # the FFNs may be on several devices
        where = batch.mask(places, read[0])[..., None]
        found.append((read * where).sum(2) / where.sum(1))
    return torch.stack(found).mean(0)
