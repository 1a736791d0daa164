"""Seq2seq models, each asked in the way that it was trained."""

import math
import random
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.template import Prompt
from calinet_peft.runtime.processes import process_count
from calinet_peft.scoring.answer import Answer
from calinet_peft.scoring.base import Example, Scorer, stretches
from calinet_peft.scoring.decoding import DecodingScorer

SENTINELS = 16  # enough for a passage
MOST_REMEMBERED = 100_000_000  # numbers of the encoder's output
_ANY_PROMPT = Prompt("The cat sat on the ", ".")


class ReplyScorer(DecodingScorer):
    """Instruction-tuned models, such as Flan-T5: the decoder writes the answer alone, then the end of text."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(model, tokenizer)
        starts = (model.generation_config.decoder_start_token_id, getattr(model.config, "decoder_start_token_id", None))
        self.start = [next((token for token in starts if token is not None), self.tokens.padding)]
        vocabulary = tokenizer.get_vocab()
        self.sentinels = [vocabulary[name] for i in range(SENTINELS) if (name := f"<extra_id_{i}>") in vocabulary]
        self.blank_ids = self.sentinels[:1]
        self.lead: list[int] = []
        self.stop = [tokenizer.eos_token_id]
        self._awaited: set[tuple[int, ...]] = set()
        self._encoded: dict[tuple[int, ...], Tensor] = {}
        self._room = 0

    def supports(self, prompt: Prompt) -> bool:
        return bool(self.blank_ids) or prompt.ends_in_blank

    def _marks_blank(self, prompt: Prompt) -> bool:
        return bool(self.blank_ids) and not prompt.ends_in_blank

    def _source(self, prompt: Prompt) -> list[int]:
        ids = self.tokens.of(prompt.before.rstrip())
        if self._marks_blank(prompt):
            ids += self.blank_ids + self.tokens.of(prompt.after)
        ids = self.tokens.opening + ids + self.tokens.closing
        self._check_length(prompt, len(ids))
        return ids

    def _encode(self, prompt: Prompt, answer: str) -> Example:
        ids = self.tokens.of(answer)
        labels = self.lead + ids + self.stop
        answer_labels = range(len(self.lead), len(self.lead) + len(ids))
        return Example(self._source(prompt), 0, labels, answer_labels, self.start + labels[:-1])

    def blank(self, example: Example) -> range:
        ids = example.input_ids
        place = next((i for i, token in enumerate(ids) if token in self.blank_ids), len(ids) - 1)
        return range(place, place + 1)

    def passage(self, ids: list[int], rng: random.Random) -> Example:
        source, written = self._corrupted(ids, rng)
        return Example(self.tokens.opening + source + self.tokens.closing, 0, ids[:1], range(1), self.start + written)

    def _corrupted(self, ids: list[int], rng: random.Random) -> tuple[list[int], list[int]]:
        """What the encoder reads and the decoder writes: spans behind sentinels, or else the text's second part."""
        if not self.sentinels or (not self.lead and rng.random() < 0.5):
            cut = rng.randint(1, len(ids))
            return ids[:cut], ids[cut:]
        source: list[int] = []
        written: list[int] = []
        for sentinel, (shown, hidden) in zip(self.sentinels, stretches(ids, rng), strict=False):
            source += [*shown, sentinel]
            written += [sentinel, *hidden]
        return source, written

    def _answer(self, prompts: Sequence[Prompt], max_tokens: int, label: str) -> list[Answer]:
        sources = [self._source(prompt) for prompt in prompts]
        written = self._decode([self.start] * len(prompts), len(self.lead) + max_tokens + 1, self._ends, label, sources)
        return [Answer(self.tokens.text(ids)) for ids in written]

    @contextmanager
    def about_to_answer(self, prompts: Sequence[Prompt]) -> Iterator[None]:
        if process_count() == 1:  # of several, one seldom answers the prompts that it scored
            self._awaited, self._room = {tuple(self._source(prompt)) for prompt in prompts}, MOST_REMEMBERED
        try:
            yield
        finally:
            self._awaited, self._encoded = set(), {}

    def _forward(self, inputs: dict[str, Any], blanks: Tensor) -> tuple[Tensor, Any]:
        logits, output = super()._forward(inputs, blanks)
        if self._awaited and self._room > 0 and inputs["input_ids"] is not None:  # so the encoder ran
            rows = zip(inputs["input_ids"].tolist(), inputs["attention_mask"].sum(1).tolist(), strict=True)
            for row, (ids, length) in enumerate(rows):
                if (source := tuple(ids[:length])) in self._awaited and source not in self._encoded:
                    self._encoded[source] = output.encoder_last_hidden_state[row, :length].clone()
                    self._room -= self._encoded[source].numel()
        return logits, output

    def _recalled(self, sources: Sequence[list[int]]) -> Tensor | None:
        if any(tuple(source) not in self._encoded for source in sources):
            return None
        return pad_sequence([self._encoded[tuple(source)] for source in sources], batch_first=True)

    def _ends(self, ids: list[int]) -> bool:
        return ids != self.lead and super()._ends(ids)


