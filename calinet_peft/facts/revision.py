"""Facts that contradict each other, and what an adapter holds after facts are added, changed or withdrawn."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from typing import NamedTuple

from calinet_peft.errors import CaliNetError, listed
from calinet_peft.facts.fact import ORIGIN, Fact
from calinet_peft.facts.template import SUBJECT, Prompt, template_of_row
from calinet_peft.facts.wordings import Phrasebook, letters_of

_MOST_LISTED = 8


class Topic(NamedTuple):
    """What a row asks. Rows with one topic must agree, unless it allows many objects.

    Attributes:
        subject: As spelt. Empty if the row has only a prompt, which does not name it.
        relation: As `Phrasebook.name_of` gives it, or empty.
        letters: Those of the prompt, where there is no relation.
        many: Whether the relation allows many objects.
    """

    subject: str
    relation: str
    letters: str
    many: bool


def topics_of(facts: Iterable[Fact], book: Phrasebook) -> dict[Fact, Topic]:
    """The topic of each fact.

    A prompt alone takes the relation of the first row with that subject and prompt, or else of the first row with that
    subject whose relation has the prompt among its wordings.
    """
    name_of, allows_many = cache(book.name_of), cache(book.allows_many)
    worded = cache(lambda relation: set(map(letters_of, book.all_templates(relation))))
    letters = {fact: _letters(fact) for fact in facts}
    named = [fact for fact in letters if name_of(fact.relation)]
    relations: dict[tuple[str, str], str] = {}
    for fact in named:
        if fact.prompt:
            relations.setdefault((fact.subject, letters[fact]), fact.relation)
    prompted = {fact.subject for fact in letters if not fact.relation}
    for fact in named:
        for asked in worded(fact.relation) if fact.subject in prompted else ():
            relations.setdefault((fact.subject, asked), fact.relation)

    def topic(fact: Fact, asked: str) -> Topic:
        relation = fact.relation or relations.get((fact.subject, asked), "")
        name = name_of(relation)
        unsaid = not name and fact.prompt and SUBJECT not in str(template_of_row(fact.prompt, fact.subject))
        return Topic("" if unsaid else fact.subject, name, "" if name else asked, allows_many(relation))

    return {fact: topic(fact, asked) for fact, asked in letters.items()}


def _letters(fact: Fact) -> str:
    return letters_of(template_of_row(fact.prompt, fact.subject)) if fact.prompt else ""


@dataclass(frozen=True)
class Revision:
    """The outcome of changing an adapter's facts.

    Attributes:
        facts: All that the adapter should now hold: the earlier facts that stay, then `added`. Each has all the
            other names of its subject.
        added: The new rows, in input order, less those that repeat an earlier fact.
        replaced: The earlier facts that go because a new row gives another object.
        withdrawn: The earlier facts that go because they were withdrawn.
    """

    facts: list[Fact]
    added: list[Fact]
    replaced: list[Fact]
    withdrawn: list[Fact]


def conflicts(facts: Sequence[Fact], book: Phrasebook) -> list[list[Fact]]:
    """Each group of rows that gives several objects where only one is allowed, in input order."""
    topics = topics_of(facts, book)
    groups: dict[Topic, list[Fact]] = {}
    for fact in facts:
        groups.setdefault(topics[fact], []).append(fact)
    return [rows for topic, rows in groups.items() if not topic.many and len({row.object for row in rows}) > 1]


def describe_conflict(rows: Sequence[Fact]) -> str:
    """Such as "Zorvia / capital is 'Arn' (facts.csv, line 2) and 'Bex' (facts.csv, line 7)"."""
    first = {row.object: row for row in reversed(rows)}
    objects = list(dict.fromkeys(row.object for row in rows))
    answers = [f"{text!r} ({first[text].origin})" if first[text].origin else repr(text) for text in objects]
    more = [f"{len(answers) - _MOST_LISTED:,} more"] if len(answers) > _MOST_LISTED else []
    return f"{rows[0].subject} / {rows[0].relation or rows[0].prompt} is {' and '.join(answers[:_MOST_LISTED] + more)}"


def check_conflicts(facts: Sequence[Fact], book: Phrasebook) -> None:
    """Raise a `CaliNetError` that gives the rows of the conflicts, if there are any."""
    groups = conflicts(facts, book)
    if not groups:
        return
    first = groups[0][0]
    second = next(row for row in groups[0] if row.object != first.object)
    relation = next((row.relation for row in groups[0] if row.relation), "")
    marking = json.dumps({"relation": relation or "NAME", "many": True}, ensure_ascii=False)
    more = {1: "", 2: " There is 1 more conflict."}.get(len(groups), f" There are {len(groups) - 1:,} more conflicts.")
    if more:
        more += f" See {listed([describe_conflict(rows) for rows in groups[1:]])}."
    raise CaliNetError(
        f"Two rows conflict on {first.subject} / {relation or first.prompt}: "
        f"{first.origin or 'one'} gives {first.object!r}, and {second.origin or 'another'} gives {second.object!r}."
        f"{more} Remove a row. If both are right, {'mark the relation' if relation else 'name a relation and mark it'} "
        f'"many", with the line {marking} in --templates.'
    )


def other_names(facts: Sequence[Fact], keep: Sequence[Fact] = ()) -> dict[str, tuple[str, ...]]:
    """For each subject that has any, the other names in all its rows, in input order and without the subject itself.

    Raises:
        CaliNetError: Apart from case, a name is given to two subjects, or is another subject of `facts` or `keep`.
    """
    names = _names(facts)
    if not names:
        return names
    subjects = {fact.subject.casefold(): fact for fact in reversed([*facts, *keep])}
    owners: dict[str, Fact] = {}
    clashes: dict[tuple[str, str], str] = {}
    for fact in facts:
        for name in fact.subject_aliases:
            if (key := name.casefold()) == fact.subject.casefold():
                continue
            other = subjects.get(key) or owners.setdefault(key, fact)
            if other.subject != fact.subject:
                clashes.setdefault((key, fact.subject), f"{name!r} means both {_placed(other)} and {_placed(fact)}")
    if clashes:
        held = ORIGIN in {fact.origin for fact in facts if fact.subject_aliases}
        raise CaliNetError(
            f"A name can stand for only one subject, but {listed(list(clashes.values()), _MOST_LISTED)}. "
            "Remove the name from subject_aliases, or spell the subject alike in all its rows if the two are one."
            + " To change the adapter's names for a subject, give one of its facts again with the new ones."
            * held
        )
    return names


def _names(facts: Iterable[Fact]) -> dict[str, tuple[str, ...]]:
    names: dict[str, dict[str, None]] = {}
    for fact in facts:
        for name in fact.subject_aliases:
            if name.casefold() != fact.subject.casefold():
                names.setdefault(fact.subject, {})[name] = None
    return {subject: tuple(found) for subject, found in names.items()}


def _placed(fact: Fact) -> str:
    return f"{fact.subject!r} ({fact.origin})" if fact.origin else repr(fact.subject)


def revise(earlier: Sequence[Fact], new: Sequence[Fact], withdraw: Sequence[Fact], book: Phrasebook) -> Revision:
    """Apply new rows and withdrawals to an adapter's facts. Conflicts within `new` are left to `check_conflicts`.

    Args:
        earlier: What the adapter holds.
        new: Each replaces the earlier facts that it conflicts with. One that repeats an earlier fact replaces its
            aliases, if it has any, and likewise the other names that were held for its subject. Any other row adds to
            those names, which stay for as long as the subject has a fact.
        withdraw: Each removes the earlier facts with its subject, relation (or prompt) and object.
        book: Says which relations allow many objects.

    Raises:
        CaliNetError: A row to withdraw matches no earlier fact, or is also among `new`.
    """
    topics = topics_of([*earlier, *new, *withdraw], book)
    _check_withdrawals(earlier, new, withdraw, topics)
    unwanted = {(topics[fact], fact.object) for fact in withdraw}
    objects = _objects(new, topics)
    kept, replaced, withdrawn = [], [], []
    for fact in earlier:
        topic = topics[fact]
        if (topic, fact.object) in unwanted:
            withdrawn.append(fact)
        elif not topic.many and any(other != fact.object for other in objects.get(topic, ())):
            replaced.append(fact)
        else:
            kept.append(fact)
    aliases = {_identity(fact, topics): fact.aliases for fact in new if fact.aliases}
    if aliases:
        kept = [replace(fact, aliases=aliases.get(_identity(fact, topics), fact.aliases)) for fact in kept]
    held = {_identity(fact, topics) for fact in kept}
    added = [fact for fact in new if not held or _identity(fact, topics) not in held]
    renamed = {fact.subject for fact in new if fact.subject_aliases and _identity(fact, topics) in held}
    names = _names([*(fact for fact in earlier if fact.subject not in renamed), *new])
    if names or renamed:
        kept, added = ([replace(f, subject_aliases=names.get(f.subject, ())) for f in rows] for rows in (kept, added))
    return Revision(kept + added, added, replaced, withdrawn)


def right_answers(facts: Sequence[Fact], book: Phrasebook) -> dict[Fact, tuple[str, ...]]:
    """For each fact its object and aliases, then the table's others for its subject if the relation allows many."""
    topics = topics_of(facts, book)
    spellings: dict[Topic, dict[str, list[str]]] = {}
    for fact in facts:
        spellings.setdefault(topics[fact], {}).setdefault(fact.object, [fact.object]).extend(fact.aliases)

    def right(fact: Fact, topic: Topic) -> tuple[str, ...]:
        others = spellings[topic].values() if topic.many else ()
        return tuple(dict.fromkeys(chain(spellings[topic][fact.object], *others)))

    return {fact: right(fact, topic) for fact, topic in topics.items()}


