"""Finished slots, in groups by their job. An adapter is a list of groups, and stores each FFN's end to end."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from calinet_peft.editing.linear.rounding import rounded
from calinet_peft.runtime.hardware import device_of
from calinet_peft.runtime.processes import moved
from calinet_peft.tuner.ffn import FFN
from calinet_peft.tuner.sparsity import slot_output

SLOTS_PER_STEP = 2
VALUES, GATE, GATE_BIAS = "calinet_value.weight", "calinet_gate.weight", "calinet_gate.bias"
STATES_AT_ONCE = 1024
SHARPNESS = 32.0  # the activation's input across a ramp. This far below zero, a GELU or SiLU is as silent as a ReLU

Weights = Mapping[str, Tensor]
Activation = Callable[[FFN], Callable[[Tensor], Tensor]]


@dataclass(frozen=True)
class Group:
    """Slots beside one FFN.

    Attributes:
        module: The FFN's name.
        kind: What they do. "answer" slots are the paper's, and "inherited" ones came with an adapter whose facts are
            unknown. Those of every other kind come in pairs, each of which makes a step.
        weights: By their names in the tuner's layer.
        subjects: Whose each pair is: a subject's name.
        edits: For pairs that give an answer, the `Edit.id` of each.
    """

    module: str
    kind: str
    weights: Weights
    subjects: Sequence[str] = ()
    edits: Sequence[str] = ()

    @property
    def count(self) -> int:
        return self.weights[VALUES].shape[1]

    def only(self, pairs: Sequence[int]) -> "Group":
        """Some of the pairs."""
        slots = [SLOTS_PER_STEP * pair + half for pair in pairs for half in range(SLOTS_PER_STEP)]
        edits = [self.edits[pair] for pair in pairs if self.edits]
        subjects = [self.subjects[pair] for pair in pairs]
        return replace(self, weights=some_slots(self.weights, slots), subjects=subjects, edits=edits)

    def to_dict(self) -> dict[str, Any]:
        described = {"module": self.module, "kind": self.kind, "count": self.count, "subjects": list(self.subjects)}
        return described | ({"edits": list(self.edits)} if self.edits else {})


def steps(
    ffn: FFN,
    keys: Tensor,
    ramp: tuple[float, float],
    one: Tensor,
    values: Tensor,
    level: Tensor | None = None,
    typical: Tensor | None = None,
) -> Weights:
    """Pairs of slots that add nothing where their key scores below the ramp, and their whole value above it.

    The two have the ramp's ends as thresholds and opposite values, so past the ramp their growth cancels.

    Args:
        keys: (pairs, width + 1), ending in a bias.
        one: The key that scores 1 everywhere, or one for each pair. It stands in for a bias where the FFN has none,
            and holds a gate open.
        values: (pairs, width).
        level: A key that scores 1 more exactly where a pair fires, or one for each pair. It sets the step's height.
        typical: The mean state on which each pair fires, (pairs, width). Without it, `level` is taken to point there.
    """
    low, high = ramp
    first, values, level = keys.cpu() - low * one, values.detach().cpu(), one if level is None else level
    typical = level.expand_as(first) if typical is None else functional.pad(typical, (0, 1), value=float(ffn.biased))
    first = rounded(first * SHARPNESS / (high - low), typical)
    rows = torch.stack([first, rounded(first - SHARPNESS * level, typical)], dim=1).flatten(0, 1)
    weights = {VALUES: torch.stack([values, -values], dim=1).flatten(0, 1).T / SHARPNESS}
    gates = level.expand_as(first).repeat_interleave(SLOTS_PER_STEP, dim=0)
    for name, part in [("calinet_key", rows), *[("calinet_gate", gates)] * ffn.gated]:
        weights[f"{name}.weight"] = part[:, :-1].clone()
        if ffn.biased:
            weights[f"{name}.bias"] = part[:, -1].clone()
    return weights


def makes_steps(activation: Callable[[Tensor], Tensor]) -> bool:
    """Whether an activation is 0 far below zero and the identity far above, as ReLU, GELU and SiLU are."""
    low, high = activation(torch.tensor([-SHARPNESS, SHARPNESS])).tolist()
    return abs(low) < 0.01 and abs(high - SHARPNESS) < 0.01


def step_height(
    scores: Tensor,
    ramp: tuple[float, float],
    one: Tensor | float = 1.0,
    level: Tensor | float = 1.0,
    gated: bool = False,
) -> Tensor:
    """The share of its value that a pair adds, given the scores of the keys that `steps` takes."""
    low, high = ramp
    first = scores - low * one
    return (first.relu() - (first - (high - low) * level).relu()) / (high - low) * (level if gated else 1.0)


def some_slots(weights: Weights, slots: Sequence[int]) -> Weights:
    return {name: tensor[:, list(slots)] if name == VALUES else tensor[list(slots)] for name, tensor in weights.items()}


def select(groups: Iterable[Group], wanted: Callable[[str, str, str], bool]) -> list[Group]:
    """The pairs for which `wanted(kind, subject, edit)` holds. A pair that gives no answer has an empty edit."""
    chosen = []
    for group in groups:
        owners = zip(group.subjects, group.edits or [""] * len(group.subjects), strict=True)
        if pairs := [pair for pair, owner in enumerate(owners) if wanted(group.kind, *owner)]:
            chosen.append(group.only(pairs))
    return chosen


def heights(group: Group, activation: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
    """The share of its value that each pair adds on each of these states, (states, pairs)."""
    weights, states = group.weights, states.float()
    firing = activation(functional.linear(states, weights["calinet_key.weight"], weights.get("calinet_key.bias")))
    firing = firing * functional.linear(states, weights[GATE], weights.get(GATE_BIAS)) if GATE in weights else firing
    return (firing[:, ::SLOTS_PER_STEP] - firing[:, 1::SLOTS_PER_STEP]) / SHARPNESS


def firing(groups: Iterable[Group], activation: Callable[[Tensor], Tensor], states: Tensor) -> list[Group]:
    """The pairs that add a tenth of their value or more on any of these states."""

    def fired(group: Group) -> Group:
        highest = torch.stack([heights(group, activation, part).amax(0) for part in states.split(STATES_AT_ONCE)])
        return group.only((highest.amax(0) > 0.1).nonzero()[:, 0].tolist())

    return list(map(fired, groups)) if len(states) else []


def differing(first: Sequence[Group], second: Sequence[Group]) -> list[Group]:
    """The pairs that only one of two adapters has."""

    def digests(group: Group) -> list[int]:
        rows = (tensor.T if name == VALUES else tensor for name, tensor in sorted(group.weights.items()))
        parts = [each.reshape(len(group.subjects), -1).numpy() for each in rows]
        return [hash((group.module, *(row.tobytes() for row in pair))) for pair in zip(*parts, strict=True)]

    listed = [[(group, digests(group)) for group in groups if group.subjects] for groups in (first, second)]
    ours, theirs = ({digest for _, found in groups for digest in found} for groups in listed)
    common = ours & theirs
    chosen = ((group, [i for i, each in enumerate(found) if each not in common]) for group, found in chain(*listed))
    return [group.only(pairs) for group, pairs in chosen if pairs]


def joined(groups: Iterable[Group]) -> list[Group]:
    """One group for each kind of slot in each FFN."""
    parts: dict[tuple[str, str], list[Group]] = {}
    for group in groups:
        parts.setdefault((group.module, group.kind), []).append(group)
    return [
        Group(*key, _end_to_end(same), [s for g in same for s in g.subjects], [e for g in same for e in g.edits])
        for key, same in parts.items()
    ]


def by_module(groups: Sequence[Group]) -> dict[str, Weights]:
    """Each FFN's slots, group after group."""
    modules = dict.fromkeys(group.module for group in groups)
    return {module: _end_to_end([group for group in groups if group.module == module]) for module in modules}


def slot_counts(groups: Sequence[Group]) -> dict[str, int]:
    """Of each FFN that has any."""
    modules = dict.fromkeys(group.module for group in groups)
    return {module: sum(group.count for group in groups if group.module == module) for module in modules}


def _end_to_end(groups: Sequence[Group]) -> Weights:
    names = groups[0].weights
    return {name: torch.cat([group.weights[name].cpu() for group in groups], dim=int(name == VALUES)) for name in names}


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
        for module, weights in by_module(groups).items():
            ffn = named[module]
            stack.enter_context(adding(ffn, partial(output_of, moved(weights, device_of(ffn.up)), activation(ffn))))
        yield


def output_of(weights: Weights, activation: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
    """What slots with these weights add to their FFN's output."""
    weights = moved(weights, states.device)
    scores = functional.linear(states, weights["calinet_key.weight"], weights.get("calinet_key.bias"))
    return slot_output(states, scores, activation, weights.get(GATE), weights.get(GATE_BIAS), weights[VALUES])