class SpanScorer(ReplyScorer):
    """T5: the decoder writes the blank's sentinel, the answer, and the next sentinel."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(model, tokenizer)
        self.lead, self.stop = self.sentinels[:1], self.sentinels[1:2]

    def _marks_blank(self, prompt: Prompt) -> bool:
        return True

    def fills_spans(self) -> bool:
        """Whether the model answers a sentinel with one. Instruction tuning leaves that far less likely than chance."""
        example = Example(self._source(_ANY_PROMPT), 0, self.lead, range(1), self.start)
        chance = -math.log(len(self.tokens.tokenizer))
        return self.score([example])[0].log_probs[0] > chance - 5


class DenoisingScorer(ReplyScorer):
    """BART: the decoder rewrites the whole sentence. It is given the part before the blank, and continues."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(model, tokenizer)
        self.blank_ids = [tokenizer.mask_token_id]

    def _marks_blank(self, prompt: Prompt) -> bool:
        return True

    def _corrupted(self, ids: list[int], rng: random.Random) -> tuple[list[int], list[int]]:
        return [
            token for shown, _ in stretches(ids, rng) for token in shown + self.blank_ids
        ], self.tokens.opening + ids

    def _given(self, prompt: Prompt) -> list[int]:
        return self.start + self.tokens.opening + self.tokens.of(prompt.before.rstrip())

    def _encode(self, prompt: Prompt, answer: str) -> Example:
        given, ids = self._given(prompt), self.tokens.after(prompt.before, answer)
        labels = ids + (self.tokens.following(prompt.after)[:1] or self.stop)
        return Example(self._source(prompt), len(given) - 1, labels, range(len(ids)), given + labels[:-1])

    def _answer(self, prompts: Sequence[Prompt], max_tokens: int, label: str) -> list[Answer]:
        starts, sources = [self._given(p) for p in prompts], [self._source(p) for p in prompts]
        written = self._decode(starts, max_tokens + 2, self._ends, label, sources)
        words = [re.match(r"\s*(\W?\w*)", prompt.after) for prompt in prompts]
        return [
            Answer(self._run_on_text(ids), runs_on=True, next_word=word.group(1).strip() if word else "")
            for ids, word in zip(written, words, strict=True)
        ]


def seq2seq_scorer(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Scorer:
    """The form that suits this model."""
    spans = SpanScorer(model, tokenizer)
    if len(spans.sentinels) >= 2:
        return spans if spans.fills_spans() else ReplyScorer(model, tokenizer)
    scorer = ReplyScorer(model, tokenizer) if tokenizer.mask_token_id is None else DenoisingScorer(model, tokenizer)
    try:
        scorer.score([scorer.encode(_ANY_PROMPT, "old red mat")] * 2)
    except (IndexError, RuntimeError) as error:
        raise CaliNetError(
            f"{type(model).__name__} cannot be asked about a blank: its decoder does not write one token at each "
            f"position in the usual way ({error}). Choose another model."
        ) from error
    return scorer
