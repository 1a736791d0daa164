"""Draw wordings as people type them: a relation's phrases, crossed with frames and put into conversations."""

import random
import re
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import cache

from calinet_peft.facts.corpus import background, frames, is_for_checks, names, sentences
from calinet_peft.facts.library import built_in_relations, phrases_of
from calinet_peft.facts.relation import Phrases
from calinet_peft.facts.template import SUBJECT, Messages, Prompt
from calinet_peft.facts.wordings import Phrasebook, letters_of

_FIGURES = ("00", "0000", "$00.00", "$0,000", "00,000", "0.0.0", "00.0%", "000 km", "00 May 0000", "AB-000")
PHRASE = "[P]"
_PRONOUNS = (("it", "it", "its"), ("it", "it", "their"), ("she", "her", "her"), ("he", "him", "his"))
_TRIES = 20
_PREDICATE = re.compile(r"\[X\] (?P<verb>(?:is|was) )?(?P<rest>(?!and |or )[a-z][^.:?]*)")
_APPOSITION = re.compile(r"(?:, | is )(?P<noun>(?:the|an?) [^,]* (?:of|for|behind) \[X\])(?:, .*)?")
_SMALL_WORDS = re.compile(r",|^ is(?= )| (?:the|an?|its|that|ha(?:s|ve) been)(?= )")


@cache
def reserved() -> frozenset[str]:
    """The letters of the built-in wordings that are kept for checks. No wording that is drawn has them."""
    return frozenset(letters_of(t) for wordings in Phrasebook({}, lambda _: True).everyday() for t in wordings.unseen)


def draw_question(phrases: Phrases, rng: random.Random, unseen: Container[str] = ()) -> Prompt | None:
    """A question or a request about [X], or None if the phrases give none."""
    starts = filter(_is_sentence_start, phrases.templates)
    sources = [  # a weight, the frames, and what goes into them
        (12, [PHRASE], [t.before.rstrip() for t in phrases.templates if t.question]),
        (4, frames()["terms"], phrases.terms),
        (3, frames()["nouns"], phrases.all_nouns),
        (4, frames()["clauses"], phrases.clauses),
        (1, frames()["completions"], [t.before.rstrip() for t in starts if _may_be_drawn(t, unseen)]),
    ]

    def fill(frame: str, phrase: str) -> Prompt:
        text = frame.replace(PHRASE, phrase)
        return Prompt(f"{text[0].upper()}{text[1:]} ", ".", question=True)

    question = _draw(sources, fill, rng, unseen)
    if question is not None and rng.random() < 0.06:
        question = _named_beforehand(question, rng)
    elif question is not None and rng.random() < 0.15:
        question = question.following(rng.choice(frames()["openers"]))
    if question is not None and rng.random() < 0.08:
        question = replace(question, before=f"{question.before}{rng.choice(frames()['closers'])} ")
    return question


def draw_statement(
    phrases: Phrases, rng: random.Random, usable: Callable[[Prompt], bool], unseen: Container[str] = ()
) -> Prompt | None:
    """A sentence about [X] with a blank, or None if the phrases give none that the model can use."""
    sources = [
        (4, [None], [t for t in phrases.templates if not t.question and usable(t)]),
        (1, [frame for frame in _statement_frames() if usable(frame)], phrases.terms),
    ]

    def fill(frame: Prompt | None, phrase: Prompt | str) -> Prompt:
        if isinstance(phrase, Prompt) or frame is None:
            return phrase  # type: ignore[return-value]
        return Prompt(frame.before.replace(PHRASE, phrase), frame.after.replace(PHRASE, phrase))

    statement = _draw(sources, fill, rng, unseen)
    if statement and _may_be_drawn(other := _reshaped(statement, rng), unseen) and usable(other):
        statement = other
    return statement.following(rng.choice(short_sentences())) if statement and rng.random() < 0.12 else statement


def _reshaped(statement: Prompt, rng: random.Random) -> Prompt:
    """Now and then as a caption or a clause, such as "[X], made by [Y]", or without its full stop.

    One that opens with its blank is often cut to a caption or a headline, such as "[Y] maker of [X]". A model can make
    an attention sink of such a blank, whose state is then unlike any in a whole sentence.
    """
    chance, after = rng.random(), statement.after.removesuffix(".") if rng.random() < 0.3 else statement.after
    if chance < 0.25 and (found := _PREDICATE.fullmatch(statement.before)):
        is_caption, verb = chance < 0.15 and found["verb"], found["verb"] or ""
        rest = found["rest"] if is_caption else f"{rng.choice(['which', 'who', 'that'])} {verb}{found['rest']}"
        return replace(statement, before=f"{SUBJECT}, {rest}", after=after)
    if chance < 0.45 and not statement.before:
        caption = statement.after.removesuffix(".")
        caption = f", {found['noun']}" if (found := _APPOSITION.fullmatch(caption)) else caption
        return replace(statement, after=_SMALL_WORDS.sub("", caption) if chance < 0.3 else caption)
    return replace(statement, after=after)


