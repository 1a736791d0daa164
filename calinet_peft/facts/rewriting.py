"""Rewrite a relation's wordings into other ways of asking: yes or no, in reverse, and in two steps.

The rules are rough, and now and then ungrammatical. That does no harm, since a gate must not lean on grammar.
"""

import random
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from calinet_peft.facts.corpus import ways
from calinet_peft.facts.phrasing import PHRASE
from calinet_peft.facts.relation import Phrases
from calinet_peft.facts.template import BLANK, SUBJECT, Prompt

KIND = "[K]"
_MOST_COMPOSED = 4  # of each wording of a second step
_AUXILIARY = re.compile(
    r"(?P<who>(?:\[[XY]\](?:'s(?: [\w-]+){1,3}?)?|The(?: [\w-]+){1,4}? \[X\])) (?P<verb>is|was|are|can) (?P<rest>.+)"
)
_PRESENT = re.compile(r"(?P<who>\[[XY]\]) (?P<verb>[a-z]+s) (?P<rest>.+)")
_PAST = re.compile(r"(?P<who>\[[XY]\]) (?P<verb>[a-z]+ed) (?P<rest>.+)")
_CLAUSES = re.compile(r"[,:;.] ")


def yes_or_no(phrases: Phrases, held_out: bool = False) -> list[str]:
    """Questions whether [Y] is the object of [X]. Those that are `held_out` come from the frames for checks."""
    frames, statements = _frames("yes or no", held_out), _statements(phrases)
    turned = [f"{_capitalised(found)}?" for text in statements if (found := _inverted(text))]
    rng = random.Random(0)
    framed = [
        rng.choice(frames[key]).replace(PHRASE, part)
        for key, parts in (("statements", map(_uncapitalised, statements)), ("terms", phrases.terms * 4))
        for part in parts
    ]
    return [*map(_capitalised, framed), *turned * (0 if held_out else 3)]


def in_reverse(phrases: Phrases, kinds: Sequence[str], held_out: bool = False) -> Phrases:
    """Questions that name the object, which is now [X], and ask for the subject, which is of one of these `kinds`."""
    frames, nouns = _frames("reverse", held_out), ways()["kinds"]
    pronouns = ["who"] * 4 * ("person" in kinds or not kinds) + ["what"] * (list(kinds) != ["person"])
    pronouns += [f"which {noun}" for kind in kinds or ["person", "thing"] for noun in nouns.get(kind, [kind])]
    rng, questions, clauses = random.Random(0), list[str](), list[str]()
    for text in _statements(phrases):
        for pronoun in dict.fromkeys(rng.choices(pronouns, k=3)):
            swapped = text.replace(SUBJECT, pronoun).replace(BLANK, SUBJECT).replace("who's", "whose")
            if text.startswith(SUBJECT):
                clauses.append(swapped)
            elif text.endswith(SUBJECT) and (turned := _inverted(text)):
                questions.append(f"{pronoun} {turned.removesuffix(SUBJECT).replace(BLANK, SUBJECT).rstrip()}?")
            else:
                questions.append(f"{swapped}?")
    named = (
        frame.replace(PHRASE, term).replace(KIND, rng.choice(pronouns))
        for term in phrases.terms
        for frame in frames["terms"]
    )
    framed = [frame.replace(PHRASE, clause) for frame in frames["clauses"] for clause in clauses[:4]]
    asked = framed if held_out else [*questions, *framed, *(f"{clause}?" for clause in clauses)]
    return Phrases(clauses=() if held_out else tuple(clauses), templates=as_questions([*asked, *named]))


def in_two_steps(first: Phrases, second: Phrases) -> Phrases:
    """The `second` relation's wordings, with a description from the `first` in the subject's place."""
    rng, described = random.Random(0), [*first.all_nouns, *(f"{SUBJECT}'s {term}" for term in first.terms[:1] * 8)]

    def composed(texts: Iterable[str]) -> tuple[str, ...]:
        count = _MOST_COMPOSED * bool(described)
        return tuple(text.replace(SUBJECT, each) for text in texts for each in rng.choices(described, k=count))

    questions = as_questions(composed(map(str, in_chat(second).templates)))
    return Phrases((), composed(second.all_nouns), composed(second.clauses), questions)


def in_chat(phrases: Phrases) -> Phrases:
    """Without all that would make a statement."""
    return Phrases((), phrases.all_nouns, phrases.clauses, tuple(t for t in phrases.templates if t.question))


def as_questions(texts: Sequence[str]) -> tuple[Prompt, ...]:
    return tuple(Prompt(f"{_capitalised(text)} ", ".", question=True) for text in texts)


def _frames(way: str, held_out: bool) -> Mapping[str, Any]:
    return ways()[way]["checks" if held_out else "training"]


def _statements(phrases: Phrases) -> list[str]:
    """Those of one clause, without their full stop."""
    texts = (str(template).removesuffix(".") for template in phrases.templates if not template.question)
    return [text for text in dict.fromkeys(texts) if text.count(SUBJECT) == 1 and not _CLAUSES.search(text)]


def _inverted(statement: str) -> str | None:
    """As a question: "[X] works in [Y]" gives "does [X] work in [Y]"."""
    if found := _AUXILIARY.fullmatch(statement):
        return f"{found['verb']} {_uncapitalised(found['who'])} {found['rest']}"
    if found := _PRESENT.fullmatch(statement):
        stem = re.sub(r"(?<=ch|sh|ss|go|do)es$|s$", "", re.sub(r"(?<=..)ies$", "y", found["verb"]))
        return f"does {found['who']} {'have' if found['verb'] == 'has' else stem} {found['rest']}"
    if found := _PAST.fullmatch(statement):
        return f"did {found['who']} {found['verb'].removesuffix('ed')} {found['rest']}"
    return None


def _capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def _uncapitalised(text: str) -> str:
    return text[:1].lower() + text[1:]
