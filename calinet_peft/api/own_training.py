"""Rows and batches for training slots with `Trainer`, or in a loop of one's own."""

import random
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from calinet_peft.adapters.revising import apart_from
from calinet_peft.editing.examples import make_examples
from calinet_peft.errors import CaliNetError
from calinet_peft.evaluation.cka import spelling_problem
from calinet_peft.evaluation.token_conflicts import check_twins
from calinet_peft.facts.locality import Bystanders
from calinet_peft.facts.readers.inputs import Inputs
from calinet_peft.facts.readers.reading import FactSource
from calinet_peft.facts.readers.template_files import TemplateSource
from calinet_peft.facts.revision import check_conflicts
from calinet_peft.facts.template import Prompt
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.models.loading import load
from calinet_peft.scoring import make_scorer
from calinet_peft.scoring.base import Example, Scorer

IGNORED = -100  # the label that transformers' losses skip
ANCHORS_PER_ROW = 4


def make_dataset(
    model: Any,
    facts: FactSource,
    *,
    tokenizer: Any = None,
    templates: TemplateSource | None = None,
    keep: FactSource | None = None,
    mask_subject: bool = False,
    anchors: int | None = None,
    seed: int = 0,
) -> list[dict[str, list[int]]]:
    """Each fact in each wording that `calibrate` would teach, then the anchors, as the model's own loss takes them.

    A row has `input_ids` and `labels`, and for a seq2seq model `decoder_input_ids`. Only answers have labels.

    Args:
        keep: Facts that must not change. They get rows like the others.
        mask_subject: Also teach the subject from the object.
        anchors: At most how many prompts about other things to add, each labelled with the first token that the
            base model answers. By default, four for each row of a fact.
        seed: Seeds the choice of anchors.

    The other arguments are those of `assess`.
    """
    if anchors is not None and (type(anchors) is not int or anchors < 0):
        raise CaliNetError(f"`anchors` is {anchors!r}. Give a whole number, or 0 for none.")
    inputs = Inputs.read(facts, templates, keep)
    loaded = load(model, tokenizer)
    with loaded.at_rest(), loaded.adapted.disable_adapter() if loaded.adapted else nullcontext():
        scorer = make_scorer(loaded.base, loaded.tokenizer)
        book = Phrasebook(inputs.templates, scorer.supports, inputs.facts, inputs.keep)
        check_conflicts(inputs.facts, book)
        check_twins(inputs.facts, inputs.keep, book, scorer.tokens)
        kept = apart_from(inputs.facts, inputs.keep, book)
        for fact in (*inputs.facts, *kept):
            if problem := spelling_problem(scorer, fact):
                raise CaliNetError(f"{fact.origin or fact}: {problem}")
        wordings = {fact: book.of(fact) for fact in (*inputs.facts, *kept)}
        examples = make_examples(scorer, wordings, mask_subject)
        prompts = Bystanders(
            {fact: wordings[fact] for fact in inputs.facts}, book.everyday(), seed, besides=wordings
        ).anchors()
        count = min(len(prompts), ANCHORS_PER_ROW * len(examples) if anchors is None else anchors)
        examples += _as_answered(scorer, random.Random(seed).sample(prompts, count))
    return [_row(example, shifted=loaded.base.can_generate()) for example in examples]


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


@torch.no_grad()
def _as_answered(scorer: Scorer, prompts: Sequence[Prompt]) -> list[Example]:
    examples = [scorer.opening(prompt) for prompt in prompts]
    for batch in scorer.batches(examples):
        tops = scorer.logits([examples[i] for i in batch]).argmax(1).split([len(examples[i].labels) for i in batch])
        for i, top in zip(batch, tops, strict=True):
            examples[i] = replace(examples[i], labels=top.tolist())
    return examples


def _row(example: Example, shifted: bool) -> dict[str, list[int]]:
    """A causal model's loss shifts the labels itself, so they stand one place later, under their own tokens."""
    labels = [IGNORED] * example.start + example.labels
    if example.decoder_ids:
        return {"input_ids": example.input_ids, "decoder_input_ids": example.decoder_ids, "labels": labels}
    if shifted:
        return {"input_ids": example.input_ids + labels[-1:], "labels": [IGNORED, *labels]}
    return {"input_ids": example.input_ids, "labels": labels + [IGNORED] * (len(example.input_ids) - len(labels))}
