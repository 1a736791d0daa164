"""Repeaters: slots in higher FFNs that fire where a fact's value has been added, and add more values there.

The tokens of an answer read the blank in every layer above the fact FFN. In a deep model, one value can hardly tell so
many layers what to say. A value is as large as the state that it is added to, so a key finds it without fail.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from calinet_peft.editing.activations import Batch, watching
from calinet_peft.editing.values import Target
from calinet_peft.editing.whitening import Whitening
from calinet_peft.scoring.base import Scorer
from calinet_peft.tuner.ffn import FFN

REPEATER = "repeater"
RAMP = (0.7, 0.8)  # a key scores 1 on its own fact's states, and 0 on an average state
COUNT, LEAST_GAP = 3, 2
CONTEXTS = 4  # in which a fact's states are read


def repeater_ffns(ffns: Sequence[FFN], fact: FFN) -> Sequence[FFN]:
    """Evenly spaced, with as much room above the last. A model with few layers above its fact FFN needs none."""
    above = [ffn for ffn in ffns[ffns.index(fact) + 1 :] if ffn.stack == fact.stack]
    gap = len(above) // (COUNT + 1)
    return above[gap - 1 :: gap][:COUNT] if gap >= LEAST_GAP else []


@torch.no_grad()
def repeater_keys(
    scorer: Scorer, ffns: Sequence[FFN], whitenings: Sequence[Whitening], targets: Sequence[Target], values: Tensor
) -> list[tuple[Tensor, Tensor]]:
    """For each FFN but the first, each target's key and its key that scores 1, both (targets, width + 1).

    Args:
        ffns: The fact FFN and the repeaters' FFNs.
        values: What each target adds in each, (targets, FFNs, width).
    """
    centres = torch.zeros(len(ffns) - 1, *values[:, 0].shape)
    for turn in range(CONTEXTS if len(ffns) > 1 else 0):
        examples, places = zip(*(target.at(turn) for target in targets), strict=True)
        batch = Batch(scorer, examples, list(map(min, places)), ffns[-1].up)
        with batch.adding_each(ffns, values, places), watching(ffns[1:], len(targets)) as states:
            batch.run(until=ffns[-1].up)
        where = batch.mask(places, states[0])[..., None]
        centres += ((torch.stack(states) * where).sum(2) / where.sum(1)).cpu() / CONTEXTS
    found = []
    for whitening, own in zip(whitenings, centres, strict=True):
        offsets, levels = whitening(own).split([own.shape[1], 1], dim=1)
        keys = torch.cat([offsets / offsets.square().sum(1, keepdim=True), 0 * levels], dim=1)
        found.append((whitening.fold(keys), whitening.one / levels))
    return found
