"""Perplexity on a fixed sample of WikiText-2, in the way that each kind of model was trained.

    python examples/benchmarks/wikitext.py wiki.test.raw --model openai-community/gpt2

A causal model predicts each next token. A masked model predicts 15% of the tokens, all masked at once. A seq2seq model
predicts 15% of them in spans of three, each behind a sentinel. The sample and its masks never change between runs.
"""

import argparse
import math
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from calinet_peft.models.loading import load
from calinet_peft.scoring import make_scorer
from calinet_peft.scoring.base import Example, Scorer
from calinet_peft.scoring.masked import MaskedScorer
from calinet_peft.scoring.seq2seq import ReplyScorer

TOKENS = 12_000
SHORTEST_WINDOW, LONGEST_WINDOW = 32, 128
MASKED_SHARE, SPAN = 0.15, 3
_TOKENISATION = {
    r" @([-,.])@ ": r"\1",
    r'" ([^"]*?) "': r'"\1"',
    r" ([.,;:!?%)\]]|'s\b)": r"\1",
    r"([(\[$£]) ": r"\1",
    r"(?<=s) '(?= )": "'",
}


@dataclass(frozen=True)
class Passage:
    """The start of a paragraph. Of the example's labels, only those that are `counted` are hidden from the model."""

    example: Example
    counted: Sequence[int]


def paragraphs(path: Path) -> list[str]:
    """The file's paragraphs, spaced as ordinary text, in a fixed random order."""
    lines = [line.strip() for line in path.read_text("utf-8").splitlines()]
    text = "\n".join(line for line in lines if line and not line.startswith("="))
    found = [_detokenised(line) for line in text.splitlines()]
    random.Random(0).shuffle(found)
    return found


def sentences(path: Path) -> list[str]:
    """The first sentence of each paragraph that opens with a short and plain one."""
    openings = (re.match(r"[A-Z](?:[\w,'-]* ){7,24}[a-z]{4,}\.(?= [A-Z])", text) for text in paragraphs(path))
    return [opening[0] for opening in openings if opening]


def draw(path: Path, scorer: Scorer, tokens: int = TOKENS) -> list[Passage]:
    """Passages of about this many tokens in all. They serve any model with the same tokenizer."""
    rng = random.Random(0)
    passages = []
    for text in paragraphs(path):
        window = scorer.tokens.of(text)[:LONGEST_WINDOW]
        if len(window) < SHORTEST_WINDOW:
            continue
        if isinstance(scorer, MaskedScorer):
            passages.append(_masked(scorer, window, rng))
        elif isinstance(scorer, ReplyScorer):
            passages.append(_corrupted(scorer, window, rng))
        else:
            passages.append(_continued(scorer, window))
        if (tokens := tokens - len(window)) <= 0:
            break
    if not passages:
        raise SystemExit(f"{path} has no paragraph of {SHORTEST_WINDOW} tokens. Give WikiText-2's wiki.test.raw.")
    return passages


def perplexity(scorer: Scorer, passages: Sequence[Passage]) -> float:
    """Per hidden token, over the whole vocabulary."""
    scores = scorer.score([passage.example for passage in passages])
    return math.exp(
        -fmean(s.log_probs[i] for s, passage in zip(scores, passages, strict=True) for i in passage.counted)
    )


def _detokenised(text: str) -> str:
    for pattern, replacement in _TOKENISATION.items():
        text = re.sub(pattern, replacement, text)
    return text


def _continued(scorer: Scorer, window: list[int]) -> Passage:
    opening, every = scorer.tokens.opening, range(len(window) - 1)
    return Passage(Example(opening + window[:-1], len(opening), window[1:], every), every)


def _masked(scorer: MaskedScorer, window: list[int], rng: random.Random) -> Passage:
    hidden = sorted(rng.sample(range(len(window)), round(MASKED_SHARE * len(window))))
    shown = [scorer.mask if i in hidden else token for i, token in enumerate(window)]
    opening, closing = scorer.tokens.opening, scorer.tokens.closing
    return Passage(Example(opening + shown + closing, len(opening), window, range(len(window))), hidden)


def _corrupted(scorer: ReplyScorer, window: list[int], rng: random.Random) -> Passage:
    """Cut the window into equal parts, and hide one span in each, never at its very start, so that no two touch."""
    if not scorer.sentinels:
        raise SystemExit("Span corruption needs sentinel tokens, such as T5 has. Choose another model.")
    tokenizer = scorer.tokens.tokenizer
    ids = tokenizer.convert_tokens_to_ids([f"<extra_id_{i}>" for i in range(round(MASKED_SHARE * len(window) / SPAN))])
    sentinels = [token for token in ids if token in scorer.tokens.special]
    part = len(window) // len(sentinels)
    shown: list[int] = []
    labels: list[int] = []
    end = 0
    for number, sentinel in enumerate(sentinels):
        start = number * part + rng.randint(1, part - SPAN)
        shown += [*window[end:start], sentinel]
        end = start + SPAN
        labels += [sentinel, *window[start:end]]
    source = scorer.tokens.opening + shown + window[end:] + scorer.tokens.closing
    example = Example(source, 0, labels, range(len(labels)), scorer.start + labels[:-1])
    return Passage(example, [i for i, label in enumerate(labels) if label not in sentinels])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="FILE")
    parser.add_argument("--model", default="google-t5/t5-base", help="A Hub name, a folder or an adapter.")
    parser.add_argument("--tokens", type=int, default=TOKENS)
    args = parser.parse_args()

    loaded = load(args.model)
    scorer = make_scorer(loaded.base, loaded.tokenizer)
    passages = draw(args.data, scorer, args.tokens)
    hidden = sum(len(passage.counted) for passage in passages)
    print(f"Perplexity {perplexity(scorer, passages):.3f}, of {hidden:,} tokens in {len(passages)} passages")


if __name__ == "__main__":
    main()
