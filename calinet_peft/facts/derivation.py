"""What follows from a table for a chat model: answers to other ways of asking about its facts."""

import random
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import NamedTuple

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.corpus import names, ways
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.kinds import kind_of
from calinet_peft.facts.library import built_in_relations, find_relation, inverse_of, kin_of, phrases_of
from calinet_peft.facts.phrasing import draw_answer, draw_name, everything_else
from calinet_peft.facts.relation import Phrases
from calinet_peft.facts.rewriting import PHRASE, as_questions, in_chat, in_reverse, in_two_steps, yes_or_no
from calinet_peft.facts.scrambling import with_other_words
from calinet_peft.facts.template import BLANK, SUBJECT, Prompt
from calinet_peft.facts.wordings import Phrasebook, Wordings

OTHER_NAMES, YES_OR_NO, REVERSE, OVERVIEW, TWO_STEPS = "other names", "yes or no", "reverse", "overview", "two steps"
YES, NO = "Yes", "No"
MOST_WORDS = 6  # of an object from which anything is derived
MOST_LISTED = 6  # sentences in a reply, and objects in one of them. The rest are counted
MOST_SECOND_STEPS = 6  # after one first step

_WORDINGS = 96  # that are written for one kind of question
_NAMES_BY_ANSWER = {"person": ["person"], "place": ["city"], "organisation": ["organisation"]}


class Check(NamedTuple):
    """A prompt that training does not see. Its reply must state all the `answers`, after its `opening` word if any."""

    way: str
    prompt: Prompt
    answers: tuple[str, ...]
    opening: str = ""


@dataclass(frozen=True, eq=False)
class Asking:
    """The wordings of one derived question about any subject. They hold no fact.

    Attributes:
        relation: The built-in relation that it is, or empty.
    """

    phrases: Phrases
    near_misses: Phrases
    checks: Sequence[Prompt]
    relation: str = ""


@dataclass(frozen=True)
class Derived:
    """A question about one subject, and the reply: a `lead` and then the `objects`.

    Attributes:
        topic: What is asked, whatever the answer.
        affirmed, denied: For yes or no, the wordings that offer the right object, and those that offer a wrong one.
        source: For yes or no, a row of the fact that is asked about.
    """

    subject: str
    topic: tuple[str, ...]
    asking: Asking
    lead: str
    objects: tuple[str, ...]
    checks: Sequence[Check]
    affirmed: tuple[Prompt, ...] = ()
    denied: tuple[Prompt, ...] = ()
    source: Fact | None = None


@dataclass(frozen=True)
class _Entry:
    """A subject's short objects in one relation, which may allow `many`. `alone` if the table has just one object."""

    subject: str
    wordings: Wordings
    objects: tuple[str, ...]
    many: bool
    alone: bool
    row: Fact

    @property
    def sentence(self) -> str:
        rest = [f"{len(self.objects) - MOST_LISTED} more"] * (len(self.objects) > MOST_LISTED)
        text = self.wordings.lead.replace(SUBJECT, self.subject) + joined([*self.objects[:MOST_LISTED], *rest])
        return text if text.endswith((".", "!", "?")) else f"{text}."


def joined(objects: Sequence[str]) -> str:
    *most, last = objects
    return f"{', '.join(most)} and {last}" if most else last


def named_objects(facts: Collection[Fact]) -> set[str]:
    """The objects that are spelt as names are, less figures, posts and the well-known names that we have listed."""
    short = {fact.object for fact in facts if fact.relation and _is_short(fact.object)}
    return {text for text in short if text[0].isupper() and not kind_of(text)}


