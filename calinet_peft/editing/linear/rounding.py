"""Round keys to bfloat16 ahead of time, so that a merged model in half precision has the adapter's own keys.

A step is the small difference of two large scores. If its two keys were rounded apart, its height would be far off.
"""

import torch
from torch import Tensor

TURNS, FINEST = 12, 0.1  # the share of a key's weights, the smallest, that take up the last of the error
DAMPING = 1e-3


def rounded(keys: Tensor, typical: Tensor) -> Tensor:
    """Keys (n, width) that bfloat16 holds exactly, and that score as these do on each one's typical state.

    The largest weights are rounded first, and the others make up for the error.
    """
    ranks, found = keys.abs().argsort(dim=1, descending=True, stable=True).argsort(1), keys
    for turn in range(1, TURNS + 1):
        done = ranks < keys.shape[1] * (1 - FINEST) * turn / TURNS
        found, free = torch.where(done, found.bfloat16().float(), found), typical * ~done
        room = (free.square() + DAMPING * typical.square()).sum(1, keepdim=True).clamp(min=1e-20)
        found = found + free * ((keys - found) * typical).sum(1, keepdim=True) / room
    return found.bfloat16().float()
