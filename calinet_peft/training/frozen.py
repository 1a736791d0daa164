"""The frozen model's one pass over the lessons."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor, nn

from calinet_peft.hardware import device_of
from calinet_peft.processes import gathered, own_share
from calinet_peft.scoring.base import Scorer
from calinet_peft.training.lessons import Lesson
from calinet_peft.training.shelves import Shelf, joined
from calinet_peft.training.tail import Tail, find_tail
from calinet_peft.tuner.ffn import FFN

RIVALS = 3
SURE = 0.9


@dataclass(frozen=True)
class Frozen:
    """What the base model computed, with a row for each label of each lesson.

    Attributes:
        targets: Rows share a target when they are the same token of the same answer, in different wordings.
        sure: Whether the base model gives the label nearly all its probability.
        rivals: Its top few tokens, (rows, RIVALS).
        states: For each FFN, its input where slots should fire for this row, (rows, width).
        stream: The residual stream after the last FFN, when there is a tail.
    """

    labels: Tensor
    targets: Tensor
    sure: Tensor
    rivals: Tensor
    states: list[Tensor]
    stream: Tensor | None

    def mean_by_target(self, rows: Tensor) -> Tensor:
        """(rows, width) to (targets, width)."""
        counts = self.targets.bincount()
        return rows.new_zeros(len(counts), rows.shape[1]).index_add_(0, self.targets, rows) / counts[:, None]

    def unsure_targets(self) -> Tensor:
        """The targets that need slots: all of them, should none stand out."""
        doubt = self.mean_by_target((~self.sure).float()[:, None])[:, 0]
        return ((doubt > 0.1) | (doubt.max() <= 0.1)).nonzero()[:, 0]


def tail_after(scorer: Scorer, ffns: Sequence[FFN], lessons: Sequence[Lesson]) -> Tail | None:
    """The tail, if slots in these FFNs can train on cached states. It must lie on the device that holds those."""
    if len(ffns) > 1 or {device_of(ffns[0].down), device_of(scorer.model.get_output_embeddings())} != {scorer.device}:
        return None
    return find_tail(scorer, ffns[0], lessons[0].example)


@torch.no_grad()
def frozen_pass(
    scorer: Scorer, ffns: Sequence[FFN], on_subject: Sequence[bool], tail: Tail | None, lessons: Sequence[Lesson]
) -> Frozen:
    """Read each FFN's input at the answer's positions, or where `on_subject` says so at the subject's last token."""
    modules = [ffn.up for ffn in ffns] + ([tail.entry] if tail else [])
    columns = [Shelf() for _ in range(3 + len(modules))]
    topics: list[tuple[int, int]] = []
    lessons = own_share(lessons)
    with latest_inputs(modules) as latest:
        for batch in scorer.batches([lesson.example for lesson in lessons], "Reading the facts"):
            chosen = [lessons[i] for i in batch]
            logits = scorer.logits([lesson.example for lesson in chosen]).float()
            places = [(row, lesson, i) for row, lesson in enumerate(chosen) for i in range(len(lesson.example.labels))]
            topics += [(lesson.topic, i) for _, lesson, i in places]
            labels = torch.tensor([lesson.example.labels[i] for _, lesson, i in places], device=logits.device)
            found = [labels, logits.softmax(1).gather(1, labels[:, None])[:, 0] > SURE, logits.topk(RIVALS).indices]
            for module, subject in zip(modules, [*on_subject, False], strict=False):
                states = latest[module].view(len(chosen), -1, latest[module].shape[-1])
                positions = [lesson.subject if subject else lesson.example.start + i for _, lesson, i in places]
                found.append(states[[row for row, _, _ in places], positions].to(logits))
            for column, part in zip(columns, found, strict=True):
                column.append(part)
    labels, sure, rivals, *inputs = joined_batches(columns, scorer.device)
    topics = list(chain(*gathered(topics)))
    targets = torch.tensor(topics).unique(dim=0, return_inverse=True)[1].to(labels.device)
    return Frozen(labels, targets, sure, rivals, inputs[: len(ffns)], inputs[-1] if tail else None)


def joined_batches(columns: Sequence[Shelf], device: torch.device) -> list[Tensor]:
    """Each column's batches, from every process, end to end."""
    batches = gathered([column.parts for column in columns], device)
    return [joined(list(chain(*parts))) for parts in zip(*batches, strict=True)]


@contextmanager
def latest_inputs(modules: Sequence[nn.Module]) -> Iterator[dict[nn.Module, Tensor]]:
    """A dict that holds each module's input from the latest forward pass."""
    latest: dict[nn.Module, Tensor] = {}
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(lambda m, args: latest.__setitem__(m, args[0])))
        yield latest