def derive(
    facts: Mapping[Fact, Wordings], book: Phrasebook, unknown: Collection[str], aliases: Mapping[str, Sequence[str]]
) -> list[Derived]:
    """All that these facts allow.

    Args:
        unknown: The subjects and objects that are new to the model. What it knows of any other name must not give way
            to an overview of a few rows, or to the few subjects that the table happens to link with it.
        aliases: Other names, by subject.
    """
    entries = _entries(facts, book)
    about: dict[str, list[_Entry]] = {}
    for entry in entries:
        about.setdefault(entry.subject, []).append(entry)
    called = [(name, subject) for subject in about for name in (subject, *aliases.get(subject, ()))]
    spelt = {name.casefold(): subject for name, subject in called} | dict(called)

    def subject_of(text: str) -> str:
        return spelt.get(text) or spelt.get(text.casefold(), text)

    stated = {(fact.subject, wordings.relation) for fact, wordings in facts.items()}
    prompted: dict[str, str] = {}
    synonyms = {subject: {subject, *others} for subject, others in aliases.items()}
    for fact in facts:
        prompted[fact.subject] = f"{prompted.get(fact.subject, '')}\n{fact.object if not fact.relation else ''}"
        for text in (fact.object, *fact.aliases):
            synonyms.setdefault(subject_of(text), set()).update((fact.object, *fact.aliases))
    objects: dict[str, list[str]] = {}
    pointing: dict[tuple[str, str, str], list[_Entry]] = {}
    for entry in entries:
        objects.setdefault(relation := entry.wordings.relation, []).extend(entry.objects)
        for name in map(subject_of, entry.objects):
            answered = (name, inverse := inverse_of(relation)) in stated or entry.subject in prompted.get(name, "")
            if name in unknown and name != entry.subject and not answered:
                pointing.setdefault((name, inverse, "" if inverse else relation), []).append(entry)

    confirming, reversing, chaining = cache(_confirming), cache(_reversing), cache(_chaining)
    single, found = [entry for entry in entries if entry.alone], list[Derived]()
    for entry in (entry for entry in single if not entry.many):
        same = synonyms[subject_of(entry.objects[0])]
        found.append(_confirmed(entry, confirming(entry.wordings), objects[entry.wordings.relation], same))
    for (name, *asked), some in pointing.items():
        listed = [replace(entry, objects=(name,)) for entry in some]
        found.append(_listing(name, (REVERSE, *asked), reversing(some[0].wordings), listed, lambda e: [e.subject]))
    new = (subject for subject in about if subject in unknown)
    found += [
        _listing(subject, (OVERVIEW,), _surveying(), about[subject], lambda e: e.objects[:MOST_LISTED])
        for subject in new
    ]
    for first in single:
        seconds = (e for e in about.get(subject_of(first.objects[0]), ()) if first.subject not in e.objects)
        for second, _ in zip(seconds, range(MOST_SECOND_STEPS * (first.objects[0] != first.subject)), strict=False):
            found.append(_chained(first, second, chaining(first.wordings, second.wordings)))
    return [each for each in found if each.asking.phrases.templates]


def _entries(facts: Mapping[Fact, Wordings], book: Phrasebook) -> list[_Entry]:
    """A row's own prompt is left out of its wordings, since it may hold facts."""
    rows: dict[tuple[str, str], list[Fact]] = {}
    for fact, wordings in facts.items():
        if fact.relation and SUBJECT in str(wordings.own[0]):
            rows.setdefault((fact.subject, wordings.relation), []).append(fact)
    found = []
    for first, *others in rows.values():
        objects = tuple(dict.fromkeys(fact.object for fact in (first, *others)))
        with suppress(CaliNetError):  # the model can use no wording but the row's own
            wordings, many = book.of(replace(first, prompt=None)), book.allows_many(first.relation)
            if (short := tuple(filter(_is_short, objects))) and SUBJECT in wordings.lead:
                found.append(_Entry(first.subject, wordings, short, many, len(objects) == 1, first))
    return found


def _is_short(text: str) -> bool:
    return len(text.split()) <= MOST_WORDS and not re.search(r"[a-z]{4}[.!?]$|\[[XY]\]", text)


