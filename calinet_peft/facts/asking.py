"""The wordings of each derived question, with its near misses and its checks. They hold no fact."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from calinet_peft.facts.corpus import names, ways
from calinet_peft.facts.kinds import kind_of
from calinet_peft.facts.library import built_in_relations, find_relation, inverse_of, kin_of, phrases_of
from calinet_peft.facts.phrasing import PHRASE, draw_answer, draw_name, everything_else
from calinet_peft.facts.relation import Phrases
from calinet_peft.facts.rewriting import as_questions, in_chat, in_reverse, in_two_steps, yes_or_no
from calinet_peft.facts.scrambling import with_other_words
from calinet_peft.facts.template import BLANK, Prompt
from calinet_peft.facts.wordings import Wordings

WORDINGS = 96  # that are written for one kind of question
_NAMES_BY_ANSWER = {"person": ["person"], "place": ["city"], "organisation": ["organisation"]}


@dataclass(frozen=True, eq=False)
class Asking:
    """One derived question, about any subject.

    Attributes:
        relation: The built-in relation that it is, or empty.
        open_wordings: For yes or no, its wordings with [Y] where an object is to be offered.
    """

    phrases: Phrases
    near_misses: Phrases
    checks: Sequence[Prompt]
    relation: str = ""
    open_wordings: Sequence[str] = ()


def confirming(wordings: Wordings) -> Asking:
    rng = random.Random(wordings.relation)

    def offering(texts: Sequence[str], count: int) -> tuple[Prompt, ...]:
        drawn = rng.choices(texts, k=count * bool(texts))
        return as_questions([text.replace(BLANK, any_object(wordings, rng)) for text in drawn])

    near = offering(yes_or_no(_near_misses(wordings, rng)), WORDINGS // 2)
    near += tuple(question for other in _others(wordings, rng) for question in offering(yes_or_no(other), 2))
    near += _some(in_chat(phrases_in(wordings)), WORDINGS // 2, rng).templates
    texts, checks = yes_or_no(phrases_in(wordings)), as_questions(yes_or_no(phrases_in(wordings), held_out=True))
    return Asking(Phrases(templates=offering(texts, 3 * WORDINGS)), Phrases(templates=near), checks, "", texts)


def reversing(wordings: Wordings) -> Asking:
    rng, inverse = random.Random(wordings.relation), find_relation(inverse_of(wordings.relation))
    checks = in_reverse(phrases_in(wordings), wordings.subjects, held_out=True).templates
    if inverse:
        questions = [template for template in inverse.checks if template.question]
        return Asking(in_chat(inverse.phrases), inverse.near_misses, questions or checks, inverse.name)
    near = _some(in_reverse(_near_misses(wordings, rng), wordings.subjects), WORDINGS // 2, rng)
    near = sum((_some(in_reverse(other, wordings.subjects), 1, rng) for other in _others(wordings, rng)), near)
    near += _some(in_chat(phrases_in(wordings)), WORDINGS // 4, rng)
    return Asking(in_reverse(phrases_in(wordings), wordings.subjects), near, checks)


@cache
def surveying() -> Asking:
    frames, rng = ways()["overview"], random.Random(0)
    terms = [*everything_else().terms, *(term for relation in built_in_relations() for term in relation.phrases.terms)]
    near = [rng.choice(frames["near_misses"]).replace(PHRASE, term) for term in rng.sample(terms, 3 * WORDINGS)]
    return Asking(phrases_of(frames["training"]), Phrases(templates=as_questions(near)), as_questions(frames["checks"]))


def chaining(first: Wordings, second: Wordings) -> Asking:
    rng, one, two = random.Random(first.relation + second.relation), phrases_in(first), phrases_in(second)
    near = [in_two_steps(_near_misses(first, rng), two), in_two_steps(one, _near_misses(second, rng))]
    near = [_some(phrases, WORDINGS // 2, rng) for phrases in (*near, in_chat(one), in_chat(two))]
    near += [_some(in_two_steps(one, other), 1, rng) for other in _others(second, rng)]
    checks = in_two_steps(one, Phrases(templates=second.unseen)).templates
    return Asking(in_two_steps(one, two), sum(near, Phrases()), checks)


def any_object(wordings: Wordings, rng: random.Random, like: str = "") -> str:
    """A built-in name of the relation's kind of answer, or else of the kind that this object is spelt as."""
    if kinds := _NAMES_BY_ANSWER.get(wordings.answer or kind_of(like)):
        # A country is no wrong answer where the right one is a city, since the city may lie in it.
        return draw_name(rng, ["country"] if like in names()["country"] else kinds)
    if rng.random() < 0.5:
        listed = ways()["objects"]
        return rng.choice(listed.get(wordings.relation) or listed.get(wordings.answer) or everything_else().terms)
    return draw_name(rng) if like[:1].isupper() else draw_answer(rng)


def phrases_in(wordings: Wordings) -> Phrases:
    return Phrases(templates=wordings.taught) + wordings.phrases


def _near_misses(wordings: Wordings, rng: random.Random) -> Phrases:
    return wordings.near_misses + (Phrases() if wordings.answer else with_other_words(wordings.phrases, rng, 8))


def _others(wordings: Wordings, rng: random.Random) -> Iterator[Phrases]:
    """Those of other built-in relations. Half of them want the same kind of answer."""
    others = [relation for relation in built_in_relations() if relation.name not in kin_of(wordings.relation)]
    alike = [relation for relation in others if relation.answer == wordings.answer] or others
    return (rng.choice(alike if turn % 2 else others).phrases for turn in range(WORDINGS))


def _some(phrases: Phrases, count: int, rng: random.Random) -> Phrases:
    return Phrases(templates=tuple(rng.choices(phrases.templates, k=count * bool(phrases.templates))))
