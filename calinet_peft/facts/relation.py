"""A relation and its wordings, from the built-in library or from the user."""

import re
import unicodedata
from dataclasses import dataclass

from calinet_peft.facts.template import Prompt


@dataclass(frozen=True)
class Relation:
    """The ways to say one relation.

    Attributes:
        name: Its plain name.
        templates: Wordings that mean the relation. CKA scores the first one that the model can use.
        negatives: Wordings that ask for the same kind of object, but mean something else.
        aliases: Other names for it, its Wikidata id among them.
        subjects: The kinds of thing that it is about, such as "person". Empty when unknown.
        answer: The kind of thing that its objects are, such as "place". Empty when unknown.
    """

    name: str
    templates: tuple[Prompt, ...]
    negatives: tuple[Prompt, ...] = ()
    aliases: tuple[str, ...] = ()
    subjects: tuple[str, ...] = ()
    answer: str = ""


def relation_key(name: str) -> str:
    """The form in which names are compared: "Place_of_Birth" and "placeOfBirth" give "place of birth"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    return re.sub(r"[\s_-]+", " ", spaced).strip(" .:").casefold()
