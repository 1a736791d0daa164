"""Train slots for a set of facts: one frozen pass, a start for each slot, and the fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from calinet_peft.facts.template import Prompt
from calinet_peft.hardware import fast_precision
from calinet_peft.scoring.base import Scorer
from calinet_peft.training.fitting import AnchorPenalty, check_finite, fit
from calinet_peft.training.frozen import Frozen, anchor_states, frozen_pass
from calinet_peft.training.lessons import Lesson
from calinet_peft.training.objectives import CachedObjective, Objective, ThroughModelObjective
from calinet_peft.training.slots import Slots
from calinet_peft.training.tail import Tail, find_tail
from calinet_peft.training.whitening import Whitening
from calinet_peft.tuner.config import CaliNetConfig
from calinet_peft.tuner.ffn import FFN, choose_ffns, find_ffns
from calinet_peft.tuner.layer import slot_activation

SLOTS_PER_TARGET = 2
FEWEST_SLOTS, MOST_SLOTS = 16, 2048
OUTPUT_TO_STREAM = 4.0
START_VALUE = 0.5
LEAST_SPREAD = 0.2  # of the stream's norm: a few wordings of one fact hardly differ


@dataclass(frozen=True)
class Trained:
    """Each FFN's weights, by their names in the tuner's layer, and how they were made."""

    weights: Mapping[str, Mapping[str, Tensor]]
    num_slots: int
    steps: int
    cached: bool


UNTRAINED = Trained({}, num_slots=1, steps=0, cached=False)


def train_slots(
    scorer: Scorer,
    config: CaliNetConfig,
    num_slots: int | None,
    lessons: Sequence[Lesson],
    anchors: Sequence[Prompt],
    seed: int,
) -> Trained:
    """Train slots for the FFNs that `config` chooses, in a frozen model. `num_slots` is chosen here when None."""
    generator = torch.Generator().manual_seed(seed)
    ffns = choose_ffns(scorer.model, config)
    tail = find_tail(scorer, ffns[0], lessons[0].example) if len(ffns) == 1 else None
    on_subject = [tail is None and _reads_subject(ffn, find_ffns(scorer.model)) for ffn in ffns]
    with fast_precision(scorer.model):
        frozen = frozen_pass(scorer, ffns, on_subject, tail, lessons)
        lengths = {lesson.topic: len(lesson.example.answer) for lesson in lessons}
        calm = anchor_states(scorer, ffns, anchors, list(lengths.values()), generator)
    check_finite(*frozen.states, *calm)

    unsure = frozen.unsure_targets()
    num_slots = num_slots or min(MOST_SLOTS, max(FEWEST_SLOTS, SLOTS_PER_TARGET * len(unsure)))
    order = torch.randperm(len(unsure), generator=generator)[torch.arange(num_slots) % len(unsure)]
    targets = unsure[order.to(unsure.device)]

    penalties = []
    for ffn, states, anchored in zip(ffns, frozen.states, calm, strict=True):
        centres = frozen.mean_by_target(states)
        whitening = Whitening.fit(torch.cat([states, anchored]), states - centres[frozen.targets], ffn.biased)
        if tail is None or frozen.stream is None:
            values, scale = states.new_zeros(num_slots, ffn.width), _stream_size(scorer, ffn, lessons)
        else:
            values = _first_values(frozen, frozen.stream, tail)[targets] / -(-num_slots // len(unsure))
            spread = (frozen.stream - frozen.stream.mean(0)).norm(dim=1).mean().item()
            scale = max(spread, LEAST_SPREAD * frozen.stream.norm(dim=1).mean().item())
        slots = Slots(whitening, whitening(centres[targets]), values, scale, slot_activation(ffn, config), ffn.gated)
        penalties.append(AnchorPenalty(slots, whitening(anchored)))
    banks = [(ffn, penalty.slots) for ffn, penalty in zip(ffns, penalties, strict=True)]

    objective: Objective
    if tail is None or frozen.stream is None:
        objective = ThroughModelObjective(scorer, banks, [lesson.example for lesson in lessons])
    else:
        objective = CachedObjective(banks[0][1], tail, frozen, frozen.stream)
    fit(objective, penalties, generator)
    weights = {ffn.name: slots.export() for ffn, slots in banks}
    check_finite(*(tensor for layer in weights.values() for tensor in layer.values()))
    return Trained(weights, num_slots, objective.steps, cached=tail is not None)


def _reads_subject(ffn: FFN, ffns: Sequence[FFN]) -> bool:
    """Early layers know the subject only on its own tokens. A seq2seq decoder never sees those."""
    return ffn.stack == "encoder" or (not ffn.stack and ffns.index(ffn) < len(ffns) * 2 / 3 - 1)


def _first_values(frozen: Frozen, stream: Tensor, tail: Tail) -> Tensor:
    """For each target, the direction in which the stream makes its token likelier."""
    shortlist = torch.cat([frozen.labels, frozen.rivals.flatten()]).unique()
    weight, bias = tail.weight[shortlist].float(), tail.bias[shortlist]
    gradients = []
    with torch.enable_grad():
        for rows, labels in zip(stream.split(1024), frozen.labels.split(1024), strict=True):
            rows = rows.detach().requires_grad_()
            logits = functional.linear(tail.features(rows), weight, bias)
            loss = functional.cross_entropy(logits, torch.searchsorted(shortlist, labels), reduction="sum")
            gradients += torch.autograd.grad(-loss, rows)
    return functional.normalize(frozen.mean_by_target(torch.cat(gradients)), dim=1) * START_VALUE


@torch.no_grad()
def _stream_size(scorer: Scorer, ffn: FFN, lessons: Sequence[Lesson]) -> float:
    """How large a change it takes to matter at this FFN: a few times its own output."""
    sizes: list[Tensor] = []
    with ffn.down.register_forward_hook(lambda _, args, output: sizes.append(output.float().norm(dim=-1).median())):
        scorer.logits([lesson.example for lesson in lessons[:: -(-len(lessons) // 16)]])
    return OUTPUT_TO_STREAM * sizes[0].item()
