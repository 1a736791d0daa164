"""Subjects that are spelt differently, and that a model's tokenizer cannot tell apart: "Peru" and "Perú" in some."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import combinations

from calinet_peft.errors import CaliNetError, listed
from calinet_peft.facts.fact import ORIGIN, Fact
from calinet_peft.facts.revision import Topic, topics_of
from calinet_peft.facts.template import template_of_row
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.scoring.tokens import Tokens


def twin_conflicts(facts: Sequence[Fact], book: Phrasebook, tokens: Tokens) -> Iterator[tuple[Fact, Fact]]:
    """Each pair of rows that ask the model the same thing by two spellings, and want different answers."""
    read = cache(lambda text: tuple(tokens.of(f" {text}")))
    spellings: dict[tuple[int, ...], dict[str, None]] = {}
    for fact in facts:
        spellings.setdefault(read(fact.subject), {})[fact.subject] = None

    def as_read(fact: Fact) -> Fact:
        prompt = str(template_of_row(fact.prompt, fact.subject)) if fact.prompt else None
        return replace(fact, subject=next(iter(spellings[read(fact.subject)])), prompt=prompt)

    def accepts(one: Fact, other: Fact) -> bool:
        return read(other.object) in map(read, (one.object, *one.aliases))

    twins = {fact: as_read(fact) for fact in facts if len(spellings[read(fact.subject)]) > 1}
    topics, groups = topics_of(twins.values(), book), dict[Topic, list[Fact]]()
    for fact, twin in twins.items():
        if not topics[twin].many:
            groups.setdefault(topics[twin], []).append(fact)
    for rows in groups.values():
        for one, other in combinations(rows, 2):
            if one.subject != other.subject and not accepts(one, other) and not accepts(other, one):
                yield one, other


def check_twins(facts: Sequence[Fact], keep: Sequence[Fact], book: Phrasebook, tokens: Tokens) -> None:
    """Refuse facts to teach that conflict through their subjects' tokens with each other, or with facts to keep."""
    taught = set(facts)
    pairs = [pair for pair in twin_conflicts([*facts, *keep], book, tokens) if pair[0] in taught]
    if pairs:
        held = any(fact.origin == ORIGIN for pair in pairs for fact in pair)
        raise CaliNetError(
            f"{_described(pairs)} Remove a row of each pair, add a word that tells the two subjects apart, or choose "
            f"a model whose tokenizer does.{' To remove a row of the adapter, name it in --withdraw.' * held}"
        )


def notes_on_twins(facts: Sequence[Fact], book: Phrasebook, tokens: Tokens) -> list[str]:
    """For a measurement, which reports conflicts and does not refuse them."""
    pairs = list(twin_conflicts(facts, book, tokens))
    return [_described(pairs)] if pairs else []


def _described(pairs: Sequence[tuple[Fact, Fact]]) -> str:
    def row(fact: Fact) -> str:
        return f"{fact} ({fact.origin})" if fact.origin else str(fact)

    rows = listed([f"{row(one)} against {row(other)}" for one, other in pairs])
    return f"These rows conflict, because the model's tokenizer cannot tell their subjects apart: {rows}."
