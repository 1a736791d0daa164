"""Calibrate ParaRel facts with default settings, and measure unseen wordings and known facts kept.

    python examples/benchmarks/pararel.py PARAREL --facts 100 --seed 1

PARAREL holds patterns/P*.jsonl and facts/P*.jsonl, which are graphs_json and trex_lms_vocab in
github.com/yanaiela/pararel.
"""

import argparse
import time
from pathlib import Path

from common import machine
from pararel_split import Split, draw

from calinet_peft import calibrate, evaluate
from calinet_peft.facts.library import built_in_relations
from calinet_peft.facts.template import parse_template
from calinet_peft.facts.template_files import read_templates
from calinet_peft.facts.wordings import Phrasebook, letters_of
from calinet_peft.hardware import fast_precision
from calinet_peft.loading import load
from calinet_peft.scoring import make_scorer
from calinet_peft.scoring.base import Scorer


def without_leaks(split: Split, scorer: Scorer) -> dict[str, list[str]]:
    """Templates under which no held-out pattern reaches training, not even as another relation's, in an anchor."""
    held_out = {letters_of(parse_template(pattern)) for patterns in split.held_out.values() for pattern in patterns}
    templates = {}
    for relation in built_in_relations():
        identifier = relation.aliases[0]
        patterns = split.seen.get(identifier) or [str(template) for template in relation.templates]
        if clean := [pattern for pattern in patterns if letters_of(parse_template(pattern)) not in held_out]:
            templates[identifier] = clean
    book = Phrasebook(read_templates(templates), scorer.supports)
    taught = [*book.everyday(), *map(book.of, split.facts)]
    if leaks := held_out & {letters_of(template) for wordings in taught for template in wordings.taught}:
        raise SystemExit(f"Held-out patterns would reach training: {leaks}. Try another seed.")
    return templates


def floor_seconds(split: Split, templates: dict[str, list[str]], scorer: Scorer) -> float:
    """One batched forward pass over the facts in their training wordings."""
    examples = [
        scorer.encode(parse_template(pattern).about(fact.subject), fact.object)
        for fact in split.facts
        for pattern in templates[fact.relation]
    ]
    start = time.perf_counter()
    with fast_precision(scorer.model):
        scorer.score(examples)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="PARAREL")
    parser.add_argument("--model", default="google-t5/t5-base")
    parser.add_argument("--facts", type=int, default=100)
    parser.add_argument("--known", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1, help="The defaults were tuned on seed 0.")
    args = parser.parse_args()

    loaded = load(args.model)
    scorer = make_scorer(loaded.base, loaded.tokenizer)
    split = draw(args.data, scorer, args.facts, args.known, args.seed)
    templates = without_leaks(split, scorer)
    floor = floor_seconds(split, templates, scorer)

    start = time.perf_counter()
    result = calibrate(loaded.base, split.facts, tokenizer=loaded.tokenizer, templates=templates, seed=args.seed)
    seconds = time.perf_counter() - start

    print(evaluate(result.model, split.facts, tokenizer=loaded.tokenizer, templates=split.held_out, keep=split.known))
    print(f"\nCalibration took {seconds:.0f} s, {seconds / floor:.1f} times the floor of {floor:.0f} s")
    print(f"{result.settings['num_slots']} slots, {result.settings['steps']} steps")
    print(f"{result.settings['dtype']}, {machine()}")


if __name__ == "__main__":
    main()
