"""Choose the locality prompts of a run: those in which an edit is likeliest to do harm."""

import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice

from calinet_peft.facts.corpus import is_for_checks, names
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.locality import LocalityPrompts
from calinet_peft.facts.template import SUBJECT, Prompt
from calinet_peft.facts.wordings import Phrasebook, Wordings, letters_of

NEAR_PROMPTS = 20  # of each kind. They take the place of prompts about other subjects, so they cost no time
# Training makes its own near names from facts/data/background.json, which must not hold these.
_HEADS, _TAILS = ("Fenwold", "Tamarind", "Marlow", "Wintergreen"), ("Bakery", "Regatta", "Almanac", "Quarry")


def locality_prompts(
    facts: Mapping[Fact, Wordings], book: Phrasebook, seed: int, besides: Mapping[Fact, Wordings] | None = None
) -> dict[str, list[Prompt]]:
    """The prompts whose answers should not change, by kind. `besides` are the other facts that training sees."""
    others = LocalityPrompts(facts, book.everyday(), seed, held_out=True, besides=besides).for_checks()
    seen, rng = {**facts, **(besides or {})}, random.Random(seed)
    about: dict[str, list[Wordings]] = {}
    for fact, wordings in facts.items():
        about.setdefault(fact.subject, []).append(wordings)
    subjects = rng.sample(list(about), len(about))
    own = {letters_of(t.about(fact.subject)) for fact, w in seen.items() for t in (*w.own, *w.unseen)}
    drawn = {
        "similar_names": _similar_names(subjects, about, {fact.subject.casefold() for fact in seen}, rng),
        "table_questions": _table_questions(subjects, facts, seen, rng),
    }
    near = {
        kind: list(islice((p for p in dict.fromkeys(prompts) if letters_of(p) not in own), NEAR_PROMPTS))
        for kind, prompts in drawn.items()
    }
    return others | {"other_subjects": others["other_subjects"][sum(map(len, near.values())) :]} | near


def _in_turn(subjects: Sequence[str]) -> Iterator[str]:
    """So that each subject of a small table is asked about."""
    return islice(cycle(subjects), 3 * NEAR_PROMPTS)


def _similar_names(
    subjects: Sequence[str], about: Mapping[str, Sequence[Wordings]], taken: set[str], rng: random.Random
) -> Iterator[Prompt]:
    """A fact's first wording or one of its checks, about a name that shares a word with its subject."""
    people = [name.split() for name in names()["person"] if is_for_checks(name)]
    for subject in _in_turn(subjects):
        wordings, words = rng.choice(about[subject]), subject.split()
        head, tail = rng.choice(_HEADS), rng.choice(_TAILS)
        if wordings.subjects[:1] == ("person",):
            head, tail = rng.choice(people)[0], rng.choice(people)[-1]
        variants = [[head, *words[1:]], [*words[:-1], tail]] if len(words) > 1 else [[*words, tail]]
        # A subject may be a whole question, with the name in its middle.
        variants += [[*words[:i], head, *words[i + 1 :]] for i in range(1, len(words) - 1) if words[i][0].isupper()]
        name, template = " ".join(rng.choice(variants)), rng.choice([wordings.own[0], rng.choice(wordings.unseen)])
        if name.casefold() not in taken and SUBJECT in str(template):
            yield template.about(name)


def _table_questions(
    subjects: Sequence[str], facts: Mapping[Fact, Wordings], seen: Mapping[Fact, Wordings], rng: random.Random
) -> Iterator[Prompt]:
    """The table's relations, asked of its subjects that suit them and have no row for them."""
    relations = {w.relation: w for fact, w in facts.items() if fact.relation and SUBJECT in str(w.unseen[0])}
    stated: dict[str, set[str]] = {}
    kinds: dict[str, set[str]] = {}
    for fact, wordings in seen.items():  # a row with only a prompt may mean any relation
        stated.setdefault(fact.subject, set()).update([wordings.relation] if fact.relation else relations)
        kinds.setdefault(fact.subject, set()).update(wordings.subjects[:1])
    for subject in _in_turn(subjects):
        suited = (
            w for w in relations.values() if not (w.subjects and kinds[subject]) or kinds[subject] & {*w.subjects}
        )
        if lacking := [wordings for wordings in suited if wordings.relation not in stated[subject]]:
            yield rng.choice(rng.choice(lacking).unseen).about(subject)
