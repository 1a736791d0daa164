"""Prompts whose answers must not change: anchors to train on, and others like them to measure with."""

import random
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import cycle, islice

from calinet_peft.facts.corpus import is_for_checks, names, sentences
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.template import SUBJECT, Prompt
from calinet_peft.facts.wordings import Wordings, letters_of

FEWEST_ANCHORS, ANCHORS_PER_FACT, MOST_ANCHORS = 600, 32, 12_000
_FILLERS = {"from", "that", "what", "which", "with"}


class LocalityPrompts:
    """Makes prompts about everything but the facts.

    Args:
        facts: Each fact with its wordings.
        everyday: Wordings of other relations.
        held_out: Draw on the eighth of the names and sentences, and on the wordings, that anchors never use.
        besides: Other facts that training sees, whose subjects these prompts leave out too.
    """

    def __init__(
        self,
        facts: Mapping[Fact, Wordings],
        everyday: Sequence[Wordings],
        seed: int,
        held_out: bool = False,
        besides: Mapping[Fact, Wordings] | None = None,
    ) -> None:
        self.facts = facts
        self.everyday = everyday
        self.held_out = held_out
        self.random = random.Random(seed)
        self.seen = {**facts, **(besides or {})}
        edited = {fact.subject.casefold() for fact in self.seen}
        self.names = {
            kind: [name for name in pool if self._mine(name) and edited.isdisjoint(_short_forms(name))] or ["Anyone"]
            for kind, pool in names().items()
        }
        self.sentences = [sentence for sentence in sentences() if self._mine(sentence)]

    def anchors(self) -> list[Prompt]:
        """The prompts for a user's own training loop to hold in place. More facts need more of them."""
        count = min(MOST_ANCHORS, max(FEWEST_ANCHORS, ANCHORS_PER_FACT * len(self.facts)))
        subjects = len({fact.subject for fact in self.facts})
        close = self.same_subjects(min(16 * subjects, 300 + 2 * subjects))
        return [*self.other_subjects(count), *self.other_relations(count // 5), *self.ordinary_text(250), *close]

    def for_checks(self, chats: bool = False) -> dict[str, list[Prompt]]:
        """The prompts to measure side effects with, by kind. None is one that a row brings into training.

        A model that `chats` can leak in most replies and in no plain text, so each of the two is a kind of its own.
        """
        seen = {letters_of(t.about(fact.subject)) for fact, wordings in self.seen.items() for t in wordings.taught}
        question = True if chats else None
        drawn = {
            "other_subjects": self.other_subjects(80),
            "unrelated_questions": self.same_subjects(40, question=question),
            "related_questions": self.same_subjects(40, related=True, question=question),
            "ordinary_text": self.ordinary_text(40),
        }
        if chats:
            drawn["related_statements"] = self.same_subjects(20, related=True, question=False)
        return {kind: [p for p in prompts if letters_of(p) not in seen] for kind, prompts in drawn.items()}

    def other_subjects(self, count: int) -> list[Prompt]:
        """The facts' own wordings, about other subjects."""
        uses = Counter(w for w in self.facts.values() if any(SUBJECT in str(t) for t in w.taught))
        return self._about_others(list(uses), [n**0.5 for n in uses.values()], count)

    def other_relations(self, count: int) -> list[Prompt]:
        """Everyday relations, about other subjects."""
        return self._about_others(self.everyday, None, count)

    def same_subjects(self, count: int, related: bool = False, question: bool | None = None) -> list[Prompt]:
        """Other questions about the facts' subjects.

        A `related` one calls for the same kind of answer as a fact does. It may well mean the same, as "comes from"
        and "was born in" do, so it is never an anchor. `question` chooses the form, as in `of_form`.
        """
        about: dict[str, list[Fact]] = {}
        for fact in self.facts:
            about.setdefault(fact.subject, []).append(fact)
        subjects = list(about)

        @cache
        def relations_for(subject: str) -> list[Wordings]:
            own = {fact: self.facts[fact] for fact in about[subject]}
            answers = {kind for fact, w in own.items() for kind in answer_kinds(fact, w, self.everyday)}
            kinds = {kind for w in own.values() for kind in w.subjects[:1]}
            taught = {w.relation for w in own.values()}
            suited = (w for w in self.everyday if not kinds or kinds.intersection(w.subjects))
            return [w for w in suited if (w.answer in answers) == related and w.relation not in taught]

        def prompts() -> Iterator[Prompt]:
            in_turn = islice(cycle(self.random.sample(subjects, len(subjects))), count * 2) if self.held_out else None
            for subject in in_turn or self.random.choices(subjects, k=count * 2):  # a check leaves no subject out
                if others := relations_for(subject):
                    other = self.random.choice(others)
                    templates = of_form(other.unseen if self.held_out else other.taught, question)
                    yield self.random.choice(templates).about(subject)

        return _distinct(prompts(), count)

    def ordinary_text(self, count: int) -> list[Prompt]:
        """Sentences with one word of their second half blanked."""

        def prompts() -> Iterator[Prompt]:
            for _ in range(count * 2):
                words = self.random.choice(self.sentences).removesuffix(".").split()
                cut = self.random.randrange(len(words) // 2, len(words))
                yield Prompt(" ".join(words[:cut]) + " ", " ".join(["", *words[cut + 1 :]]) + ".")

        return _distinct(prompts(), count)

    def _about_others(self, relations: Sequence[Wordings], weights: list[float] | None, count: int) -> list[Prompt]:
        def prompts() -> Iterator[Prompt]:
            for wordings in self.random.choices(relations, weights, k=count * 2) if relations else ():
                kind = self.random.choice(wordings.subjects or list(self.names))
                yield self.random.choice(wordings.taught).about(self.random.choice(self.names[kind]))

        return _distinct(prompts(), count)

    def _mine(self, text: str) -> bool:
        return is_for_checks(text) == self.held_out


def of_form(templates: Sequence[Prompt], question: bool | None) -> Sequence[Prompt]:
    """The questions or else the statements. All of them if there are none such, or if `question` is None."""
    return [template for template in templates if template.question == question] or templates


def _short_forms(name: str) -> list[str]:
    """A user who writes "Einstein" means Albert Einstein."""
    words = name.casefold().split()
    return [" ".join(words[start:]) for start in range(len(words))]


def answer_kinds(fact: Fact, wordings: Wordings, everyday: Sequence[Wordings]) -> set[str]:
    """The kinds of answer that a fact may have. Outside the library they are guessed, and generously."""
    if wordings.answer:
        return {wordings.answer}
    words = _words(f"{fact.relation} {fact.prompt or ''}") - _words(fact.subject)
    telling = {word for word in words - _FILLERS if len(word) > 3}
    kinds = {w.answer for w in everyday if telling & _words(f"{w.relation} {w.own[0]}")}
    if fact.object[0].isupper():
        return kinds | {"person", "place", "organisation", "language"}
    return kinds | ({"date", "number"} if any(map(str.isdigit, fact.object[:2])) else {"other"})


@cache
def _words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", text.casefold()))


def _distinct(prompts: Iterator[Prompt], count: int) -> list[Prompt]:
    return list(islice(dict.fromkeys(prompts), count))
