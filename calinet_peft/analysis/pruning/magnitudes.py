"""Choose the smallest weights, and set them to zero."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from calinet_peft.analysis.pruning.layers import Layers

_HALF = 16  # bits of a float32


def smallest(layers: Layers, amount: float, per_layer: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tensor, with a mask of its weights that are among the smallest `amount`. It may be changed once yielded.

    The masks hold exactly that share, rounded, of all the weights, or of each layer's. Among equals the first go,
    so the choice depends on nothing but the weights.
    """
    pools = list(layers.values()) if per_layer else [[weight for layer in layers.values() for weight in layer]]
    for pool in pools:
        limit, ties = _threshold(pool, round(amount * sum(weight.numel() for weight in pool)))
        for weight in pool:
            magnitudes = _magnitudes(weight)
            mask, equal = magnitudes < limit, (magnitudes == limit).nonzero()[:ties, 0]
            mask[equal] = True
            ties -= len(equal)
            yield weight, mask.view(weight.shape)


@contextmanager
def pruned(layers: Layers, amount: float, per_layer: bool = False) -> Iterator[None]:
    """Prune for the length of the block. Afterwards the weights are back, bit for bit."""
    removed = []
    try:
        for weight, mask in smallest(layers, amount, per_layer):
            removed.append((weight, mask.cpu(), weight.detach()[mask].cpu()))
            weight.detach().masked_fill_(mask, 0)
        yield
    finally:
        for weight, mask, values in removed:
            weight.detach().masked_scatter_(mask.to(weight.device), values.to(weight.device))


def _magnitudes(weight: Tensor) -> Tensor:
    """Flat, as the bits of float32 numbers, which are ordered as the numbers are."""
    return weight.detach().float().abs().flatten().view(torch.int32)


def _threshold(weights: Sequence[Tensor], count: int) -> tuple[int, int]:
    """The magnitude of the `count`th smallest weight, and how many of that very magnitude the count includes.

    It counts by the upper half of the bits and then by the lower, since sorting would copy the whole model.
    """
    upper, count = _reaching((bits >> _HALF for bits in map(_magnitudes, weights)), count)
    alike = (bits[bits >> _HALF == upper] for bits in map(_magnitudes, weights))
    lower, count = _reaching((bits - (upper << _HALF) for bits in alike), count)
    return (upper << _HALF) + lower, count


def _reaching(parts: Iterable[Tensor], count: int) -> tuple[int, int]:
    """The `count`th smallest of these 16-bit numbers, and its place among its equals."""
    counts = torch.zeros(1 << _HALF, dtype=torch.long)
    for part in parts:
        counts += part.bincount(minlength=len(counts)).cpu()
    value = int((counts.cumsum(0) < count).sum())
    return value, count - int(counts[:value].sum())
