"""Teach 20 invented facts with no templates, and ask for them in wordings written apart from the built-in ones.

    python examples/benchmarks/invented_facts.py examples/benchmarks/invented/test.jsonl

Each 20 lines of the file are one set. The defaults were tuned on development.jsonl, and never on test.jsonl.
"""

import argparse
import time
from pathlib import Path

from common import machine, read_lines

from calinet_peft import Fact, calibrate
from calinet_peft.assessment import answer_tokens
from calinet_peft.facts.template import parse_template
from calinet_peft.scoring import make_scorer

SET_SIZE = 20
MODELS = ["google-t5/t5-small", "google-bert/bert-base-cased", "openai-community/gpt2"]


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

            scorer = make_scorer(result.model.get_base_model(), result.tokenizer)
            asked = [(parse_template(w).about(fact.subject), fact) for fact, texts in cases.items() for w in texts]
            asked = [(prompt, fact) for prompt, fact in asked if scorer.supports(prompt)]
            answers = scorer.answer([prompt for prompt, _ in asked], answer_tokens(scorer, cases))
            right = sum(scorer.says(answer, fact.object) for answer, (_, fact) in zip(answers, asked, strict=True))
            unchanged = ", ".join(f"{effect.kind} {effect.unchanged:.0%}" for effect in result.side_effects)
            print(f"{model}, set {first // SET_SIZE + 1}: {right} of {len(asked)} right ({right / len(asked):.1%})")
            print(f"  {seconds:.0f} s; unchanged: {unchanged}", flush=True)
    print(machine())


if __name__ == "__main__":
    main()
