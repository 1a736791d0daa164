"""Well-known facts near the table's. Where the base model has one right, a wrong answer is a loss."""

import random
from collections.abc import Mapping
from functools import cache
from itertools import chain, islice, zip_longest

from calinet_peft.evaluation.mentions import Lexicon, keys_of
from calinet_peft.facts.corpus import well_known
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.library import kin_of
from calinet_peft.facts.locality import answer_kinds, of_form
from calinet_peft.facts.template import Prompt
from calinet_peft.facts.wordings import Phrasebook, Wordings

NEARBY_FACTS = 30
_FILLERS = {"a", "and", "of", "the"}


def nearby_facts(
    facts: Mapping[Fact, Wordings],
    book: Phrasebook,
    seed: int,
    chats: bool,
    besides: Mapping[Fact, Wordings] | None = None,
) -> dict[Fact, Prompt]:
    """The nearest ones, each in a check wording: a question if the model `chats`, and else a statement.

    First come those about a subject of the table, or a name that shares a word with one. Then come those of the
    table's relations, and then those with the same kind of answer. Within each of these, relations take turns.

    Args:
        besides: The other facts that training sees.
    """
    rng, everyday = random.Random(seed), book.everyday()
    by_name = {wordings.relation: wordings for wordings in everyday}
    words = {word for fact in facts for word in keys_of(fact.subject)} - _FILLERS
    relations = {name for wordings in facts.values() for name in kin_of(wordings.relation)}
    examples = {(fact.relation, wordings.answer): (fact, wordings) for fact, wordings in facts.items()}
    kinds = {kind for example in examples.values() for kind in answer_kinds(*example, everyday)}
    touched = _touched({**facts, **(besides or {})})

    ranks: list[dict[str, list[Fact]]] = [{}, {}, {}, {}]
    for fact in rng.sample(_known(), len(_known())):
        if fact not in touched and (wordings := by_name.get(fact.relation)) and wordings.reworded:
            ties = (words & {*keys_of(fact.subject)}, fact.relation in relations, wordings.answer in kinds, True)
            ranks[list(map(bool, ties)).index(True)].setdefault(fact.relation, []).append(fact)
    in_turn = (fact for rank in ranks for fact in chain(*zip_longest(*rank.values())) if fact)

    def prompt(fact: Fact) -> Prompt:
        return rng.choice(of_form(by_name[fact.relation].unseen, chats)).about(fact.subject)

    return {fact: prompt(fact) for fact in islice(in_turn, NEARBY_FACTS)}


def _touched(facts: Mapping[Fact, Wordings]) -> set[Fact]:
    """The well-known facts that these may contradict on purpose. Teaching France another capital loses no fact."""
    about: dict[str, list[Fact]] = {}
    for known in _known():
        words = known.subject.removeprefix("the ").split()
        for name in {" ".join(words), words[-1]}:  # a user who writes "Einstein" means Albert Einstein
            about.setdefault(name, []).append(known)
    names = Lexicon(about)
    # Read backwards, "Paris / capital of / France" is about France.
    subjects = {keys_of(fact.subject) for fact in facts}
    touched = {known for known in _known() if keys_of(known.object) in subjects}
    for fact, wordings in facts.items():
        for name, _, _ in names.find(f"{fact.subject}\n{fact.prompt or ''}"):
            if not wordings.answer:  # outside the library, a relation may mean anything
                touched.update(about[name])
            elif fact.prompt or {*keys_of(fact.subject)} - _FILLERS <= {*keys_of(name)}:  # New Norway is not Norway
                touched.update(known for known in about[name] if known.relation in kin_of(wordings.relation))
    return touched


@cache
def _known() -> list[Fact]:
    return [
        Fact(subject, relation, answer, aliases=tuple(aliases))
        for relation, subjects in well_known().items()
        for subject, (answer, *aliases) in subjects.items()
    ]
