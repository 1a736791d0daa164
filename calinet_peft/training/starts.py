"""Where training starts: how many slots there are, what each fires on, and what it writes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from calinet_peft.scoring.base import Scorer
from calinet_peft.training.frozen import Frozen
from calinet_peft.training.lessons import Lesson
from calinet_peft.training.shelves import Shelf, by_rows, joined
from calinet_peft.training.tail import Tail
from calinet_peft.tuner.ffn import FFN

SLOTS_PER_TARGET = 2
FEWEST_SLOTS, MOST_SLOTS = 16, 2048
START_VALUE = 0.5
LEAST_SPREAD = 0.2  # of the stream's norm: a few wordings of one fact hardly differ
OUTPUT_TO_STREAM = 4.0


def assign_targets(frozen: Frozen, num_slots: int | None, generator: torch.Generator) -> Tensor:
    """The target that each slot starts on. By default there are two for each that the model is unsure of."""
    unsure = frozen.unsure_targets()
    num_slots = num_slots or min(MOST_SLOTS, max(FEWEST_SLOTS, SLOTS_PER_TARGET * len(unsure)))
    order = torch.randperm(len(unsure), generator=generator)[torch.arange(num_slots) % len(unsure)]
    return unsure[order.to(unsure.device)]


def reads_subject(ffn: FFN, ffns: Sequence[FFN]) -> bool:
    """Early layers know the subject only on its own tokens. A seq2seq decoder never sees those."""
    return ffn.stack == "encoder" or (not ffn.stack and ffns.index(ffn) < len(ffns) * 2 / 3 - 1)


def aimed_values(frozen: Frozen, stream: Tensor, tail: Tail, targets: Tensor) -> tuple[Tensor, float]:
    """Values that push the stream towards each slot's token, and the size of the stream."""
    shortlist = torch.cat([frozen.labels, frozen.rivals.flatten()]).unique()
    weight, bias = tail.weight[shortlist].float(), tail.bias[shortlist]
    gradients = Shelf()
    with torch.enable_grad():
        for rows, labels in zip(stream.split(1024), frozen.labels.split(1024), strict=True):
            rows = rows.detach().requires_grad_()
            logits = functional.linear(tail.features(rows), weight, bias)
            loss = functional.cross_entropy(logits, torch.searchsorted(shortlist, labels), reduction="sum")
            gradients.append(torch.autograd.grad(-loss, rows)[0])
    directions = functional.normalize(frozen.mean_by_target(joined(gradients.parts)), dim=1)
    values = directions[targets] * START_VALUE / targets.bincount()[targets, None]
    centre = stream.mean(0)
    spread = by_rows(lambda rows: (rows - centre).norm(dim=1), stream).mean().item()
    return values, max(spread, LEAST_SPREAD * stream.norm(dim=1).mean().item())


@torch.no_grad()
def blank_values(scorer: Scorer, ffn: FFN, lessons: Sequence[Lesson], num_slots: int) -> tuple[Tensor, float]:
    """Values of zero, and how large a change it takes to matter at this FFN: a few times its own output."""
    sizes: list[Tensor] = []
    with ffn.down.register_forward_hook(lambda _, args, output: sizes.append(output.float().norm(dim=-1).median())):
        scorer.logits([lesson.example for lesson in lessons[:: -(-len(lessons) // 16)]])
    return sizes[0].new_zeros(num_slots, ffn.width, device=scorer.device), OUTPUT_TO_STREAM * sizes[0].item()
