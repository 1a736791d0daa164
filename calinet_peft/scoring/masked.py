"""Masked models, such as BERT: one mask for each token of the answer, all filled at once."""

import math
from collections.abc import Sequence
from itertools import pairwise

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.template import Prompt
from calinet_peft.scoring.answer import Answer
from calinet_peft.scoring.base import Example, Scorer

SURE = math.log(0.5)


class MaskedScorer(Scorer):
    """An answer's length is unknown at question time, so `answer` tries each length.

    It keeps the longest filling in which the model is sure of every token and repeats none straight away. When
    there is none, it keeps the filling of a single mask.
    """

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(model, tokenizer)
        if tokenizer.mask_token_id is None:
            raise CaliNetError("This masked model's tokenizer has no mask token. Pass the model's own tokenizer.")
        self.mask = tokenizer.mask_token_id

    def _encode(self, prompt: Prompt, answer: str) -> Example:
        return self._with_masks(prompt, self.tokens.after(prompt.before, answer))

    def _with_masks(self, prompt: Prompt, labels: list[int]) -> Example:
        before = self.tokens.opening + self.tokens.of(prompt.before.rstrip())
        ids = before + [self.mask] * len(labels) + self.tokens.of(prompt.after) + self.tokens.closing
        self._check_length(prompt, len(ids))
        return Example(ids, len(before), labels, range(len(labels)))

    def _answer(self, prompts: Sequence[Prompt], max_tokens: int, label: str) -> list[Answer]:
        trials = [self._with_masks(p, [self.mask] * n) for p in prompts for n in range(1, max_tokens + 1)]
        fillings: dict[int, list[int]] = {}
        for batch in self.batches(trials, label):
            log_probs, ids = self.logits([trials[i] for i in batch]).float().log_softmax(1).max(1)
            sizes = [len(trials[i].labels) for i in batch]
            for i, log_prob, tokens in zip(batch, log_probs.cpu().split(sizes), ids.cpu().split(sizes), strict=True):
                filling = tokens.tolist()
                sure = log_prob.min() > SURE and all(a != b for a, b in pairwise(filling))
                if (sure or len(filling) == 1) and len(filling) > len(fillings.get(i // max_tokens, [])):
                    fillings[i // max_tokens] = filling
        return [Answer(self.tokens.text(fillings[i])) for i in range(len(prompts))]
