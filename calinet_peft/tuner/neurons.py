"""Change the number of an FFN's neurons, in place."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from calinet_peft.runtime.memory import page_out
from calinet_peft.tuner.ffn import FFN


def projections(ffn: FFN) -> dict[nn.Module, tuple[str, ...]]:
    """Each projection, with the parts of a slot that it takes. A fused one takes a part in each half."""
    if ffn.linear is not None:
        return {ffn.up: ("key",), ffn.linear: ("gate",), ffn.down: ("value",)}
    return {ffn.up: ("key", "gate") if ffn.gated else ("key",), ffn.down: ("value",)}


def count_neurons(ffn: FFN) -> int:
    return ffn.down.weight.shape[_neuron_axis(ffn, ffn.down)]


def widened_shapes(ffn: FFN, neurons: int) -> dict[tuple[nn.Module, str], tuple[int, ...]]:
    """The shape that each tensor of the FFN would have with this many neurons, if it depends on them."""
    shapes = {}
    for projection, parts in projections(ffn).items():
        for name, (tensor, axis) in _tensors(ffn, projection).items():
            shapes[projection, name] = (*tensor.shape[:axis], neurons * len(parts), *tensor.shape[axis + 1 :])
    return shapes


def resize(ffn: FFN, kept: int, added: int = 0, slots: Mapping[str, Tensor] | None = None) -> None:
    """Keep the first `kept` neurons, bit for bit, and append `added` others.

    Args:
        slots: Their weights, by names such as "key.bias", with a row for each neuron. What is missing is zero.
    """
    resized = []
    for projection, parts in projections(ffn).items():
        for name, (tensor, axis) in _tensors(ffn, projection).items():
            rows = []
            for part, own in zip(parts, tensor.data.movedim(axis, 0).chunk(len(parts)), strict=True):
                new = (slots or {}).get(f"{part}.{name}")
                rows += [own[:kept], own.new_zeros(added, *own.shape[1:]) if new is None else new.to(own)]
            resized.append((tensor, torch.cat(rows).movedim(0, axis).contiguous()))
    for tensor, data in resized:  # only now, so that running out of memory leaves the FFN whole
        page_out(tensor)
        tensor.grad, tensor.data = None, data
    for projection in projections(ffn):
        if isinstance(projection, Conv1D):
            projection.nx, projection.nf = projection.weight.shape
        elif isinstance(projection, nn.Linear):
            projection.out_features, projection.in_features = projection.weight.shape


def _tensors(ffn: FFN, projection: nn.Module) -> dict[str, tuple[nn.Parameter, int]]:
    found = {"weight": (projection.get_parameter("weight"), _neuron_axis(ffn, projection))}
    if projection is not ffn.down and projection.bias is not None:
        found["bias"] = (projection.get_parameter("bias"), 0)
    return found


def _neuron_axis(ffn: FFN, projection: nn.Module) -> int:
    return int((projection is ffn.down) != isinstance(projection, Conv1D))