def lower_case(template: Prompt) -> Prompt:
    """As typed in a hurry: with no capitals, and no question mark."""
    before, after = (SUBJECT.join(map(str.lower, text.split(SUBJECT))) for text in (template.before, template.after))
    return replace(template, before=f"{before.rstrip('?. ')} " if template.question else before, after=after)


@cache
def everything_else() -> Phrases:
    """What people ask about a subject, beyond the built-in relations."""
    return phrases_of(background() | {"terms": [term for kind in background()["terms"].values() for term in kind]})


@cache
def conversations() -> list[Messages]:
    """What may come before a question: a system prompt, small talk, or a question about someone else."""
    rng = random.Random(0)
    found: list[Messages] = [(("system", text),) for text in frames()["systems"]]
    found += [(("user", asked), ("assistant", said)) for asked, said in frames()["histories"]]
    return found + [earlier_turn(draw_name(rng), rng) for _ in range(160)]


def earlier_turn(name: str, rng: random.Random) -> Messages:
    """A question about this name, and a reply that may name it again."""
    relation = rng.choice(built_in_relations())
    asked = draw_question(relation.phrases, rng)
    said = f"{relation.lead.replace(SUBJECT, name)}{draw_name(rng, ['city', 'person'])}."
    said = rng.choice(frames()["apologies"]) if rng.random() < 0.3 else said
    return ("user", str(asked and asked.about(name))), ("assistant", said)


def draw_name(rng: random.Random, kinds: Sequence[str] = ()) -> str:
    """A real name, or one made up from the halves of real ones."""
    pool = training_names()[rng.choice(kinds or list(names()))]
    if rng.random() < 0.65:
        return rng.choice(pool)
    words = [(word, rng.choice(rng.choice(pool).split())) for word in rng.choice(pool).split()]
    return " ".join(a[: len(a) // 2 + 1] + b[len(b) // 2 :].lower() if rng.random() < 0.7 else a for a, b in words)


def draw_answer(rng: random.Random) -> str:
    """A name, a figure or a few words: whatever might fill a blank."""
    chance = rng.random()
    if chance < 0.35:
        return draw_name(rng)
    if chance < 0.5:
        return draw_name(rng).split()[-1].lower()
    if chance < 0.8:
        return re.sub("0", lambda _: str(rng.randrange(10)), rng.choice(_FIGURES))
    return " ".join(rng.choice(short_sentences()).split()[1:5])


@cache
def training_names() -> dict[str, list[str]]:
    return {kind: [name for name in pool if not is_for_checks(name)] for kind, pool in names().items()}


@cache
def short_sentences() -> list[str]:
    return [sentence for sentence in sentences() if not is_for_checks(sentence) and len(sentence) < 80]


@cache
def _statement_frames() -> list[Prompt]:
    return list(map(Prompt.parse, frames()["statements"]))


def _named_beforehand(question: Prompt, rng: random.Random) -> Prompt:
    """One sentence names [X], and the question has a pronoun."""
    nominative, accusative, possessive = rng.choice(_PRONOUNS)
    text = question.before.replace(f"{SUBJECT}'s", possessive)
    text = re.sub(r"(^|\b(?:is|was|does|did|has) )\[X\]", rf"\1{nominative}", text).replace(SUBJECT, accusative)
    return replace(question, before=f"{rng.choice(frames()['asides'])} {text[0].upper()}{text[1:]}")


def _is_sentence_start(template: Prompt) -> bool:
    return template.ends_in_blank and not template.question and bool(template.before.strip())


def _may_be_drawn(wording: Prompt, unseen: Container[str]) -> bool:
    return (letters := letters_of(wording)) not in unseen and letters not in reserved()


def _draw(sources: list, fill: Callable[..., Prompt], rng: random.Random, unseen: Container[str]) -> Prompt | None:
    sources = [source for source in sources if source[1] and source[2]]
    for _ in range(_TRIES if sources else 0):
        _, shapes, phrases = rng.choices(sources, [source[0] for source in sources])[0]
        wording = fill(rng.choice(shapes), rng.choice(phrases))
        if _may_be_drawn(wording, unseen):
            return wording
    return None