def _objects(facts: Sequence[Fact], topics: Mapping[Fact, Topic]) -> dict[Topic, dict[str, Fact]]:
    """For each topic its objects in input order, each with the first row that gives it."""
    objects: dict[Topic, dict[str, Fact]] = {}
    for fact in facts:
        objects.setdefault(topics[fact], {}).setdefault(fact.object, fact)
    return objects


def _identity(fact: Fact, topics: Mapping[Fact, Topic]) -> tuple[Topic, bool, str, Prompt | None]:
    """The same for rows that differ only in how they spell the relation or mark the subject."""
    template = template_of_row(fact.prompt, fact.subject) if fact.prompt else None
    return topics[fact], bool(fact.relation), fact.object, template


def _check_withdrawals(
    earlier: Sequence[Fact], new: Sequence[Fact], withdraw: Sequence[Fact], topics: Mapping[Fact, Topic]
) -> None:
    if not withdraw:
        return
    held, taught = _objects(earlier, topics), _objects(new, topics)
    for fact in withdraw:
        place = f"{fact.origin}: " if fact.origin else ""
        if twin := taught.get(topics[fact], {}).get(fact.object):
            raise CaliNetError(
                f"{place}Cannot withdraw {fact}, because {twin.origin or 'a new row'} teaches it. "
                f"{_holdings(earlier, fact, topics)} Remove one of the two rows."
            )
        if fact.object not in held.get(topics[fact], {}):
            raise CaliNetError(
                f"{place}Cannot withdraw {fact}, because the adapter does not hold it. "
                f"{_holdings(earlier, fact, topics)} Correct the row, or remove it."
            )


