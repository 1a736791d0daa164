"""Answer slots, which fire where the answer is written: one frozen pass, a start for each slot, and the fit."""

from collections.abc import Sequence

import torch
from torch import Tensor

from calinet_peft.hardware import fast_precision
from calinet_peft.processes import by_main
from calinet_peft.scoring.base import Scorer
from calinet_peft.training.anchor_states import Background, end_to_end, prompt_states, text_states
from calinet_peft.training.anchors import Anchors
from calinet_peft.training.fitting import ANCHOR_WEIGHT, TEXT_MARGIN, TEXT_WEIGHT, AnchorPenalty, check_finite, fit
from calinet_peft.training.frozen import Frozen, frozen_pass, tail_after
from calinet_peft.training.groups import Activation, Group
from calinet_peft.training.lessons import Lesson
from calinet_peft.training.objectives import CachedObjective, Objective, ThroughModelObjective
from calinet_peft.training.resuming import remembered
from calinet_peft.training.shelves import by_rows, joined
from calinet_peft.training.slots import Slots
from calinet_peft.training.starts import aimed_values, assign_targets, blank_values, reads_subject
from calinet_peft.training.whitening import Whitening
from calinet_peft.tuner.ffn import FFN, find_ffns


def train_answer_slots(
    scorer: Scorer,
    ffns: Sequence[FFN],
    activation: Activation,
    num_slots: int | None,
    lessons: Sequence[Lesson],
    anchors: Anchors,
    background: Background,
    generator: torch.Generator,
) -> tuple[list[Group], int, bool]:
    """The slots, the number of steps, and whether they trained on cached states. The facts set `num_slots` if None.

    The broad anchors and the text join the `background`, all of which the slots must be silent on.
    """
    tail = tail_after(scorer, ffns, lessons)
    on_subject = [tail is None and reads_subject(ffn, find_ffns(scorer.model)) for ffn in ffns]

    def read() -> tuple[Frozen, list[Tensor], list[Tensor], list[Tensor], Tensor]:
        with fast_precision(scorer.model):
            frozen = frozen_pass(scorer, ffns, on_subject, tail, lessons)
            close, broad = prompt_states(scorer, ffns, anchors, lessons, generator)
            text = text_states(scorer, ffns, anchors) if anchors.text else []
            return frozen, close, broad, text, generator.get_state()

    frozen, close, broad, text, draws = remembered("states", read, Frozen)
    generator.set_state(draws.cpu())
    background.add(broad, text)
    calm, text = end_to_end(close, background.prompts), background.text
    del close, broad
    check_finite(*frozen.states, *calm, *text)
    targets = assign_targets(frozen, num_slots, generator)

    def start(i: int) -> tuple[Whitening, Tensor, Tensor, float]:
        ffn, states, centres = ffns[i], frozen.states[i], frozen.mean_by_target(frozen.states[i])
        rewordings = by_rows(lambda rows, targets: rows - centres[targets], states, frozen.targets)
        whitening = Whitening.fit(joined([states, calm[i], text[i]]), rewordings, ffn.biased)
        if tail is not None and frozen.stream is not None:
            return whitening, whitening(centres[targets]), *aimed_values(frozen, frozen.stream, tail, targets)
        return whitening, whitening(centres[targets]), *blank_values(scorer, ffn, lessons, len(targets))

    # Rounding can turn a whitening's axes round, so it is found once, for every process and any resumed run.
    starts = remembered("start", lambda: by_main(lambda: list(map(start, range(len(ffns)))), scorer.device), Whitening)
    banks = [Slots(*found, activation(ffn), ffn.gated) for ffn, found in zip(ffns, starts, strict=True)]
    objective: Objective
    if tail is not None and frozen.stream is not None:
        objective = CachedObjective(banks[0], tail, frozen, frozen.stream)
    else:
        objective = ThroughModelObjective(scorer, [*zip(ffns, banks, strict=True)], [each.example for each in lessons])
    weight = ANCHOR_WEIGHT * anchors.firmness
    penalties = [
        AnchorPenalty(slots, by_rows(slots.whitening, states), *strength)
        for tables, strength in ((calm, (weight,)), (text, (TEXT_WEIGHT, TEXT_MARGIN)))
        for slots, states in zip(banks, tables, strict=True)
    ]
    calm = []  # only its whitened form is needed now
    fit(objective, penalties, generator)

    groups = [slots.export(ffn) for ffn, slots in zip(ffns, banks, strict=True)]
    check_finite(*(tensor for group in groups for tensor in group.weights.values()))
    return groups, objective.steps, tail is not None
