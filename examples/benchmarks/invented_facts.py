"""Teach 20 invented facts with no templates, and ask for them in wordings written apart from the built-in ones.

    python examples/benchmarks/invented_facts.py examples/benchmarks/invented/test.jsonl

Each 20 lines of the file are one set. The defaults were tuned on development.jsonl, and never on test.jsonl.
"""

import argparse
import time
from itertools import compress
from pathlib import Path

from common import machine, read_lines

from calinet_peft import Calibration, Fact, calibrate
from calinet_peft.assessment import answer_tokens
from calinet_peft.facts.template import parse_template
from calinet_peft.facts.wordings import Phrasebook, letters_of
from calinet_peft.scoring import make_scorer
from calinet_peft.scoring.masked import MaskedScorer

SET_SIZE = 20
MODELS = ["google-t5/t5-small", "google-bert/bert-base-cased", "openai-community/gpt2"]


def score(result: Calibration, cases: dict[Fact, list[str]]) -> str:
    """Right answers in the wordings that happen to match no taught one, and in all of them."""
    scorer = make_scorer(result.model.get_base_model(), result.tokenizer)
    book = Phrasebook({}, scorer.supports)
    asked = [(t, fact) for fact, texts in cases.items() for t in map(parse_template, texts) if scorer.supports(t)]
    answers = scorer.answer([t.about(fact.subject) for t, fact in asked], answer_tokens(scorer, cases))
    right = [scorer.says(answer, fact.object) for answer, (_, fact) in zip(answers, asked, strict=True)]
    new = [letters_of(t) not in map(letters_of, book.of(fact).taught) for t, fact in asked]
    rows = {"new wordings": list(compress(right, new)), "all wordings": right}
    if isinstance(scorer, MaskedScorer):
        scores = scorer.score([scorer.encode(t.about(fact.subject), fact.object) for t, fact in compress(asked, new)])
        rows["new wordings, given the number of masks"] = [max(each.ranks) == 1 for each in scores]
    return "; ".join(f"{name} {sum(marks)}/{len(marks)}" for name, marks in rows.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--layers", nargs="+", type=int, help="Put the slots here, and not in the last layer.")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    rows = read_lines(args.data)
    for model in args.models:
        for first in range(0, len(rows), SET_SIZE):
            cases = {Fact(r["subject"], r["relation"], r["object"]): r["wordings"] for r in rows[first:][:SET_SIZE]}
            start = time.perf_counter()
            result = calibrate(model, list(cases), layers=args.layers, seed=args.seed, progress=False)
            seconds = time.perf_counter() - start

            print(f"{model}, set {first // SET_SIZE + 1}, {seconds:.0f} s: {score(result, cases)}")
            print("  unchanged:", ", ".join(f"{e.kind} {e.unchanged:.0%}" for e in result.side_effects), flush=True)
    print(machine())


if __name__ == "__main__":
    main()
