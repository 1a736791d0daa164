"""Contrastive knowledge assessment (CKA): is the object likelier under its relation than under wrong ones?"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from statistics import fmean
from typing import Any

from calinet_peft.errors import CaliNetError, at
from calinet_peft.evaluation.replies import answers_with_room, hard_negatives_of, judged, room_for
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.revision import right_answers
from calinet_peft.facts.template import Prompt
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.scoring.base import Scorer

ALPHA = 0.001
HARD_NEGATIVES = 3


@dataclass(frozen=True)
class FactAssessment:
    """What a model makes of one fact.

    Attributes:
        prompt: The wording that was scored.
        wordings: Where it came from: "library", "generic", "templates" or "prompt".
        cka: The fact is false below 1. None when the fact could not be scored.
        rank: The worst rank of any of the answer's tokens. By rank, a fact is known only at 1.
        answer: The model's own answer.
        correct: Whether that is the object or an alias, or another of the table's where the relation allows many.
        problem: Why the fact could not be scored.
        aliases: The row's other right answers.
        fault: What the judge finds wrong with the answer.
    """

    subject: str
    relation: str
    object: str
    prompt: str
    wordings: str
    cka: float | None
    rank: int | None
    answer: str
    correct: bool
    problem: str | None = None
    aliases: list[str] = field(default_factory=list, hash=False)
    fault: str | None = None

    @property
    def is_false(self) -> bool:
        """CKA's verdict."""
        return self.cka is not None and self.cka < 1


def cka_score(positive: float, negatives: Iterable[float]) -> float:
    """CKA from the log-probabilities of the right statement and of the wrong ones."""
    right, wrong = math.exp(positive), fmean(map(math.exp, negatives))
    score = (right + ALPHA) / (wrong + ALPHA)
    return min(score, math.nextafter(1, 0)) if right < wrong else score  # ALPHA can swallow a long answer whole


def false_rate(assessments: Iterable[FactAssessment]) -> float:
    """The share of the scored facts whose CKA is below 1."""
    return fmean(a.is_false for a in assessments if a.cka is not None)


def assess_facts(
    scorer: Scorer,
    facts: Sequence[Fact],
    book: Phrasebook,
    first_token: bool = False,
    contrast: str = "relation",
    table: Sequence[Fact] = (),
) -> list[FactAssessment]:
    """Assess each fact, in order.

    Args:
        first_token: Score the answer's first token only, as the paper's authors did.
        contrast: What the wrong statements replace: the "relation", or the "object".
        table: All the facts, if these are only some. It says which other answers are right or wrong.
    """
    problems = [None if first_token else spelling_problem(scorer, fact) for fact in facts]
    prompts = [book.first_prompt(fact) for fact in facts]
    hard_negatives = hard_negative_objects(facts, book) if contrast == "object" else None
    statements: dict[int, list[tuple[Prompt, str]]] = {}
    for i, fact in enumerate(facts):
        if hard_negatives is None:
            wrong = [(negative.about(fact.subject), fact.object) for negative in book.of(fact).negatives]
        else:
            wrong = [(prompts[i], other) for other in hard_negatives[i]]
        if not wrong:
            problems[i] = problems[i] or "The table has no other object of this kind to contrast with. Add a few facts."
        if problems[i] is None:
            statements[i] = [(prompts[i], fact.object), *wrong]
    if not statements:
        raise CaliNetError(f"{facts[0].origin or facts[0]}: {problems[0]}")

    examples = []
    for i, group in statements.items():
        with at(facts[i].origin or str(facts[i])):  # a prompt may be too long
            examples += [scorer.encode(*statement) for statement in group]
    right, of_relation = right_answers(table or facts, book), hard_negatives_of(table or facts, book)
    with scorer.about_to_answer([prompts[i] for i in statements]):
        scores = iter(scorer.score(examples, "Scoring facts"))
        answers = answers_with_room(scorer, prompts, [right[fact] for fact in facts], "Asking the model")

    tokens = slice(1 if first_token else None)
    said = judged(scorer, prompts, answers, [right[fact] for fact in facts], [of_relation[fact] for fact in facts])
    assessments = []
    for i, (fact, (answer, fault)) in enumerate(zip(facts, said, strict=True)):
        verdict: dict[str, Any] = {"cka": None, "rank": None, "correct": False, "problem": problems[i]}
        if i in statements:
            own, *others = islice(scores, len(statements[i]))
            verdict["cka"] = cka_score(sum(own.log_probs[tokens]), (sum(s.log_probs[tokens]) for s in others))
            verdict |= {"rank": max(own.ranks[tokens]), "correct": fault is None, "fault": fault}
        row = (fact.subject, fact.relation, fact.object, str(prompts[i]), book.of(fact).source)
        assessments.append(FactAssessment(*row, answer=answer.text, aliases=list(fact.aliases), **verdict))
    return assessments


def answer_tokens(scorer: Scorer, facts: Iterable[Fact]) -> int:
    """How many tokens decoding must allow for: one more than the longest object or alias takes."""
    return room_for(scorer, {answer for fact in facts for answer in (fact.object, *fact.aliases)})


def spelling_problem(scorer: Scorer, fact: Fact) -> str | None:
    """Why the model could never say this fact's object, if so."""
    if lost := scorer.tokens.unspellable(fact.object):
        return f"The tokenizer cannot spell {lost!r} in the answer {fact.object!r}. Respell it, or use another model."
    return None


def hard_negative_objects(facts: Sequence[Fact], book: Phrasebook) -> list[list[str]]:
    """For each fact, a few of the table's objects that are not true of its subject.

    They come from its own relation, or failing that from relations with the same kind of answer.
    """
    true = {(fact.subject, answer) for fact in facts for answer in (fact.object, *fact.aliases)}
    pools: dict[tuple[str, str], dict[str, int]] = {}  # each object, and its place in the pool

    def pools_of(fact: Fact) -> list[tuple[str, str]]:
        wordings = book.of(fact)
        kind = [("kind", wordings.answer)] if wordings.answer not in ("", "other") else []
        return [("relation", wordings.relation), *kind]

    for fact in facts:
        for key in pools_of(fact):
            pool = pools.setdefault(key, {})
            pool.setdefault(fact.object, len(pool))
    objects = {key: list(pool) for key, pool in pools.items()}

    def wrong_objects(fact: Fact, key: tuple[str, str]) -> list[str]:
        start, pool = pools[key][fact.object], objects[key]
        following = (pool[(start + step) % len(pool)] for step in range(len(pool)))
        return list(islice((other for other in following if (fact.subject, other) not in true), HARD_NEGATIVES))

    return [next(filter(None, (wrong_objects(fact, key) for key in pools_of(fact))), []) for fact in facts]
