"""Wordings of a relation that the library lacks, made by putting the words of its name into other relations' wordings.

People split such a name up, and often use its most telling word alone: "Which extension is [X] on?" asks for a phone
extension. These wordings need not be good English. They show a gate that the words count, wherever they stand.
"""

import random
import re
from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import cache

from calinet_peft.facts.corpus import paragraphs
from calinet_peft.facts.library import built_in_relations, generic_relation
from calinet_peft.facts.phrasing import everything_else
from calinet_peft.facts.relation import Phrases
from calinet_peft.facts.template import BLANK, SUBJECT, Prompt

MOST_WORDS = 3  # of a name, in one wording

# Model-written. These end many names, and alone they stand for none.
_VAGUE = {
    *("amount", "category", "code", "contact", "count", "date", "day", "details", "holder", "instructions", "level"),
    *("limit", "method", "number", "period", "policy", "procedure", "process", "rate", "rule", "rules", "status"),
    *("steps", "time", "type", "value", "version"),
}
_WORD = re.compile(r"(?<![\w'’\[-])[^\W\d_][^\W\d_-]+(?:-?[^\W\d_])+(?![\w'’\]])")
_WHOLE_WORD = re.compile(r"(?<!\S)[^\W\d_]+(?![\w'’-])")
_SMALL_WORDS = re.compile(
    "the|and|for|are|was|were|did|does|has|have|had|who|what|when|where|which|whose|how|why|with|from|that|this|its"
    "|you|can|name|called",
    re.IGNORECASE,
)