def _holdings(earlier: Sequence[Fact], asked: Fact, topics: Mapping[Fact, Topic]) -> str:
    """A sentence on what the adapter holds about a row's subject, with the facts on its topic first."""
    about = dict.fromkeys(fact for fact in earlier if fact.subject == asked.subject)
    if not about:
        return f"The adapter holds nothing about {asked.subject!r}."
    facts = sorted(about, key=lambda fact: topics[fact] != topics[asked])
    return f"About {asked.subject!r} the adapter holds: {listed(list(map(str, facts)), _MOST_LISTED)}."


def apart_from(facts: Sequence[Fact], keep: Sequence[Fact], book: Phrasebook, strict: bool = True) -> list[Fact]:
    """The facts to keep, less those on a topic that is taught anyway. If `strict`, these must agree with it."""
    topics = topics_of([*facts, *keep], book)
    taught = {topics[fact]: fact for fact in facts}
    for kept in keep:
        fact = taught.get(topics[kept], kept)
        if strict and kept.object not in (fact.object, *fact.aliases) and not topics[kept].many:
            remedy = "that row, or name the adapter's fact in --withdraw" if fact.origin == ORIGIN else "one row"
            raise CaliNetError(f"{kept.origin} keeps {kept}, but {fact.origin} teaches {fact.object}. Remove {remedy}.")
    return [kept for kept in keep if topics[kept] not in taught]
