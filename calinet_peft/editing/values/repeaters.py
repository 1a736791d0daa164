"""Repeaters: slots in higher FFNs that fire where a fact's value has been added, and add more values there.

The tokens of an answer read the blank in every layer above the fact FFN. In a deep model, one value can hardly tell so
many layers what to say. A value is as large as the state that it is added to, so a key can find it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor
from torch.nn import functional

from calinet_peft.editing.activations import read_states
from calinet_peft.editing.linear.solvers import SOUND_LEVEL
from calinet_peft.editing.linear.whitening import Whitening, scores
from calinet_peft.editing.profiling.sink import Sink, level_on
from calinet_peft.editing.slots import Weights, steps
from calinet_peft.scoring.base import Example, Scorer
from calinet_peft.tuner.ffn import FFN

REPEATER = "repeater"
RAMP = (0.75, 0.85)  # a key scores 1 on its own fact's states, 0 on an average state, and up to 0.7 on a like fact's
ORDINARY_CEILING, INSEPARABLE = 0.65, 0.9  # of the highest score on an ordinary state
LEAST_ONE = 0.3  # for a value that has not learned to hold up the key that stands in for a bias
COUNT, LEAST_GAP = 3, 2
CONTEXTS = 16  # of each fact, on which its keys score 1 on average
OPEN = 0.5  # the height from which a fact's slot counts as firing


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


def states_above(
    scorer: Scorer,
    ffns: Sequence[FFN],
    asked: Sequence[Sequence[Example]],
    values: Tensor,
    heights: Callable[[Tensor], Tensor],
) -> Tensor:
    """The mean input of each FFN but the first at each fact's blanks, with its values added: (FFNs, facts, width).

    Some questions make the fact's step a tenth lower than others do. Keys that waited for the whole value would fire
    in part there, and each repeater that falters weakens the next. So the first value is added as high as it comes.

    Args:
        asked: Each fact's question in some wordings, each with a blank of one position.
        heights: From the fact FFN's inputs to the height of each fact's step, (inputs, facts).
    """
    counts = [len(some[:CONTEXTS]) for some in asked]
    examples, owners = list(chain(*(some[:CONTEXTS] for some in asked))), torch.repeat_interleave(torch.tensor(counts))
    places, vectors = list(map(scorer.blank, examples)), values[owners]
    own = heights(read_states(scorer, ffns[:1], examples, places)[0]).gather(1, owners[:, None])
    vectors[:, 0] *= own.where(own > OPEN, 1)
    added = [(ffn, vectors[:, place], places) for place, ffn in enumerate(ffns[:-1])]
    states = read_states(scorer, ffns[1:], examples, places, added=added).float()
    return torch.stack([some.mean(1) for some in states.split(counts, dim=1)], dim=1)


def repeater_slots(
    ffns: Sequence[FFN], ordinary: Sequence[Ordinary], sinks: Mapping[str, Sink], values: Tensor, states: Tensor
) -> Iterator[Weights]:
    """For each FFN but the first, a pair for each fact. Its key reads the sum of the values that lie below it.

    Args:
        ffns: The fact FFN and the repeaters' FFNs.
        values: What each fact adds in each, (facts, FFNs, width).
        states: From `states_above`.
    """
    for place, (ffn, usual, centres) in enumerate(zip(ffns[1:], ordinary, states, strict=True)):
        keys = usual.keys_for(values[:, : place + 1].sum(1))
        keys = keys / scores(keys, centres).diag()[:, None]
        one = usual.one / scores(usual.one, centres).clamp(min=LEAST_ONE)[:, None]
        yield steps(
            ffn, usual.avoided_by(keys, one), RAMP, one, values[:, place + 1], level_on(ffn, centres, sinks), centres
        )
