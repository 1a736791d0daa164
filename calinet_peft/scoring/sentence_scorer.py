"""What the probes ask of a language model: the rank of a word in a blank, and the score of a sentence."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.template import Prompt
from calinet_peft.scoring.base import BATCH_TOKENS, Example, Scorer, batches_by_length
from calinet_peft.scoring.causal import CausalScorer
from calinet_peft.scoring.masked import MaskedScorer
from calinet_peft.scoring.seq2seq import DenoisingScorer, ReplyScorer, SpanScorer
from calinet_peft.scoring.shortcuts import Run, at_blanks_only, beginnings, sharing_beginnings

CHUNK_TOKENS = 16 * BATCH_TOKENS  # of the masked copies that are held at once
_MOST_DRIFT = 0.02  # of the logits, which rounding in half precision could explain

Options = tuple[str, Sequence[str]]
"""A context, which may be empty, and the texts that might follow it."""


class Sentence(NamedTuple):
    """The tokens to score, and those that the model is given before them."""

    given: list[int]
    scored: list[int]


def tokenized(scorer: Scorer, context: str, text: str) -> Sentence | None:
    """A text that follows a context, which may be empty. None if the text has no token, or the two are too many."""
    tokens = scorer.tokens
    apart = not context or type(scorer) is ReplyScorer
    given, scored = tokens.of(context), tokens.of(text) if apart else tokens.after(f"{context} ", text)
    if isinstance(scorer, CausalScorer) and not tokens.opening:  # it needs something before the first token
        starts = (tokens.tokenizer.bos_token_id, tokens.tokenizer.eos_token_id)
        given = [token for token in starts if token is not None][:1] + given
        if not given:
            given, scored = scored[:1], scored[1:]
    length = len(tokens.opening) + len(given) + len(scored) + len(tokens.closing)
    return Sentence(given, scored) if text and scored and length <= scorer.max_length else None


def hides_tokens(scorer: Scorer) -> bool:
    """Whether each token is scored from all the others, in a pass of its own."""
    return isinstance(scorer, MaskedScorer | SpanScorer | DenoisingScorer)


def examples_of(scorer: Scorer, sentence: Sentence) -> list[Example]:
    """Their labels are the scored tokens."""
    given, scored = sentence
    before, closing = scorer.tokens.opening + given, scorer.tokens.closing
    if hides_tokens(scorer):
        return [
            _hidden(scorer, before + scored[:i], token, scored[i + 1 :] + closing) for i, token in enumerate(scored)
        ]
    if isinstance(scorer, ReplyScorer):
        return [Example(before + closing, 0, scored, range(len(scored)), scorer.start + scored[:-1])]
    return [Example(before + scored[:-1], len(before) - 1, scored, range(len(scored)))]


def _hidden(scorer: Scorer, before: list[int], token: int, after: list[int]) -> Example:
    if isinstance(scorer, MaskedScorer):
        return Example([*before, scorer.mask, *after], len(before), [token], range(1))
    assert isinstance(scorer, ReplyScorer)
    written = scorer.start + (before if isinstance(scorer, DenoisingScorer) else scorer.lead)
    return Example(before + scorer.blank_ids + after, len(written) - 1, [token], range(1), written)


class Unaskable(Exception):
    """This model cannot be asked about a blank. The message completes "skipped, since"."""


class SentenceScorer:
    """Asks a masked, causal or seq2seq model. It serves only while the model's modules stay the same."""

    needs_candidates = False

    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer
        self.tokens = scorer.tokens
        if isinstance(scorer, CausalScorer):
            _check_left_to_right(scorer)

    def blank(self, prompt: Prompt, word: str, later: Sequence[str] = ()) -> Example:
        """An example whose one label is the word. `later` has the text after each further blank, which stays masked.

        Raises:
            Unaskable: With the reason.
        """
        scorer = self.scorer
        if not scorer.supports(prompt) or (later and not isinstance(scorer, MaskedScorer)):
            raise Unaskable("the model cannot fill a blank in that place")
        try:
            example = scorer.encode(prompt, word)
        except CaliNetError:
            raise Unaskable("the text is too long") from None
        if len(example.answer) != 1 or self.tokens.unspellable(word):
            raise Unaskable("the answer is not one token")
        start, ids = example.start + example.answer.start, example.input_ids
        if later and isinstance(scorer, MaskedScorer):
            rest = [token for text in later for token in (scorer.mask, *self.tokens.following(text))]
            ids = ids[: len(ids) - len(self.tokens.closing)] + rest + self.tokens.closing
            if len(ids) > scorer.max_length:
                raise Unaskable("the text is too long")
        elif isinstance(scorer, CausalScorer):
            ids = ids[: start + 1]
        return Example(ids, start, [example.labels[example.answer.start]], range(1), example.decoder_ids[: start + 1])

    @torch.no_grad()
    def ranks(self, blanks: Sequence[Example], candidates: Sequence[Tensor | None], label: str = "") -> list[int]:
        """Each word's rank among its candidates, which include it, or else among all tokens. Ties count against it."""
        ranks = [0] * len(blanks)
        for batch in self._batches(blanks, label):
            for i, logits in zip(batch, self._run([blanks[i] for i in batch]).cpu(), strict=True):
                among = candidates[i]
                ranks[i] = int(((logits if among is None else logits[among]) >= logits[blanks[i].labels[0]]).sum())
        return ranks

    @torch.no_grad()
    def scores(self, questions: Sequence[Options], label: str = "") -> list[list[float] | None]:
        """Each text's mean log-probability for a token. None for a question with a text that is empty or too long."""
        asked: dict[int, list[Sentence]] = {}
        for i, (context, texts) in enumerate(questions):
            sentences = [sentence for text in texts if (sentence := tokenized(self.scorer, context, text))]
            if len(sentences) == len(texts):
                asked[i] = sentences
        scores: list[list[float] | None] = [None] * len(questions)
        places = list(asked)
        budget = BATCH_TOKENS if isinstance(self.scorer, CausalScorer) else CHUNK_TOKENS
        for chunk in batches_by_length([self._cost(asked[i]) for i in places], label, budget=budget):
            # Texts with the same tokens are scored once, so that rounding cannot break their tie.
            distinct = {repr(sentence): sentence for i in chunk for sentence in asked[places[i]]}
            found = dict(zip(distinct, self._means(list(distinct.values())), strict=True))
            for i in chunk:
                scores[places[i]] = [found[repr(sentence)] for sentence in asked[places[i]]]
        return scores

    def _cost(self, sentences: Sequence[Sentence]) -> int:
        longest = max(len(given) + len(scored) for given, scored in sentences)
        return longest * sum(len(scored) if hides_tokens(self.scorer) else 1 for _, scored in sentences)

    def _means(self, sentences: Sequence[Sentence]) -> list[float]:
        parts = [examples_of(self.scorer, sentence) for sentence in sentences]
        examples = [example for part in parts for example in part]
        totals = iter(
            self._left_to_right(examples) if isinstance(self.scorer, CausalScorer) else self._totals(examples)
        )
        return [sum(next(totals) for _ in part) / len(s.scored) for part, s in zip(parts, sentences, strict=True)]

    def _totals(self, examples: Sequence[Example]) -> list[float]:
        """The log-probability of each example's labels. Two texts that differ in one token share its masked copy."""
        alike = defaultdict(list)
        for i, example in enumerate(examples):
            alike[tuple(example.input_ids), tuple(example.decoder_ids), example.start].append(i)
        groups = list(alike.values())
        distinct, totals = [examples[group[0]] for group in groups], [0.0] * len(examples)
        for batch in self._batches(distinct):
            log_probs = self._run([distinct[i] for i in batch]).float().log_softmax(1)
            for i, own in zip(batch, log_probs.split([len(distinct[i].labels) for i in batch]), strict=True):
                for member in groups[i]:
                    totals[member] = own[range(len(own)), examples[member].labels].sum().item()
        return totals

    def _left_to_right(self, examples: Sequence[Example]) -> list[float]:
        """The same in one pass of a causal model, whose head runs once for a beginning that several texts share."""
        row_of: dict[int, int] = {}
        asked, rows, count = [], [], 0
        for example, path in zip(examples, beginnings([example.input_ids for example in examples]), strict=True):
            due = path[example.start :]
            known = next((i for i, beginning in enumerate(due) if beginning not in row_of), len(due))
            row_of |= {beginning: count + i for i, beginning in enumerate(due[known:])}
            count += len(due) - known
            asked.append(replace(example, start=example.start + known, labels=example.labels[known:]))
            rows += [row_of[beginning] for beginning in due]
        logits = self._run(asked)
        norms = torch.cat([part.float().logsumexp(1) for part in logits.split(16)])  # which fit the processor's cache
        log_probs = logits[rows, [token for example in examples for token in example.labels]].float() - norms[rows]
        return [own.sum().item() for own in log_probs.cpu().split([len(example.labels) for example in examples])]

    def _batches(self, examples: Sequence[Example], label: str = "") -> Iterator[list[int]]:
        """A masked model's are of one length, and so have no padding."""
        if isinstance(self.scorer, MaskedScorer):
            lengths = [len(example.input_ids) for example in examples]
            return batches_by_length(lengths, label, groups=lengths)
        return self.scorer.batches(examples, label)

    @cached_property
    def _run(self) -> Run:
        scorer = self.scorer
        if isinstance(scorer, MaskedScorer):
            return at_blanks_only(scorer.model, self._forward, scorer.opening(Prompt("The cat sat on ", " all day.")))
        if isinstance(scorer, CausalScorer):
            prompts = (Prompt("The cat sat on the old red "), Prompt("The cat ate some "))
            return sharing_beginnings(scorer.model, self._forward, [scorer.encode(each, "a") for each in prompts])
        return self._forward

    def _forward(self, examples: Sequence[Example]) -> Tensor:
        return self.scorer.logits(examples)


@torch.no_grad()
def _check_left_to_right(scorer: CausalScorer) -> None:
    """XLNet, and BERT under a causal head, can generate too. In one pass they would see the token that is scored."""
    first, *others = (scorer.tokens.following(f" {word}")[-1] for word in ("the", "city", "is"))
    logits = scorer.logits([Example([first, other, other], 0, [other], range(1)) for other in others]).float()
    one, another = logits - logits.mean(1, keepdim=True)
    if (one - another).norm() > _MOST_DRIFT * one.norm():
        raise CaliNetError(
            f"{type(scorer.model).__name__} does not read from left to right, so it cannot score a text as a causal "
            "model does. If it is a masked model, load it with AutoModelForMaskedLM; otherwise choose another."
        )
