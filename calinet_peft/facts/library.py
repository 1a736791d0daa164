"""The built-in relations, and generic wordings for any other. All of them are model-written."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import Any

from calinet_peft.facts import corpus
from calinet_peft.facts.relation import Phrases, Relation, relation_key
from calinet_peft.facts.template import SUBJECT, Prompt, parse_template

_DATA = files("calinet_peft.facts") / "data"
_PREPOSITIONS = {"about", "after", "against", "as", "at", "by", "for", "from", "in", "into", "of", "on", "to", "with"}
# Listed, because nothing in their spelling tells them from plural nouns.
_BARE_VERBS = {
    *("acquired", "built", "discovered", "eats", "founded", "hates", "invented", "knows", "leads", "likes", "loves"),
    *("maintains", "makes", "manages", "owns", "prefers", "produces", "replaces", "requires", "runs", "sells"),
    *("serves", "sponsors", "supplies", "supports", "teaches", "treats", "uses", "wrote"),
}
# Stored adapters list the names in these files as separate relations, so two of them must never be taken for one.
_LOOSE_FILES = ("everyday.json", "workplace.json")
_OTHER_MEANINGS = {
    **dict.fromkeys(("founded in", "established in"), "location of formation"),
    **dict.fromkeys(("formed in", "started in"), "year founded"),
    **dict.fromkeys(("born in", "was born in"), "date of birth"),
    **dict.fromkeys(("language", "written in"), "programming language"),
    "born": "place of birth",
    "died": "place of death",
    "died in": "date of death",
    "joined": "start date",
    "office": "position held",
    "position": "job title",
}


# Built-in relations that people ask about in the same words. A gate is not taught to tell these apart.
# Model-written. A subject that has facts in two of them gets gates that do tell them apart.
_GROUPS = (
    {"office", "work location"},
    {"job title", "occupation", "position held"},
    {"located in", "location", "country"},
    {"native language", "languages spoken"},
    {"original language", "language of work"},
    {"instance of", "subclass of"},
    {"manufacturer", "developer"},
    {"owned by", "parent organisation"},
    {"creator", "author"},
    {"creator", "inventor"},
    {"release date", "event date"},
)
# Built-in relations that ask the same thing from the other end.
_INVERSES = {
    **{name: name for name in ("spouse", "sibling", "twin city", "shares border with", "diplomatic relation")},
    **{"manager": "direct reports", "direct reports": "manager", "capital": "capital of", "capital of": "capital"},
    **{"part of": "has part", "has part": "part of", "father": "child", "mother": "child"},
}


@cache
def built_in_relations() -> tuple[Relation, ...]:
    """Every relation of the library."""
    paths = sorted((_DATA / "relations").iterdir(), key=lambda path: path.name)
    rows = ((row, path.name in _LOOSE_FILES) for path in paths for row in json.loads(path.read_text("utf-8")))
    return tuple(_relation(row, loose) for row, loose in rows)


def find_relation(name: str) -> Relation | None:
    """The library's relation with this name, alias or Wikidata id. A table's objects may overrule it."""
    return _index().get(relation_key(name))


def other_meaning(name: str) -> Relation | None:
    """What a name with two meanings stands for when its objects contradict the usual one."""
    return find_relation(_OTHER_MEANINGS.get(relation_key(name), ""))


def canonical_name(name: str) -> str:
    """One name for a relation, however it is spelt: the library's if it can mean no other, or else its key."""
    known = find_relation(name)
    return known.name if known and not known.loose and not other_meaning(name) else relation_key(name)


def generic_relation(name: str) -> Relation:
    """Wordings made from a name alone, be it a noun ("mascot") or a verb phrase ("reports to", "sponsored by")."""
    words = name.replace("_", " ").split() if " " in name.strip() or "-" in name else relation_key(name).split()
    words = words or [name]
    is_bare_verb = words[-1].lower() in _BARE_VERBS
    is_verb = is_bare_verb or words[-1].lower() in _PREPOSITIONS
    auxiliary = len(words) > 1 and words[0].lower() in (("is", "was", "are") if is_verb else ("has", "have"))
    needs_copula = auxiliary or not (is_bare_verb or words[0].endswith("s"))
    phrase = " ".join(words[1:] if auxiliary else words).replace(SUBJECT, SUBJECT.lower())  # text, not a marker

    def worded(text: str) -> Prompt:
        text = text.replace("[BE]", "is " * needs_copula).replace("[WAS]", "was " if needs_copula else "always ")
        template = parse_template(text)
        return replace(
            template, before=template.before.replace("[R]", phrase), after=template.after.replace("[R]", phrase)
        )

    frames = _generic_frames()[form := "verb" if is_verb else "noun"]
    templates, negatives, more = (tuple(map(worded, frames[key])) for key in ("templates", "negatives", "more"))
    nouns, clauses = (tuple(str(worded(f"{text}?"))[:-1] for text in frames[key]) for key in ("nouns", "clauses"))
    phrases = Phrases(() if is_verb else (phrase,), nouns, clauses, more)
    checks = _unframed(map(worded, corpus.checks()["generic"][form]))
    return Relation(name, templates, negatives, phrases=phrases, checks=checks, lead=templates[0].before)


def _relation(row: dict[str, Any], loose: bool) -> Relation:
    checks = _unframed(map(parse_template, corpus.checks()["relations"].get(row["relation"], ())))
    return Relation(
        name=row["relation"],
        templates=tuple(map(parse_template, row["templates"])),
        negatives=tuple(map(parse_template, row["negatives"])),
        aliases=(*([row["wikidata"]] if "wikidata" in row else []), *row["aliases"]),
        subjects=tuple(row["subjects"]),
        answer=row["answer"],
        many=row.get("many", False),
        phrases=phrases_of(row),
        near_misses=phrases_of(row["near_misses"]),
        checks=checks or generic_relation(row["relation"]).checks,
        lead=parse_template(row["reply"]).before,
        wikidata=row.get("wikidata", ""),
        loose=loose,
    )


def _unframed(checks: Iterable[Prompt]) -> tuple[Prompt, ...]:
    """Training refuses to draw a check, but could still arrive at one by adding a greeting or a closing remark."""
    openers, closers = _asides()
    return tuple(t for t in checks if not (text := _spaced(str(t))).startswith(openers) and not text.endswith(closers))


@cache
def _asides() -> list[tuple[str, ...]]:
    return [tuple(map(_spaced, corpus.frames()[key])) for key in ("openers", "closers")]


def _spaced(text: str) -> str:
    return " ".join(["", *re.findall(r"\w+", text.casefold()), ""])


def phrases_of(row: dict[str, Any]) -> Phrases:
    """The phrases in a row of a data file."""
    parts = (tuple(row.get(name, ())) for name in ("terms", "nouns", "clauses"))
    whole = [Prompt(f"{text} ", ".", question=True) for text in row["questions"]]
    return Phrases(*parts, (*whole, *map(parse_template, row["statements"])))  # type: ignore[call-arg]


@cache
def _index() -> dict[str, Relation]:
    return {relation_key(name): r for r in built_in_relations() for name in (r.name, *r.aliases)}


@cache
def _generic_frames() -> dict[str, dict[str, list[str]]]:
    return json.loads((_DATA / "generic.json").read_text("utf-8"))


def kin_of(relation: str) -> set[str]:
    """The relation and those like it."""
    return {relation}.union(*(group for group in _GROUPS if relation in group))


def inverse_of(relation: str) -> str:
    """The built-in relation that leads from this one's object back to its subject, or empty."""
    return _INVERSES.get(relation, "")
