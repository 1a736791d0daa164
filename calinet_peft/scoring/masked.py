"""Masked models, such as BERT: one mask for each token of the answer, all filled at once."""

import random
from collections.abc import Sequence

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.template import Prompt
from calinet_peft.scoring.answer import Answer
from calinet_peft.scoring.base import Example, Scorer, stretches

LENGTH_BONUS, STUTTER_PENALTY = 2.0, 12.0


class MaskedScorer(Scorer):
    """An answer's length is unknown at question time, so `answer` tries each length.

    A filling of several masks counts only if each token is likelier than not. The highest mean log-odds wins,
    with a bonus for length, since part of an answer is as sure as all of it, and a penalty for repeated tokens,
    since stuttering is how a model fills spare masks.
    """

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(model, tokenizer)
        if tokenizer.mask_token_id is None:
            raise CaliNetError("This masked model's tokenizer has no mask token. Pass the model's own tokenizer.")
        self.mask = tokenizer.mask_token_id

    def _encode(self, prompt: Prompt, answer: str) -> Example:
        return self._with_masks(prompt, self.tokens.after(prompt.before, answer))

    def opening(self, prompt: Prompt) -> Example:
        return self._with_masks(prompt, [self.mask])

    def blank(self, example: Example) -> range:
        return range(example.start, example.start + len(example.labels))

    def passage(self, ids: list[int], rng: random.Random) -> Example:
        source = [token for shown, hidden in stretches(ids, rng) for token in shown + [self.mask] * len(hidden)]
        return Example(self.tokens.opening + source + self.tokens.closing, 0, ids[:1], range(1))

    def _with_masks(self, prompt: Prompt, labels: list[int]) -> Example:
        before = self.tokens.opening + self.tokens.of(prompt.before.rstrip())
        ids = before + [self.mask] * len(labels) + self.tokens.following(prompt.after) + self.tokens.closing
        self._check_length(prompt, len(ids))
        return Example(ids, len(before), labels, range(len(labels)))

    def _answer(self, prompts: Sequence[Prompt], max_tokens: int, label: str) -> list[Answer]:
        trials = [self._with_masks(p, [self.mask] * n) for p in prompts for n in range(1, max_tokens + 1)]
        fillings: list[list[tuple[float, list[int]]]] = [[] for _ in prompts]
        for batch in self.batches(trials, label):
            logits = self.logits([trials[i] for i in batch]).float()
            best, ids = logits.max(1)
            log_odds = best - logits.scatter_(1, ids[:, None], -torch.inf).logsumexp(1)
            sizes = [len(trials[i].labels) for i in batch]
            for i, odds, tokens in zip(batch, log_odds.cpu().split(sizes), ids.cpu().split(sizes), strict=True):
                if len(tokens) == 1 or odds.min() > 0:
                    filling = tokens.tolist()
                    fillings[i // max_tokens].append((odds.mean().item() + self._shapeliness(filling), filling))
        return [Answer(self.tokens.text(max(candidates)[1])) for candidates in fillings]

    def _shapeliness(self, filling: list[int]) -> float:
        """Initials and full stops may come again further on, as in "J. K. Rowling"."""
        stutters = sum(
            token in filling[:place] and (token == filling[place - 1] or len(self.tokens.text([token]).strip()) > 1)
            for place, token in enumerate(filling)
        )
        return LENGTH_BONUS * len(filling) - STUTTER_PENALTY * stutters