def scrambled(phrases: Phrases, rng: random.Random, count: int) -> Phrases:
    """More wordings of a relation that has a name. Most hold all of its words, and some its rarest alone."""
    if not (words := _words_of(phrases)):
        return Phrases()
    rarest = min(words, key=_rarity)
    alone = generic_relation(rarest)
    short = [*alone.templates, *alone.phrases.templates]
    whole = (_scatter(rng.sample(words, min(MOST_WORDS, len(words))), rng) for _ in range(count // 2))
    single = (_scatter([rarest], rng) for _ in range(count // 5))
    return Phrases(templates=(*whole, *single, *rng.choices(short, k=count * 3 // 10)))


def with_other_blank(template: Prompt, answer: str, rng: random.Random) -> Prompt | None:
    """A statement with this answer in its blank, and a blank in place of one of its own words. None if it has none."""
    text = str(template)
    if template.question or not (words := list(_WHOLE_WORD.finditer(text))):
        return None
    word = rng.choice(words)
    return Prompt(text[: word.start()].replace(BLANK, answer), text[word.end() :].replace(BLANK, answer))


def loosened(template: Prompt, rng: random.Random, count: int, alike: Callable[[str], str]) -> Phrases:
    """More wordings of a question that has only this prompt. Most keep its rarest word, or have one `alike`."""
    if not (words := _words_in(template)):
        return Phrases()

    def some() -> list[str]:
        chosen = words[: rng.random() < 0.85] + rng.sample(words[1:], min(len(words) - 1, rng.choice([1, 1, 2])))
        return rng.sample(chosen, len(chosen)) or words[:1]

    def inflected(word: str) -> str:
        bare = _stem(word).removesuffix("e")
        return rng.choice([word, word, _stem(word), f"{_stem(word)}s", f"{bare}ing", f"{bare}ed"])

    def keywords() -> Prompt:
        parts = [*map(inflected, some()), SUBJECT]
        return Prompt(f"{' '.join(rng.sample(parts, len(parts)))}? ", ".", question=True)

    def thinned() -> Prompt:
        *parts, last = template.before.split()
        parts = [part for part in parts if SUBJECT in part or words[0] in part or rng.random() < 0.65]
        return replace(template, before=f"{' '.join([*parts, last])} ")

    makers = [
        *[lambda: _scatter(list(map(inflected, some())), rng)] * 3,
        lambda: _scatter([alike(word) if rng.random() < 0.5 else word for word in some()], rng),
        lambda: _replaced(template, [rng.choice(words)], alike),
        *[keywords, thinned],
    ]
    return Phrases(templates=tuple(makers[turn % len(makers)]() for turn in range(count)))


def without_its_words(template: Prompt, rng: random.Random, count: int) -> Phrases:
    """Near misses of such a question. Each lacks its rarest word, and may have the others."""
    words = _words_in(template)
    others = [word for term in everything_else().terms for word in term.split() if word not in words]

    def miss(turn: int) -> Prompt:
        if turn % 2:
            return _scatter([rng.choice(others), *rng.sample(words[1:], min(len(words) - 1, rng.randrange(2)))], rng)
        return _replaced(
            template, [words[0], *(w for w in words[1:] if rng.random() < 0.5)], lambda _: rng.choice(others)
        )

    return Phrases(templates=tuple(map(miss, range(count * bool(words)))))


def _words_in(template: Prompt) -> list[str]:
    """Its telling words, the rarest first. There are none unless they and the subject all come before the blank."""
    usable = template.ends_in_blank and SUBJECT in template.before
    return sorted({word[0] for word in _telling(template.before) if usable}, key=lambda word: (_rarity(word), word))


def _replaced(template: Prompt, words: Container[str], by: Callable[[str], str]) -> Prompt:
    return replace(
        template, before=_WORD.sub(lambda word: by(word[0]) if word[0] in words else word[0], template.before)
    )


def with_other_words(phrases: Phrases, rng: random.Random, count: int) -> Phrases:
    """Near misses of any relation: its terms and wordings with one telling word replaced, and scrambled other names."""
    others = [word for term in everything_else().terms for word in term.split()]

    def altered(text: str, among: str) -> str | None:
        if not (found := [word for word in _telling(text) if word[0].lower() in among.lower()]):
            return None
        word, other = rng.choice(found), rng.choice(others)
        return None if other == word[0].lower() else text[: word.start()] + other + text[word.end() :]

    if words := _words_of(phrases):
        terms = filter(None, (altered(term, term) for term in phrases.terms for _ in range(count)))
        common = sorted(words, key=_rarity)[1:]
        strangers = [word for word in others if word not in words]
        mixed = ([*rng.sample(common, min(len(common), turn % 2)), rng.choice(strangers)] for turn in range(count))
        return Phrases(terms=tuple(terms), templates=tuple(_scatter(some, rng) for some in mixed))
    if phrases.terms:
        return Phrases(terms=tuple(word for word in rng.choices(others, k=count) if word not in phrases.terms))
    # The first wording has the words that carry the meaning. The others' may belong to a frame.
    befores = [(t, altered(t.before, phrases.templates[0].before)) for t in phrases.templates for _ in range(count)]
    return Phrases(templates=tuple(replace(template, before=before) for template, before in befores if before))


def _words_of(phrases: Phrases) -> list[str]:
    return [word[0] for term in phrases.terms[:1] for word in _telling(term)]


def _telling(text: str) -> list[re.Match[str]]:
    return [word for word in _WORD.finditer(text) if not _SMALL_WORDS.fullmatch(word[0])]


def _scatter(words: Sequence[str], rng: random.Random) -> Prompt:
    """A built-in wording with these words in the place of all its own telling words, or of all but one."""
    template = rng.choice(_hosts(len(words)))
    text, places = template.before, rng.sample(_telling(template.before), len(words))
    for place, word in zip(sorted(places, key=lambda place: -place.start()), words, strict=True):
        text = text[: place.start()] + (_stem(word) if rng.random() < 0.3 else word) + text[place.end() :]
    return replace(template, before=text)


@cache
def _hosts(count: int) -> list[Prompt]:
    phrases = (everything_else(), *(relation.phrases for relation in built_in_relations()))
    templates = (template for each in phrases for template in each.templates if template.ends_in_blank)
    return [t for t in templates if count <= len(found := _telling(t.before)) <= count + 1 and found[0].start()]


def _rarity(word: str) -> tuple[bool, int, int]:
    """Lowest for the word that the fewest built-in texts hold, and among those for the longest."""
    return word.lower() in _VAGUE, _frequencies()[_stem(word.lower())], -len(word)


@cache
def _frequencies() -> Counter[str]:
    about = (relation.phrases + relation.near_misses for relation in built_in_relations())
    texts = [" ".join(map(str, (*p.terms, *p.nouns, *p.clauses, *p.templates))) for p in about]
    texts += [*everything_else().terms, *map(str, everything_else().templates), *paragraphs()]
    return Counter(stem for text in texts for stem in set(map(_stem, re.findall("[a-z]+", text.lower()))))


def _stem(word: str) -> str:
    return re.sub("(?<=....)(ing|ed|(?<!s)s)$", "", word)
