"""ParaRel as the paper uses it: patterns split three ways, and either entity masked."""

from dataclasses import dataclass, replace
from itertools import chain
from statistics import fmean

from held_out import SeenTemplates
from pararel import held_out_marks, without_leaks
from pararel_split import Split

from calinet_peft import Fact
from calinet_peft.facts.template import BLANK, SUBJECT, parse_template
from calinet_peft.scoring.base import Scorer


@dataclass(frozen=True)
class ThreeWays:
    """The same facts with their test patterns and with their validation patterns, and all that training may see."""

    test: Split
    validation: Split
    templates: dict[str, list[str]]


def three_ways(split: Split, scorer: Scorer) -> ThreeWays:
    """The held-out patterns are the test's, and each relation gives up its last seen pattern for validation."""
    seen = {relation: patterns[:-1] for relation, patterns in split.seen.items()}
    validation = {relation: patterns[-1:] for relation, patterns in split.seen.items()}
    hidden = {relation: patterns + validation[relation] for relation, patterns in split.held_out.items()}
    templates = without_leaks(replace(split, seen=seen, held_out=hidden), scorer)
    return ThreeWays(replace(split, seen=seen), replace(split, seen=seen, held_out=validation), templates)


def from_both_ends(split: ThreeWays, scorer: Scorer) -> tuple[list[Fact], SeenTemplates]:
    """Facts and templates with which fact slots learn masked subjects too, each as a row of a relation of its own.

    A blank has one answer, so of the facts that share a relation and an object, the first is taught in reverse.
    """
    test, rows = split.test, dict[tuple[str, str], Fact]()
    for fact in (fact for fact in test.facts if not scorer.tokens.unspellable(fact.subject)):
        rows.setdefault((fact.object, fact.relation), Fact(fact.object, f"{fact.relation} reversed", fact.subject))
    seen = {f"{relation} reversed": list(map(_swapped, test.seen[relation])) for _, relation in rows}
    hidden = [pattern for part in (test, split.validation) for pattern in chain(*part.held_out.values())]
    templates = SeenTemplates(test.seen | seen, [*hidden, *map(_swapped, hidden)], scorer.supports)
    return [*test.facts, *rows.values()], templates


def _swapped(pattern: str) -> str:
    return SUBJECT.join(part.replace(SUBJECT, BLANK) for part in pattern.split(BLANK))


def reverse(split: Split) -> Split:
    """The same held-out sentences, with the subject masked."""
    held_out = {relation: list(map(_swapped, patterns)) for relation, patterns in split.held_out.items()}
    return Split([Fact(fact.object, fact.relation, fact.subject) for fact in split.facts], [], {}, held_out)


def both_ways(scorer: Scorer, split: Split) -> dict[str, float]:
    """EM with the object masked and with the subject masked, and the paper's EM and F1, which cover both."""
    (objects, f1), (subjects, more_f1) = (held_out_marks(scorer, s, s.facts) for s in (split, reverse(split)))
    em = fmean(objects + subjects)
    return {"objects": fmean(objects), "subjects": fmean(subjects), "em": em, "f1": fmean(f1 + more_f1)}


def subject_ceiling(scorer: Scorer, split: Split) -> float:
    """The best possible EM on subjects. Facts can share a sentence, and a tokenizer cannot spell every name."""
    backward = reverse(split)
    asked = [
        (parse_template(p).about(f.subject), f.object) for f in backward.facts for p in backward.held_out[f.relation]
    ]
    return len({prompt for prompt, name in asked if not scorer.tokens.unspellable(name)}) / len(asked)
