"""Wordings for facts that come from outside a ParaRel draw."""

import random
from collections.abc import Collection
from pathlib import Path

from common import read_lines

from calinet_peft.facts.template import parse_template
from calinet_peft.facts.wordings import letters_of

MOST_TAUGHT = 7


def read_patterns(data: Path) -> dict[str, list[str]]:
    """ParaRel's patterns, by relation."""
    paths = sorted((data / "pararel/patterns").glob("*.jsonl"))
    return {path.stem: list(dict.fromkeys(row["pattern"] for row in read_lines(path))) for path in paths}


def to_teach(patterns: dict[str, list[str]], seed: int, held_out: Collection[str] = ()) -> dict[str, list[str]]:
    """Up to seven of each relation's patterns, at random, and none that reads as a held-out one does."""
    rng = random.Random(seed)
    hidden = {letters_of(parse_template(pattern)) for pattern in held_out}
    return {
        relation: [p for p in rng.sample(own, len(own)) if letters_of(parse_template(p)) not in hidden][:MOST_TAUGHT]
        for relation, own in patterns.items()
    }
