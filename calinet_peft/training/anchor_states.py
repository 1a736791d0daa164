"""What each FFN reads while the frozen model meets the anchors."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from calinet_peft.processes import alone, own_generator, own_share
from calinet_peft.scoring.base import Example, Positions, Scorer
from calinet_peft.training.anchors import Anchors
from calinet_peft.training.frozen import joined_batches, latest_inputs
from calinet_peft.training.lessons import Lesson
from calinet_peft.training.shelves import Shelf, joined
from calinet_peft.tuner.ffn import FFN

CLOSE_WEIGHT = 3
OTHER_TOKENS_KEPT = 0.3  # they outnumber the blanks, and slots are seldom tempted to fire on them
MOST_READINGS = 5  # of one paragraph, each with other words hidden


@dataclass
class Background:
    """Each FFN's inputs on the broad anchors and on running text. A second attempt at answer slots adds to them."""

    prompts: list[Tensor] = field(default_factory=list)
    text: list[Tensor] = field(default_factory=list)

    def add(self, prompts: list[Tensor], text: list[Tensor]) -> None:
        self.prompts, self.text = end_to_end(self.prompts, prompts), end_to_end(self.text, text)


def end_to_end(old: list[Tensor], new: list[Tensor]) -> list[Tensor]:
    """Each FFN's rows from both lists, of which either may be empty."""
    return list(map(joined, zip(old, new, strict=True))) if old and new else old or new


def prompt_states(
    scorer: Scorer, ffns: Sequence[FFN], anchors: Anchors, lessons: Sequence[Lesson], generator: torch.Generator
) -> tuple[list[Tensor], list[Tensor]]:
    """Each FFN's inputs on the close anchors, and on the broad ones: at every blank, and at a sample of other tokens.

    Where there are no such anchors, the list is empty.
    """
    generator = own_generator(generator)
    lengths = list({lesson.topic: len(lesson.example.answer) for lesson in lessons}.values())
    close, answered, broad = own_share(anchors.close), own_share(anchors.answered), own_share(anchors.broad)
    with _keeping(scorer, ffns, generator) as near:
        scorer.rehearse(close, lengths, "Reading close anchors")
        _read(scorer, [scorer.encode(*pair) for pair in answered], "Reading the other facts")
        for states in near:
            states.parts *= CLOSE_WEIGHT
    with _keeping(scorer, ffns, generator) as far:
        scorer.rehearse(broad, lengths, "Reading other anchors")
    return (
        joined_batches(near, scorer.device) if anchors.close or anchors.answered else [],
        joined_batches(far, scorer.device) if anchors.broad else [],
    )


def text_states(scorer: Scorer, ffns: Sequence[FFN], anchors: Anchors) -> list[Tensor]:
    """Each FFN's inputs at every token of the anchors' running text."""
    rng, left = random.Random(anchors.text[0]), anchors.text_tokens
    passages: dict[tuple[int, ...], Example] = {}  # a causal model reads a paragraph in one way only
    for text in (*anchors.text,) * MOST_READINGS:
        ids = scorer.tokens.of(text)[: scorer.max_length // 2]
        passage = scorer.passage(ids, rng)
        passages[tuple(passage.input_ids)] = passage
        if (left := left - len(ids)) <= 0:
            break
    share = own_share(list(passages.values()))
    with _keeping(scorer, ffns, None) as kept:
        _read(scorer, share, "Reading ordinary text")
    return joined_batches(kept, scorer.device)


def _read(scorer: Scorer, examples: Sequence[Example], label: str) -> None:
    for batch in scorer.batches(examples, label):
        scorer.logits([examples[i] for i in batch])


@contextmanager
def _keeping(scorer: Scorer, ffns: Sequence[FFN], sampler: torch.Generator | None) -> Iterator[list[Shelf]]:
    """For each FFN, a shelf that gains its inputs from each pass. With a `sampler`, only some beside the blanks."""
    kept = [Shelf() for _ in ffns]

    def keep(positions: Positions) -> None:
        for ffn, states in zip(ffns, kept, strict=True):
            mask = positions.encoder if ffn.stack == "encoder" else positions.tokens
            if mask is None:  # the encoder runs at the first step of decoding only
                continue
            if ffn.stack != "encoder" and sampler is not None:
                sampled = torch.rand(mask.shape, generator=sampler) < OTHER_TOKENS_KEPT
                mask = positions.blanks | mask & sampled.to(mask.device)
            read = latest[ffn.up].to(mask.device)
            read = read.view(len(mask), -1, read.shape[-1])[:, : mask.shape[1]]  # Longformer pads prompts further
            states.append(read[mask].float())

    with torch.no_grad(), alone(), latest_inputs([ffn.up for ffn in ffns]) as latest, scorer.watching(keep):
        yield kept
