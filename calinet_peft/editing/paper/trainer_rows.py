"""Rows and batches for training slots with `Trainer`, or in a loop of one's own."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.locality import LocalityPrompts
from calinet_peft.facts.template import Prompt
from calinet_peft.facts.wordings import Phrasebook, Wordings
from calinet_peft.scoring.base import Example, Scorer

IGNORED = -100  # the label that transformers' losses skip
ANCHORS_PER_ROW = 4


@dataclass(frozen=True)
class Collator:
    """Pads the rows of `make_dataset` into a batch. The tokenizer needs no padding token, and its side is ignored."""

    tokenizer: Any

    def __call__(self, rows: Sequence[Mapping[str, Sequence[int]]]) -> dict[str, Tensor]:
        def padded(name: str, filler: int) -> Tensor:
            return pad_sequence([torch.as_tensor(row[name]) for row in rows], batch_first=True, padding_value=filler)

        if not rows or not all({"input_ids", "labels"} <= row.keys() for row in rows):
            raise CaliNetError("A batch needs rows with `input_ids` and `labels`. Make them with `make_dataset`.")
        tokens = [name for name in ("input_ids", "decoder_input_ids") if name in rows[0]]
        batch = {name: padded(name, self.tokenizer.pad_token_id or 0) for name in tokens}
        mask = (padded("input_ids", IGNORED) != IGNORED).long()
        return batch | {"attention_mask": mask, "labels": padded("labels", IGNORED)}


def anchor_examples(
    scorer: Scorer,
    book: Phrasebook,
    facts: Sequence[Fact],
    seen: Mapping[Fact, Wordings],
    rows: int,
    most: int | None,
    seed: int,
) -> list[Example]:
    """At `most` this many prompts about other things than those `seen`, or else a few for each of the facts' `rows`."""
    prompts = LocalityPrompts({fact: seen[fact] for fact in facts}, book.everyday(), seed, besides=seen).anchors()
    count = min(len(prompts), ANCHORS_PER_ROW * rows if most is None else most)
    return _as_answered(scorer, random.Random(seed).sample(prompts, count))


@torch.no_grad()
def _as_answered(scorer: Scorer, prompts: Sequence[Prompt]) -> list[Example]:
    examples = [scorer.opening(prompt) for prompt in prompts]
    for batch in scorer.batches(examples):
        tops = scorer.logits([examples[i] for i in batch]).argmax(1).split([len(examples[i].labels) for i in batch])
        for i, top in zip(batch, tops, strict=True):
            examples[i] = replace(examples[i], labels=top.tolist())
    return examples


def as_row(example: Example, shifted: bool) -> dict[str, list[int]]:
    """A causal model's loss shifts the labels itself, so they stand one place later, under their own tokens."""
    labels = [IGNORED] * example.start + example.labels
    if example.decoder_ids:
        return {"input_ids": example.input_ids, "decoder_input_ids": example.decoder_ids, "labels": labels}
    if shifted:
        return {"input_ids": example.input_ids + labels[-1:], "labels": [IGNORED, *labels]}
    return {"input_ids": example.input_ids, "labels": labels + [IGNORED] * (len(example.input_ids) - len(labels))}
