"""Whether a model has met a name before, as far as its surprise at the name shows."""

from collections.abc import Collection, Sequence

from calinet_peft.editing.config import EditingConfig
from calinet_peft.facts.template import Prompt
from calinet_peft.scoring.base import Scorer

_INTRODUCTION = Prompt("This article is about ", ".")


def unknown_names(scorer: Scorer, names: Collection[str], config: EditingConfig) -> set[str]:
    """Those that the model neither expects to meet, nor can finish once it has read their first half."""
    return {
        name
        for name, log_probs in _log_probs(scorer, names).items()
        if -sum(log_probs) > config.rare_name and -sum(log_probs[len(log_probs) // 2 :]) > config.unfinished_name
    }


def rare_words(scorer: Scorer, words: Collection[str], config: EditingConfig) -> set[str]:
    """Those that are neither an everyday word to the model, nor a name that it often meets."""
    pieced = [word for word in words if len(scorer.tokens.following(f" {word}")) > 1]
    return {word for word, log_probs in _log_probs(scorer, pieced).items() if -sum(log_probs) > config.rare_word}


def _log_probs(scorer: Scorer, names: Collection[str]) -> dict[str, Sequence[float]]:
    ordered = sorted(names)
    found = scorer.score([scorer.encode(_INTRODUCTION, name) for name in ordered])
    return {name: score.log_probs for name, score in zip(ordered, found, strict=True)}
