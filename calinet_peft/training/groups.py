"""Finished slots, in groups by their job. An adapter is a list of groups, and stores each FFN's end to end."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from calinet_peft.training.whitening import Whitening
from calinet_peft.tuner.ffn import FFN

SLOTS_PER_SUBJECT = 2
VALUES = "calinet_value.weight"
SILENT = -16.0  # below this score, a GELU or SiLU gives less than 2e-6

Weights = Mapping[str, Tensor]
Activation = Callable[[FFN], Callable[[Tensor], Tensor]]


@dataclass(frozen=True)
class Group:
    """Slots beside one FFN.

    Attributes:
        module: The FFN's name.
        kind: "subject" slots, "answer" slots, or those "inherited" from an adapter whose facts are unknown.
        weights: By their names in the tuner's layer.
        subjects: In a group of subject slots, whose they are, in order.
    """

    module: str
    kind: str
    weights: Weights
    subjects: Sequence[str] = ()

    @property
    def count(self) -> int:
        return self.weights[VALUES].shape[1]

    def only(self, subjects: Container[str]) -> "Group":
        """The slots of these subjects."""
        slots = [slot for slot in range(self.count) if self.subjects[slot // SLOTS_PER_SUBJECT] in subjects]
        kept = [subject for subject in self.subjects if subject in subjects]
        return replace(self, weights=some_slots(self.weights, slots), subjects=kept)

    def to_dict(self) -> dict[str, Any]:
        return {"module": self.module, "kind": self.kind, "count": self.count, "subjects": list(self.subjects)}


def slot_weights(ffn: FFN, whitening: Whitening, keys: Tensor, values: Tensor) -> Weights:
    """The layer's weights, from whitened keys, (slots, width + 1), and values, (slots, width). Gates stay at 1."""
    constant = torch.zeros_like(keys)
    constant[:, -1] = 1
    weights = {VALUES: values.T}
    for name, rows in [("calinet_key", keys), *[("calinet_gate", constant)] * ffn.gated]:
        weights[f"{name}.weight"], bias = whitening.fold(rows)
        if ffn.biased:
            weights[f"{name}.bias"] = bias
    return weights


def some_slots(weights: Weights, slots: Sequence[int]) -> Weights:
    return {name: tensor[:, list(slots)] if name == VALUES else tensor[list(slots)] for name, tensor in weights.items()}


def by_module(groups: Sequence[Group]) -> dict[str, Weights]:
    """Each FFN's slots, group after group."""
    parts: dict[str, list[Weights]] = {}
    for group in groups:
        parts.setdefault(group.module, []).append(group.weights)
    return {
        module: {name: torch.cat([each[name] for each in found], dim=int(name == VALUES)) for name in found[0]}
        for module, found in parts.items()
    }


@contextmanager
def adding(ffn: FFN, delta: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Add a function of the FFN's input to its output. It runs in float32, whatever the model does."""
    waiting: list[Tensor] = []

    def read(_: nn.Module, args: tuple[Tensor, ...]) -> None:
        waiting[:] = args[:1]

    def write(_: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        with torch.autocast(output.device.type, enabled=False):
            return output + delta(waiting.pop().float()).view_as(output).to(output)

    with ffn.up.register_forward_pre_hook(read), ffn.down.register_forward_hook(write):
        yield


@contextmanager
def running(groups: Sequence[Group], ffns: Sequence[FFN], activation: Activation) -> Iterator[None]:
    """Run finished slots in a model that has no adapter, so that later ones are trained with them in place."""
    named = {ffn.name: ffn for ffn in ffns}
    with ExitStack() as stack:
        for group in groups:
            ffn, delta = named[group.module], _delta_of_pairs if group.kind == "subject" else delta_of
            stack.enter_context(adding(ffn, partial(delta, group.weights, activation(ffn))))
        yield


def _delta_of_pairs(weights: Weights, activation: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
    """As `delta_of`. A batch names few subjects, and the pair of any other is silent, since its first slot is."""
    first = {name: tensor[::SLOTS_PER_SUBJECT] for name, tensor in weights.items() if name != VALUES}
    rows = states.flatten(0, -2).to(weights[VALUES].device)
    scores = functional.linear(rows, first["calinet_key.weight"], first.get("calinet_key.bias"))
    awake = (scores.amax(0) > SILENT).repeat_interleave(SLOTS_PER_SUBJECT).nonzero()[:, 0]
    return delta_of(some_slots(weights, awake.tolist()), activation, states)


def delta_of(weights: Weights, activation: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
    """What slots add to their FFN's output, as the tuner's layer computes it."""

    def project(name: str) -> Tensor:
        return functional.linear(
            states.to(weights[VALUES].device), weights[f"{name}.weight"], weights.get(f"{name}.bias")
        )

    firing = activation(project("calinet_key"))
    return (firing * project("calinet_gate") if "calinet_gate.weight" in weights else firing) @ weights[VALUES].T
