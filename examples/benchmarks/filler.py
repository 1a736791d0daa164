"""More facts for a table, to show whether its size harms the ones that are asked."""

import random
import re
from collections.abc import Sequence

from cases import Case

from calinet_peft import Fact
from calinet_peft.facts.corpus import names
from calinet_peft.facts.library import find_relation

ONSETS = ("b", "br", "c", "d", "dr", "f", "g", "h", "j", "k", "l", "m", "n", "p", "r", "s", "st", "t", "v", "w", "z")
VOWELS = ("a", "e", "i", "o", "u", "ai", "ou")
ENDINGS = ("l", "m", "n", "nd", "r", "rk", "s", "th", "x")
POOLS = {"place": "city", "person": "person", "organisation": "organisation"}  # by a relation's kind of answer


def filler(facts: Sequence[Fact], cases: Sequence[Case], count: int, seed: int) -> list[Fact]:
    """Each invented subject has the relations of one of the table's, with other objects.

    No case and no fact mentions any of the new names, so every case keeps its right answer.
    """
    rng, found = random.Random(seed), list[Fact]()
    texts = (text for case in cases for text in (case.text, case.system, *case.history, *case.answers))
    used = "\n".join([*texts, *(f"{fact.subject}\n{fact.object}" for fact in facts)]).casefold()
    pools = {kind: [name for name in pool if name.casefold() not in used] for kind, pool in names().items()}
    subjects = list(dict.fromkeys(fact.subject for fact in facts))

    def other_object(fact: Fact) -> str:
        if re.search(r"\d", fact.object):
            drawn = re.sub(r"\d", lambda _: str(rng.randint(1, 9)), fact.object)
            if drawn.casefold() not in used:
                return drawn
        relation = find_relation(fact.relation)
        return rng.choice(pools[POOLS.get(relation.answer if relation else "", "concept")])

    while len(found) < count:
        model = rng.choice(subjects)
        name = " ".join(_word(rng) for _ in model.split())
        if name.casefold() not in used and all(name != fact.subject for fact in found):
            found += [Fact(name, fact.relation, other_object(fact)) for fact in facts if fact.subject == model]
    return found[:count]


def _word(rng: random.Random) -> str:
    return "".join(rng.choice(part) for part in (ONSETS, VOWELS, ONSETS, VOWELS, ENDINGS)).capitalize()
