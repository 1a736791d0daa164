"""Calibrate ParaRel facts, and measure unseen wordings and known facts kept.

    python examples/benchmarks/pararel.py PARAREL --wikitext wiki.test.raw --facts 100

PARAREL holds patterns/P*.jsonl and facts/P*.jsonl, which are graphs_json and trex_lms_vocab in
github.com/yanaiela/pararel.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean

from common import first
from comparison import Task, argument_parser, compare, positive, with_merging
from editors import State
from held_out import SeenTemplates
from marking import Marks, own_prompt
from pararel_split import ANSWER_TOKENS, Split, draw

from calinet_peft import Evaluation, Fact, evaluate
from calinet_peft.evaluation.cka import answer_tokens
from calinet_peft.evaluation.evaluation_set import word_f1
from calinet_peft.facts.template import parse_template
from calinet_peft.scoring.base import Scorer

UNSEEN, F1, KEPT, OTHERS = "Unseen wordings", "F1", "Known kept", "Others unchanged"
NEW_OBJECT = "Tartu"


def without_leaks(split: Split, scorer: Scorer) -> SeenTemplates:
    """Templates under which no held-out pattern reaches training, not even as another relation's."""
    return SeenTemplates(split.seen, chain(*split.held_out.values()), scorer.supports)


def score(scorer: Scorer, split: Split, unedited: bool = False) -> Marks:
    """The table's rates. An `unedited` model is asked only what the draw did not ask it."""
    right, f1 = held_out_marks(scorer, split, split.facts, unedited)
    rates = {UNSEEN: fmean(right), F1: fmean(f1), KEPT: 1.0 if unedited else kept(scorer, split.known)}
    others = scorer.answer([own_prompt(fact) for fact in split.others], ANSWER_TOKENS)
    return Marks(rates, {OTHERS: [answer.text for answer in others]} if others else {})


def held_out_marks(
    scorer: Scorer, split: Split, facts: Sequence[Fact], unedited: bool = False
) -> tuple[list[bool], list[float]]:
    """Exact match and F1 for each of these facts in each of its held-out patterns."""
    asked = [(parse_template(p).about(f.subject), f.object) for f in facts for p in split.held_out[f.relation]]
    ask = partial(split.base_answers.ask, scorer) if unedited else scorer.answer
    answers = ask([prompt for prompt, _ in asked], answer_tokens(scorer, split.facts))
    pairs = [(answer, expected) for answer, (_, expected) in zip(answers, asked, strict=True)]
    right = [scorer.says(*pair) for pair in pairs]
    return right, [1.0 if mark else word_f1(a.text, e) for mark, (a, e) in zip(right, pairs, strict=True)]


def kept(scorer: Scorer, known: Sequence[Fact]) -> float:
    """The share of known facts that are still right, in the patterns that they were known in."""
    answers = scorer.answer([own_prompt(fact) for fact in known], answer_tokens(scorer, known))
    return fmean(scorer.says(answer, fact.object) for answer, fact in zip(answers, known, strict=True))


def pararel_parser(description: str | None, facts: int) -> argparse.ArgumentParser:
    """The options of every benchmark on ParaRel."""
    return with_split_options(argument_parser(description, "PARAREL", "google-t5/t5-base", facts))


def with_split_options(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add the options that `split_of` reads, beyond the data, the number of facts and the seed."""
    parser.add_argument("--known", type=positive, default=500, help="Default: %(default)s.")
    parser.add_argument("--cache", type=Path, metavar="DIR", help="Keep the base model's answers here between runs.")
    return parser


def split_of(args: argparse.Namespace, base: Scorer) -> Split:
    """The draw that those options ask for."""
    split = draw(args.data, base, args.facts, args.known, args.seed, args.cache)
    split.facts, split.known = first(args.facts, split.facts), first(args.known, split.known)
    return split


def _evaluation(split: Split, state: State) -> Evaluation:
    tokenizer = state.scorer.tokens.tokenizer
    return evaluate(state.model, split.facts, tokenizer=tokenizer, templates=split.held_out, progress=False)


def main() -> None:
    parser = with_merging(pararel_parser(__doc__, facts=100))
    parser.add_argument("--evaluate", action="store_true", help="Add CKA and the paper's perplexities for our editors.")
    parser.add_argument("--every-epoch", action="store_true", help="Score the baselines after each epoch.")
    parser.add_argument("--revise", action="store_true", help="Then change one fact's object, and time that too.")
    args = parser.parse_args()

    def prepare(base: Scorer) -> Task:
        split = split_of(args, base)
        details = partial(_evaluation, split) if args.evaluate else None
        unedited = score(base, split, unedited=True)
        changed = [replace(split.facts[0], object=NEW_OBJECT)] if args.revise else []
        return Task(split.facts, without_leaks(split, base), partial(score, split=split), unedited, details, changed)

    compare(args, prepare, args.every_epoch)


if __name__ == "__main__":
    main()
