"""Compare `assess(first_token=True)` on t5-base with the scores that the paper's authors published.

    python examples/benchmarks/published_cka.py CKA

CKA holds the authors' relations.jsonl (relation, template, wrong) and published_scores.csv (relation, score, fact,
answer), from github.com/dqxiu/CaliNet.
"""

import argparse
import csv
import random
import re
from pathlib import Path

from common import read_lines

from calinet_peft import Fact, assess


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="CKA")
    parser.add_argument("--sample", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    relations = {row["relation"]: row for row in read_lines(args.data / "relations.jsonl")}
    with (args.data / "published_scores.csv").open(encoding="utf-8", newline="") as file:
        rows = random.Random(args.seed).sample(list(csv.DictReader(file)), args.sample)

    facts, published = [], []
    for row in rows:
        head, _, tail = relations[row["relation"]]["template"].replace("[Y]", "<extra_id_0>").partition("[X]")
        if found := re.fullmatch(f"{re.escape(head)}(.+){re.escape(tail)}", row["fact"]):
            facts.append(Fact(found[1], row["relation"], row["answer"]))
            published.append(float(row["score"]))
    templates = [
        {"relation": r, "templates": [row["template"]], "negatives": row["wrong"]} for r, row in relations.items()
    ]

    result = assess("google-t5/t5-base", facts, templates=templates, first_token=True)
    gaps = [abs((ours.cka or 0) / theirs - 1) for ours, theirs in zip(result.facts, published, strict=True)]
    print(f"{len(facts)} of {len(rows)} sampled rows fit their relation's template")
    print(
        f"{sum(gap <= 0.01 for gap in gaps)} are within 1% of the published score; the largest gap is {max(gaps):.3%}"
    )
    for fact, gap in zip(facts, gaps, strict=True):
        if gap > 0.01:
            print(f"  {fact}: {gap:.1%}")


if __name__ == "__main__":
    main()
