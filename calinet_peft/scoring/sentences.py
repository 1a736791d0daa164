"""The examples whose labels make up a sentence's score, for each kind of model."""

from typing import NamedTuple

from calinet_peft.scoring.base import Example, Scorer
from calinet_peft.scoring.causal import CausalScorer
from calinet_peft.scoring.masked import MaskedScorer
from calinet_peft.scoring.seq2seq import DenoisingScorer, ReplyScorer, SpanScorer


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