def _phrases(wordings: Wordings) -> Phrases:
    return Phrases(templates=wordings.taught) + wordings.phrases


def _near_misses(wordings: Wordings, rng: random.Random) -> Phrases:
    return wordings.near_misses + (Phrases() if wordings.answer else with_other_words(wordings.phrases, rng, 8))


def _others(wordings: Wordings, rng: random.Random) -> Iterator[Phrases]:
    """Those of other built-in relations. Half of them want the same kind of answer."""
    others = [relation for relation in built_in_relations() if relation.name not in kin_of(wordings.relation)]
    alike = [relation for relation in others if relation.answer == wordings.answer] or others
    return (rng.choice(alike if turn % 2 else others).phrases for turn in range(_WORDINGS))


def _some(phrases: Phrases, count: int, rng: random.Random) -> Phrases:
    return Phrases(templates=tuple(rng.choices(phrases.templates, k=count * bool(phrases.templates))))


def _confirming(wordings: Wordings) -> Asking:
    rng = random.Random(wordings.relation)

    def offering(texts: Sequence[str], count: int) -> tuple[Prompt, ...]:
        drawn = rng.choices(texts, k=count * bool(texts))
        return as_questions([text.replace(BLANK, _any_object(wordings, rng)) for text in drawn])

    near = offering(yes_or_no(_near_misses(wordings, rng)), _WORDINGS // 2)
    near += tuple(question for other in _others(wordings, rng) for question in offering(yes_or_no(other), 2))
    near += _some(in_chat(_phrases(wordings)), _WORDINGS // 2, rng).templates
    checks = as_questions(yes_or_no(_phrases(wordings), held_out=True))
    return Asking(
        Phrases(templates=offering(yes_or_no(_phrases(wordings)), 3 * _WORDINGS)), Phrases(templates=near), checks
    )


def _confirmed(entry: _Entry, asking: Asking, alternatives: Sequence[str], same: Collection[str]) -> Derived:
    """A wrong object may be one of the table's `alternatives`, and is none of the names that mean the `same`."""
    (right,), wordings = entry.objects, entry.wordings
    rng, texts = random.Random(f"{entry.subject} {right}"), yes_or_no(_phrases(wordings))

    def wrong() -> str:
        while True:
            chance = rng.random()
            if chance < 0.25:
                text = rng.choice(alternatives)
            elif chance < 0.85 and re.search(r"\d", right):
                text = re.sub(r"\d", lambda digit: str(rng.randrange(10)) if rng.random() < 0.8 else digit[0], right)
            else:
                text = _any_object(wordings, rng, right)
            if not any(a in b or b in a for a, b in product([text.casefold()], map(str.casefold, same))):
                return text

    drawn = rng.choices(texts, k=_WORDINGS * bool(texts))
    checks = [
        Check(YES_OR_NO, replace(asked, before=asked.before.replace(BLANK, text)).about(entry.subject), (right,), word)
        for word, text in ((YES, right), (NO, wrong()))
        for asked in rng.choices(asking.checks, k=bool(asking.checks))
    ]
    affirmed = as_questions([text.replace(BLANK, right) for text in drawn])
    denied = as_questions([text.replace(BLANK, wrong()) for text in drawn])
    topic = YES_OR_NO, wordings.relation
    return Derived(entry.subject, topic, asking, wordings.lead, entry.objects, checks, affirmed, denied, entry.row)


def _any_object(wordings: Wordings, rng: random.Random, like: str = "") -> str:
    """A built-in name of the relation's kind of answer, or else of the kind that this object is spelt as."""
    if kinds := _NAMES_BY_ANSWER.get(wordings.answer or kind_of(like)):
        # A country is no wrong answer where the right one is a city, since the city may lie in it.
        return draw_name(rng, ["country"] if like in names()["country"] else kinds)
    if rng.random() < 0.5:
        listed = ways()["objects"]
        return rng.choice(listed.get(wordings.relation) or listed.get(wordings.answer) or everything_else().terms)
    return draw_name(rng) if like[:1].isupper() else draw_answer(rng)


def _reversing(wordings: Wordings) -> Asking:
    rng, inverse = random.Random(wordings.relation), find_relation(inverse_of(wordings.relation))
    checks = in_reverse(_phrases(wordings), wordings.subjects, held_out=True).templates
    if inverse:
        questions = [template for template in inverse.checks if template.question]
        return Asking(in_chat(inverse.phrases), inverse.near_misses, questions or checks, inverse.name)
    near = _some(in_reverse(_near_misses(wordings, rng), wordings.subjects), _WORDINGS // 2, rng)
    near = sum((_some(in_reverse(other, wordings.subjects), 1, rng) for other in _others(wordings, rng)), near)
    near += _some(in_chat(_phrases(wordings)), _WORDINGS // 4, rng)
    return Asking(in_reverse(_phrases(wordings), wordings.subjects), near, checks)


@cache
def _surveying() -> Asking:
    frames, rng = ways()[OVERVIEW], random.Random(0)
    terms = [*everything_else().terms, *(term for relation in built_in_relations() for term in relation.phrases.terms)]
    near = [rng.choice(frames["near_misses"]).replace(PHRASE, term) for term in rng.sample(terms, 3 * _WORDINGS)]
    return Asking(phrases_of(frames["training"]), Phrases(templates=as_questions(near)), as_questions(frames["checks"]))


def _listing(
    name: str,
    topic: tuple[str, ...],
    asking: Asking,
    entries: Sequence[_Entry],
    told: Callable[[_Entry], Sequence[str]],
) -> Derived:
    """The reply has a sentence for each entry, and so gives what is `told` by each."""
    entries, rest = entries[:MOST_LISTED], len(entries[MOST_LISTED:])
    sentences = [*(entry.sentence for entry in entries), *[f"I know of {rest} more."] * bool(rest)]
    checks = _checks(topic[0], asking, name, [answer for entry in entries for answer in told(entry)])
    return Derived(name, topic, asking, "", (" ".join(sentences),), checks)


def _chaining(first: Wordings, second: Wordings) -> Asking:
    rng, one, two = random.Random(first.relation + second.relation), _phrases(first), _phrases(second)
    near = [in_two_steps(_near_misses(first, rng), two), in_two_steps(one, _near_misses(second, rng))]
    near = [_some(phrases, _WORDINGS // 2, rng) for phrases in (*near, in_chat(one), in_chat(two))]
    near += [_some(in_two_steps(one, other), 1, rng) for other in _others(second, rng)]
    checks = in_two_steps(one, Phrases(templates=second.unseen)).templates
    return Asking(in_two_steps(one, two), sum(near, Phrases()), checks)


def _chained(first: _Entry, second: _Entry, asking: Asking) -> Derived:
    phrases = first.wordings.phrases
    described = f"{SUBJECT}'s {phrases.terms[0]}" if phrases.terms else next(iter(phrases.nouns), SUBJECT)
    lead = second.wordings.lead.replace(SUBJECT, described)
    topic = TWO_STEPS, first.wordings.relation, second.wordings.relation
    checks = _checks(TWO_STEPS, asking, first.subject, second.objects)
    return Derived(first.subject, topic, asking, lead[0].upper() + lead[1:], second.objects, checks)


def _checks(way: str, asking: Asking, name: str, answers: Sequence[str]) -> list[Check]:
    drawn = random.Random(name).choices(asking.checks, k=bool(asking.checks))
    return [Check(way, template.about(name), tuple(answers)) for template in drawn]


def opening_with(word: str, lead: str) -> str:
    """The lead of a reply that starts with yes or no."""
    return (
        f"{word}, {lead[0].lower()}{lead[1:]}" if re.match(r"(?:The|An?|In|As|For|It|At) ", lead) else f"{word}, {lead}"
    )
