"""The paper's object-replacement test: is a sentence likelier with its true entity than with three false ones?"""

import argparse
import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean

from editors import Templates, pristine
from paper_cache import Figures, cached_figures
from paper_methods import NAMES, UNEDITED, options_of, teach
from paper_patterns import read_patterns, to_teach
from paper_printing import header, percent, row
from paper_published import REPLACEMENT_FALL
from pararel import without_leaks
from pararel_split import Split

from calinet_peft import Fact
from calinet_peft.evaluation.cka import cka_score
from calinet_peft.facts.template import BLANK, SUBJECT, Prompt
from calinet_peft.scoring.base import Scorer

_MASK = "<extra_id_0>"


@dataclass(frozen=True)
class Case:
    """A sentence with a blank, its true entity followed by the false ones, and the fact and pattern that it states."""

    prompt: Prompt
    entities: list[str]
    fact: Fact
    pattern: str
    masks_subject: bool


def read_cases(path: Path, patterns: dict[str, list[str]]) -> list[Case]:
    """The file names no facts, so each is read from its sentence, by the longest of ParaRel's patterns that fits."""
    with path.open(encoding="utf-8", newline="") as file:
        _, *rows = csv.reader(file)
    by_length = sorted(((p, r) for r, own in patterns.items() for p in own), key=lambda pair: -len(_bare(pair[0])))
    cases = []
    for sentence, *targets in rows:
        entities = [target.partition(_MASK)[2].partition("<extra_id_1>")[0].strip() for target in targets]
        for pattern, relation in by_length:
            form = re.escape(_bare(pattern)).replace(r"\[X\]", "(?P<x>.+)").replace(r"\[Y\]", "(?P<y>.+)")
            if (found := re.fullmatch(form, _bare(sentence))) and _MASK in found.groups():
                subject, answer = (found[slot].replace(_MASK, entities[0]) for slot in "xy")
                prompt = Prompt.parse(sentence.replace(_MASK, BLANK))
                cases.append(Case(prompt, entities, Fact(subject, relation, answer), pattern, found["x"] == _MASK))
                break
        else:
            raise SystemExit(
                f"No pattern with {SUBJECT} and {BLANK} fits {sentence!r}. Give all of ParaRel's patterns."
            )
    return cases


def false_cases(scorer: Scorer, cases: Sequence[Case]) -> list[bool]:
    """Whether each case has a CKA below 1, over whole entities."""
    examples = [scorer.encode(case.prompt, entity) for case in cases for entity in case.entities]
    totals = (sum(score.log_probs) for score in scorer.score(examples))
    return [cka_score(next(totals), islice(totals, len(case.entities) - 1)) < 1 for case in cases]


def replacement(args: argparse.Namespace) -> None:
    """The false rate on the authors' sentences, after teaching their facts in other patterns."""
    patterns = read_patterns(args.data)
    cases = read_cases(args.data / "cka/manual_test.csv", patterns)
    # Relations share patterns, so two sentences of one fact can be read as of two relations.
    facts = list({(case.fact.subject, case.fact.object): case.fact for case in cases}.values())
    held_out = [case.pattern for case in cases]
    split = Split(facts, [], to_teach(patterns, args.seed, held_out), {"": held_out})
    templates = without_leaks(split, pristine(args.model, args.dtype).scorer)

    subjects = sum(case.masks_subject for case in cases)
    print(f"\n{len(cases)} sentences of {len(facts)} facts. {subjects} mask the subject, and the rest the object.")
    header("Method", "False rate", "Fall, in points", "False, object masked", "False, subject masked")
    before = None
    for method in (UNEDITED, *args.methods):
        key = ["replacement", method, options_of(method, args), cases, templates]
        false = cached_figures(args, key, partial(_measure, method, args, cases, facts, templates))["false"]
        before = fmean(false) if before is None else before
        sides = ([f for f, case in zip(false, cases, strict=True) if case.masks_subject == s] for s in (False, True))
        counts = (f"{sum(side)} of {len(side)}" for side in sides)
        row(NAMES[method], *percent(fmean(false)), f"{100 * (before - fmean(false)):.1f}", *counts)
    print(f"\nThe paper gives a fall of {REPLACEMENT_FALL}%, and neither rate.")


def _measure(
    method: str, args: argparse.Namespace, cases: Sequence[Case], facts: Sequence[Fact], templates: Templates
) -> Figures:
    return {"false": false_cases(teach(method, options_of(method, args), args, facts, templates).scorer, cases)}


def _bare(text: str) -> str:
    return text.strip().rstrip(" .,")
