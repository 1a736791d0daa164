"""A relation and its wordings, from the built-in library or from the user."""

import re
import unicodedata
from dataclasses import dataclass, field
from typing import Any

from calinet_peft.facts.template import BLANK, SUBJECT, Prompt


@dataclass(frozen=True)
class Phrases:
    """The parts from which wordings are made. All but `terms` have [X] in the subject's place.

    Attributes:
        terms: Bare names, such as "birthplace".
        nouns: Noun phrases, such as "the town where [X] was born".
        clauses: Embedded questions, such as "where [X] was born".
        templates: Whole wordings: questions, and statements with a blank.
    """

    terms: tuple[str, ...] = ()
    nouns: tuple[str, ...] = ()
    clauses: tuple[str, ...] = ()
    templates: tuple[Prompt, ...] = ()

    @property
    def all_nouns(self) -> tuple[str, ...]:
        """The noun phrases, and those that the terms make."""
        return *self.nouns, *(noun for t in self.terms for noun in (f"{SUBJECT}'s {t}", f"the {t} of {SUBJECT}"))

    def __add__(self, other: "Phrases") -> "Phrases":
        return Phrases(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))


@dataclass(frozen=True)
class Relation:
    """The ways to say one relation.

    Attributes:
        name: Its plain name.
        templates: Wordings that mean the relation. CKA scores the first one that the model can use.
            Empty when a user's row sets only `many`.
        negatives: Wordings that ask for the same kind of object, but mean something else.
        aliases: Other names for it, its Wikidata id among them.
        subjects: The kinds of thing that it is about, such as "person". Empty when unknown.
        answer: The kind of thing that its objects are, such as "place". Empty when unknown.
        many: Whether a subject may have several objects, as a country has neighbours.
        states_many: Whether a user's row set `many` itself.
        phrases: More ways to say it, which only training uses.
        near_misses: Ways to ask for something close to it, but with another answer.
        checks: Wordings that verify it, which training never uses.
        lead: How a chat model's reply leads up to the object.
        wikidata: Its Wikidata id. Empty when it has none.
        loose: Whether its names are only near synonyms, as "manager" and "supervisor" are. Rows under two of them
            are never taken for one fact.
        means: In a user's row, the built-in relation that the name stands for, or "" for none. None leaves it open.
        written_by: In a user's row, the model that wrote its phrases, near misses and lead.
    """

    name: str
    templates: tuple[Prompt, ...]
    negatives: tuple[Prompt, ...] = ()
    aliases: tuple[str, ...] = ()
    subjects: tuple[str, ...] = ()
    answer: str = ""
    many: bool = False
    states_many: bool = field(default=False, compare=False)
    phrases: Phrases = field(default=Phrases(), compare=False)
    near_misses: Phrases = field(default=Phrases(), compare=False)
    checks: tuple[Prompt, ...] = field(default=(), compare=False, kw_only=True)
    lead: str = field(default="", compare=False)
    wikidata: str = ""
    loose: bool = False
    means: str | None = None
    written_by: str = field(default="", compare=False)

    @property
    def adds_wordings(self) -> bool:
        """Whether a user's row has wordings that join ours, and replace none."""
        return bool(self.phrases.templates or self.near_misses.templates or self.lead)

    def to_dict(self) -> dict[str, Any]:
        """The row of a templates file that gives a user's relation again."""
        wordings = {"templates": self.templates, "negatives": self.negatives}
        wordings |= {"paraphrases": self.phrases.templates, "near_misses": self.near_misses.templates}
        texts = {key: list(map(str, templates)) for key, templates in wordings.items() if templates}
        reply = {"reply": f"{self.lead}{BLANK}."} if self.lead else {}
        label = {"model_written_by": self.written_by} if self.written_by else {}
        means = {} if self.means is None else {"means": self.means}
        return {"relation": self.name, **label, **texts, **reply, "many": self.many, **means}


def relation_key(name: str) -> str:
    """The form in which names are compared: "Place_of_Birth" and "placeOfBirth" give "place of birth"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    return re.sub(r"[\s_-]+", " ", spaced).strip(" .:").casefold()
