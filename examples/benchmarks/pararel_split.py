"""Split ParaRel into facts to calibrate, facts that the model knows, and seen and held-out patterns."""

import random
from dataclasses import dataclass, field
from pathlib import Path

from base_answers import BaseAnswers, cache_file
from common import read_lines

from calinet_peft import Fact
from calinet_peft.evaluation.cka import answer_tokens
from calinet_peft.facts.corpus import names
from calinet_peft.facts.template import parse_template
from calinet_peft.scoring.base import Scorer
from calinet_peft.scoring.masked import MaskedScorer

MANY_ANSWERS = ("P47", "P530")
ANSWER_TOKENS = 6


@dataclass
class Split:
    """`seen` and `held_out` give each relation's patterns. Each known fact carries the prompt that it is asked in.

    `others` are drawn as the facts are, each with its prompt, and are not taught.
    """

    facts: list[Fact]
    known: list[Fact]
    seen: dict[str, list[str]]
    held_out: dict[str, list[str]]
    base_answers: BaseAnswers = field(default_factory=BaseAnswers, compare=False, repr=False)
    others: list[Fact] = field(default_factory=list)


def draw(folder: Path, scorer: Scorer, facts: int, known: int, seed: int, cache: Path | None = None) -> Split:
    """Ask the base model in a held-out pattern, until it has got enough facts wrong and enough right.

    A `cache` folder keeps its answers, so that draws of any size with this model and seed share the work.
    """
    rng = random.Random(seed)
    split = Split([], [], {}, {}, BaseAnswers(cache_file(cache, scorer, seed) if cache else None))
    rows: list[Fact] = []
    for path in sorted((folder / "patterns").glob("*.jsonl")):
        patterns = list(dict.fromkeys(row["pattern"] for row in read_lines(path)))
        if len(patterns) < 5 or path.stem in MANY_ANSWERS:
            continue
        patterns = [pattern for pattern in patterns if scorer.supports(parse_template(pattern))]
        if len(patterns) < 2:
            continue
        rng.shuffle(patterns)
        cut = max(1, len(patterns) // 5)
        split.held_out[path.stem], split.seen[path.stem] = patterns[:cut], patterns[cut : cut + 7]
        rows += [
            Fact(row["sub_label"], path.stem, row["obj_label"], rng.choice(patterns[:cut]))
            for row in read_lines(folder / "facts" / path.name)
        ]
    rng.shuffle(rows)
    rows = list({row.subject: row for row in rows}.values())
    rng.shuffle(rows)

    # Calibration must never see a known fact's subject, and these are the subjects of its background prompts.
    background_names = {name.casefold() for pool in names().values() for name in pool}
    # A masked model makes a pass for every length that it is allowed.
    max_tokens = answer_tokens(scorer, rows) if isinstance(scorer, MaskedScorer) else ANSWER_TOKENS
    for start in range(0, len(rows), 500):
        chunk = rows[start : start + 500]
        prompts = [parse_template(str(row.prompt)).about(row.subject) for row in chunk]
        for row, answer in zip(chunk, split.base_answers.ask(scorer, prompts, max_tokens), strict=True):
            if not scorer.says(answer, row.object):
                split.facts.append(row)
            elif row.subject.casefold() not in background_names:
                split.known.append(row)
        if len(split.facts) >= facts + known and len(split.known) >= known:
            break
    split.others, split.known = split.facts[facts : facts + known], split.known[:known]
    split.facts = [Fact(row.subject, row.relation, row.object) for row in split.facts[:facts]]
    return split
