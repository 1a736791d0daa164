"""Find value vectors: those of an adapter's slots, and the model's own."""

import random
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from calinet_peft.errors import CaliNetError
from calinet_peft.tuner.architectures import sizes
from calinet_peft.tuner.ffn import FFN
from calinet_peft.tuner.layer import CaliNetLayer

MOST_NAMED = 200
_NAME = re.compile(r"(?:(encoder|decoder):)?(-?[0-9]{1,9}):([0-9]{1,9})")
_LOUD = 64.0  # lifts a neuron's value clear of the bias, in half precision

Place = tuple[str, int, int]  # stack, layer, neuron


class Listed(Protocol):
    """A run of slots, as an adapter's report lists it. If it names `subjects`, each has a pair."""

    @property
    def module(self) -> str: ...
    @property
    def kind(self) -> str: ...
    @property
    def count(self) -> int: ...
    @property
    def subjects(self) -> Sequence[str]: ...


@dataclass(frozen=True)
class Bank:
    """Values of one kind in one FFN.

    Attributes:
        projection: The module whose input says how strongly each is added.
        columns: Each value's columns of that input. The second of a pair adds the opposite of the first.
        vectors: (values, width).
        subjects: Whom each was made for, if that is known.
    """

    kind: str
    ffn: FFN
    layer: int
    projection: nn.Module
    columns: list[list[int]]
    vectors: Tensor
    subjects: Sequence[str] = ()

    def amounts(self, inner: Tensor) -> Tensor:
        """How many times each value is added, (..., values), given the projection's input."""
        first, *second = (inner[..., list(columns)].float() for columns in zip(*self.columns, strict=True))
        return first - second[0] if second else first


def stack_of(ffns: Sequence[FFN], stack: str) -> list[FFN]:
    return [ffn for ffn in ffns if ffn.stack == stack]


def slot_banks(model: nn.Module, ffns: Sequence[FFN], listed: Sequence[Listed] = ()) -> list[Bank]:
    """The active slots, of the kinds that are `listed`."""
    banks = []
    for ffn in ffns:
        host = model.get_submodule(ffn.name)
        if not isinstance(host, CaliNetLayer):
            continue
        if host.merged_adapters:
            raise CaliNetError("This adapter is merged, so its slots do not run. Call `unmerge_adapter()` first.")
        active = [] if host.disable_adapters else [name for name in host.active_adapters if name in host.calinet_value]
        if len(active) > 1:
            raise CaliNetError(f"The adapters {', '.join(active)} are all active. Choose one with `set_adapter`.")
        for name in active:
            projection = host.calinet_value[name]
            vectors = projection.get_parameter("weight").detach().T.float().cpu()
            layer = stack_of(ffns, ffn.stack).index(ffn)
            for kind, columns, subjects in _runs(vectors, [run for run in listed if run.module == ffn.name]):
                banks.append(Bank(kind, ffn, layer, projection, columns, vectors[[c[0] for c in columns]], subjects))
    return banks


def _runs(vectors: Tensor, listed: Sequence[Listed]) -> Iterator[tuple[str, list[list[int]], Sequence[str]]]:
    """Each bank's kind, columns and subjects. Where no subjects are listed, a pair is known by its opposite values."""

    def detected(start: int, stop: int, kinds: Mapping[int, str]) -> Iterator[tuple[str, list[list[int]], list[str]]]:
        groups = [[start + slot for slot in group] for group in _paired(vectors[start:stop])] if stop > start else []
        for size, kind in kinds.items():
            if columns := [group for group in groups if len(group) == size]:
                yield kind, columns, []

    start = 0
    for run in listed:
        if run.subjects:
            yield run.kind, [[slot, slot + 1] for slot in range(start, start + run.count, 2)], run.subjects
        else:
            yield from detected(start, start + run.count, {2: run.kind, 1: run.kind})
        start += run.count
    yield from detected(start, len(vectors), {2: "pair", 1: "answer"})


def _paired(vectors: Tensor) -> list[list[int]]:
    cancels = ((vectors[1:] == -vectors[:-1]).all(1) & vectors[1:].any(1)).tolist()
    groups = [[0]]
    for slot, opposite in enumerate(cancels, start=1):
        if opposite and len(groups[-1]) == 1:
            groups[-1].append(slot)
        else:
            groups.append([slot])
    return groups


def parse_places(names: Sequence[str]) -> list[Place]:
    """Read names such as "5:120" and "encoder:-1:7"."""
    if len(names) > MOST_NAMED:
        raise CaliNetError(f"That names {len(names):,} values, and the limit is {MOST_NAMED}. Name fewer.")
    places = []
    for name in names:
        if not (found := _NAME.fullmatch(str(name).strip())):
            raise CaliNetError(f"{name!r} names no value. Write LAYER:NEURON, such as 5:120 or encoder:5:120.")
        places.append((found[1] or "", int(found[2]), int(found[3])))
    return places


def sample_places(ffns: Sequence[FFN], stack: str, count: int, rng: random.Random) -> list[Place]:
    """Neurons drawn evenly from all the layers of a stack."""
    places = [(stack, layer, n) for layer, ffn in enumerate(stack_of(ffns, stack)) for n in range(_neurons(ffn))]
    return sorted(rng.sample(places, min(count, len(places))))


def original_banks(ffns: Sequence[FFN], places: Sequence[Place]) -> list[Bank]:
    """The model's own values. A place with no stack is in the one that writes."""
    chosen: dict[tuple[str, int], dict[int, None]] = {}
    for stack, layer, neuron in places:
        own = stack_of(ffns, stack or ffns[-1].stack)
        if not own:
            raise CaliNetError(f"This model has only one stack. Name the value as {layer}:{neuron}, without {stack}.")
        if not -len(own) <= layer < len(own):
            raise CaliNetError(f"There is no layer {layer}. Choose from 0 to {len(own) - 1}, or -1 for the last.")
        if neuron >= _neurons(own[layer]):
            raise CaliNetError(f"Layer {layer} has no neuron {neuron}. Choose from 0 to {_neurons(own[layer]) - 1}.")
        chosen.setdefault((own[0].stack, layer % len(own)), {})[neuron] = None
    banks = []
    for (stack, layer), neurons in chosen.items():
        ffn = stack_of(ffns, stack)[layer]
        banks.append(Bank("original", ffn, layer, ffn.down, [[n] for n in neurons], _values(ffn, list(neurons))))
    return banks


def _neurons(ffn: FFN) -> int:
    return sizes(ffn.down)[0]


def _values(ffn: FFN, neurons: list[int]) -> Tensor:
    """Asked of the projection, whose weights may be transposed, quantised or offloaded."""
    weight = ffn.down.weight
    inner = torch.zeros(len(neurons) + 1, _neurons(ffn), dtype=weight.dtype if weight.is_floating_point() else None)
    inner[range(len(neurons)), neurons] = _LOUD
    made = ffn.down(inner if weight.is_meta else inner.to(weight.device)).float().cpu()
    return (made[:-1] - made[-1]) / _LOUD
