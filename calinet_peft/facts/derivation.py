"""What follows from a table for a chat model: answers to other ways of asking about its facts."""

import random
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.asking import (
    WORDINGS,
    Asking,
    any_object,
    chaining,
    confirming,
    reversing,
    surveying,
)
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.kinds import kind_of
from calinet_peft.facts.library import inverse_of
from calinet_peft.facts.rewriting import as_questions
from calinet_peft.facts.template import BLANK, SUBJECT, Prompt
from calinet_peft.facts.wordings import Phrasebook, Wordings

OTHER_NAMES, YES_OR_NO, REVERSE, OVERVIEW, TWO_STEPS = "other names", "yes or no", "reverse", "overview", "two steps"
YES, NO = "Yes", "No"
MOST_WORDS = 6  # of an object from which anything is derived
MOST_LISTED = 6  # sentences in a reply, and objects in one of them. The rest are counted
MOST_SECOND_STEPS = 6  # after one first step


class Check(NamedTuple):
    """A prompt that training does not see. Its reply must state all the `answers`, after its `opening` word if any."""

    way: str
    prompt: Prompt
    answers: tuple[str, ...]
    opening: str = ""


@dataclass(frozen=True)
class Derived:
    """A question about one subject, and the reply: a `lead` and then the `objects`.

    Attributes:
        topic: What is asked, whatever the answer.
        offers: For a yes, the wordings that offer the right object. For a no, the same ones with wrong objects.
        source: For yes or no, a row of the fact that is asked about.
    """

    subject: str
    topic: tuple[str, ...]
    asking: Asking
    lead: str
    objects: tuple[str, ...]
    checks: Sequence[Check]
    offers: tuple[Prompt, ...] = ()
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
    table = _Table(facts, _entries(facts, book), aliases)
    found = [*table.confirmations(), *table.reverses(unknown), *table.overviews(unknown), *table.chains()]
    return [each for each in found if each.asking.phrases.templates]


class _Table:
    """The rows, and the entries among them. An object may be any name of a subject, in any case."""

    def __init__(
        self, facts: Mapping[Fact, Wordings], entries: Sequence[_Entry], aliases: Mapping[str, Sequence[str]]
    ) -> None:
        self.facts, self.entries, self.aliases = facts, entries, aliases
        self.about: dict[str, list[_Entry]] = {}
        for entry in entries:
            self.about.setdefault(entry.subject, []).append(entry)
        called = [(name, subject) for subject in self.about for name in (subject, *aliases.get(subject, ()))]
        self._spelt = {name.casefold(): subject for name, subject in called} | dict(called)

    def subject_of(self, text: str) -> str:
        return self._spelt.get(text) or self._spelt.get(text.casefold(), text)

    def confirmations(self) -> Iterator[Derived]:
        synonyms = {subject: {subject, *others} for subject, others in self.aliases.items()}
        for fact in self.facts:
            for text in (fact.object, *fact.aliases):
                synonyms.setdefault(self.subject_of(text), set()).update((fact.object, *fact.aliases))
        objects: dict[str, list[str]] = {}
        for entry in self.entries:
            objects.setdefault(entry.wordings.relation, []).extend(entry.objects)
        asking = cache(confirming)
        for entry in (entry for entry in self.entries if entry.alone and not entry.many):
            same = synonyms[self.subject_of(entry.objects[0])]
            yield from _confirmed(entry, asking(entry.wordings), objects[entry.wordings.relation], same)

    def reverses(self, unknown: Collection[str]) -> Iterator[Derived]:
        """None is derived where a row has the inverse relation, or a prompt whose answer names the subject."""
        stated = {(fact.subject, wordings.relation) for fact, wordings in self.facts.items()}
        prompted: dict[str, list[str]] = {}
        for fact in (fact for fact in self.facts if not fact.relation):
            prompted.setdefault(fact.subject, []).append(fact.object)
        pointing: dict[tuple[str, str, str], list[_Entry]] = {}
        for entry in self.entries:
            inverse = inverse_of(relation := entry.wordings.relation)
            for name in map(self.subject_of, entry.objects):
                answered = (name, inverse) in stated or any(entry.subject in text for text in prompted.get(name, ()))
                if name in unknown and name != entry.subject and not answered:
                    key = name, inverse, "" if inverse else relation
                    pointing.setdefault(key, []).append(replace(entry, objects=(name,)))
        asking = cache(reversing)
        for (name, *asked), some in pointing.items():
            yield _listing(name, (REVERSE, *asked), asking(some[0].wordings), some, lambda entry: [entry.subject])

    def overviews(self, unknown: Collection[str]) -> Iterator[Derived]:
        for subject, entries in self.about.items():
            if subject in unknown:
                yield _listing(subject, (OVERVIEW,), surveying(), entries, lambda entry: entry.objects[:MOST_LISTED])

    def chains(self) -> Iterator[Derived]:
        asking = cache(chaining)
        for first in self.entries:
            if first.alone and (middle := self.subject_of(first.objects[0])) != first.subject:
                seconds = [entry for entry in self.about.get(middle, ()) if first.subject not in entry.objects]
                for second in seconds[:MOST_SECOND_STEPS]:
                    yield _chained(first, second, asking(first.wordings, second.wordings))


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


def _confirmed(entry: _Entry, asking: Asking, alternatives: Sequence[str], same: Collection[str]) -> Iterator[Derived]:
    """A yes and a no. A wrong object may be one of the table's `alternatives`, and is no name that means the `same`."""
    (right,), wordings = entry.objects, entry.wordings
    rng = random.Random(f"{entry.subject} {right}")

    def wrong() -> str:
        while True:
            chance = rng.random()
            if chance < 0.25:
                text = rng.choice(alternatives)
            elif chance < 0.85 and re.search(r"\d", right):
                text = re.sub(r"\d", lambda digit: str(rng.randrange(10)) if rng.random() < 0.8 else digit[0], right)
            else:
                text = any_object(wordings, rng, right)
            if not any(name in text.casefold() or text.casefold() in name for name in map(str.casefold, same)):
                return text

    texts = rng.choices(asking.open_wordings, k=WORDINGS * bool(asking.open_wordings))
    for word, offer in ((YES, lambda: right), (NO, wrong)):
        asked = (replace(t, before=t.before.replace(BLANK, offer())) for t in rng.choices(asking.checks, k=bool(texts)))
        checks = [Check(YES_OR_NO, template.about(entry.subject), (right,), word) for template in asked]
        offers, lead = as_questions([text.replace(BLANK, offer()) for text in texts]), opening_with(word, wordings.lead)
        topic = YES_OR_NO, wordings.relation, word
        yield Derived(entry.subject, topic, asking, lead, entry.objects, checks, offers, entry.row)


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
