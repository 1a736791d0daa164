"""Which rows ask the same thing about the same subject."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from calinet_peft.facts.fact import Fact
from calinet_peft.facts.template import SUBJECT, template_of_row
from calinet_peft.facts.wordings import Phrasebook, letters_of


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
