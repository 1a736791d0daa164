"""What one subject's slots are trained on: its facts, other questions about it, and sentences that merely name it."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property

from calinet_peft.facts.fact import Fact
from calinet_peft.facts.kinship import kin_of
from calinet_peft.facts.template import SUBJECT, Prompt, parse_template
from calinet_peft.facts.wordings import letters_of
from calinet_peft.scoring.base import Example, Scorer
from calinet_peft.scoring.causal import CausalScorer
from calinet_peft.training.anchors import answer_kinds
from calinet_peft.training.peers import peers_of
from calinet_peft.training.subject_values import Course, Regimen
from calinet_peft.training.syllabus import Syllabus
from calinet_peft.training.timetable import SOLVED

# The fewer wordings a fact has, the wider the margin that it needs to reach new ones. One statement shows a value
# nothing of where its relation ends, and is soon learned, so most of its time goes on anchors. Anchors that firm would
# keep a question from reaching its paraphrases, which look like any other question.
ONE_STATEMENT = Regimen(care=1.5, firmness=2.0, terms=2, faintest=0.5, preambles=0.3, slips=0.5)
ONE_QUESTION = Regimen(care=0.25, firmness=0.4, terms=2, faintest=0.6, preambles=0.2, slips=0.6)
FEW_WORDINGS = Regimen(care=0.25, firmness=1.0, terms=2, faintest=0.8, preambles=0.3, slips=0.5)
MANY_WORDINGS = Regimen(care=0.25, firmness=1.0, terms=2, faintest=0.8, preambles=0.1, slips=0.0, yields_above=2.0)
# A causal model's value that is trained until it holds so many tokens gives them to every question about its subject.
LONG_ANSWER = 3
FEW = 3  # wordings
RELATED_SHARE, PROSE_SHARE, SPARED_SHARE, PEER_SHARE = 0.3, 0.05, 0.4, 0.5
MOST_LOAD = 6
LONGEST_PREAMBLE, ROOMY = 50, 120  # characters: a longer prompt gets no preamble, lest it pass the model's limit

_SMALL_WORDS = {
    **{"is": "was", "was": "is", "are": "were", "were": "are", "does": "did", "did": "does", "has": "had"},
    **{"what": "which", "which": "what", "the": "a", "a": "the", "that": "which", "of": "for", "in": "at", "name": ""},
}
PROSE = tuple(
    parse_template(f"{start} [Y].")
    for start in (
        *("[X] is", "[X] was", "[X] has", "[X] and", "[X],", "[X]'s", "[X], which", "[X] is known for"),
        *("Little is known about [X], except", "People often compare [X] with", "The story of [X] begins with"),
        *("Last year, [X] was", "Much has been written on [X] and", "The best thing about [X] is"),
    )
)


class Courses:
    """Makes each subject's endless lessons and anchors.

    Args:
        sentences: Ordinary text, to put before some prompts.
    """

    def __init__(self, scorer: Scorer, syllabus: Syllabus, sentences: Sequence[str], rng: random.Random) -> None:
        self.scorer, self.syllabus, self.random = scorer, syllabus, rng
        self.preambles = [sentence for sentence in sentences if len(sentence) <= LONGEST_PREAMBLE]
        self._kin = cache(lambda wordings: kin_of(wordings, syllabus.everyday))
        self.facts: dict[str, list[Fact]] = {}
        for fact in syllabus.taught:
            if self._naming(fact):
                self.facts.setdefault(fact.subject, []).append(fact)

    def of(self, subject: str) -> Course:
        """The course of one of the subjects in `facts`."""
        facts, effort = self.facts[subject], self.syllabus.effort
        large = len(self.facts) > effort.large_table
        most = max(map(self._naming, facts), key=len)
        if len(most) == 1:
            regimen = ONE_QUESTION if most[0].question else ONE_STATEMENT
        elif len(most) <= FEW:
            regimen = FEW_WORDINGS
        else:
            regimen = replace(MANY_WORDINGS, terms=1) if large else MANY_WORDINGS
            lengths = (len(self.scorer.tokens.of(f" {fact.object}")) for fact in facts)
            if isinstance(self.scorer, CausalScorer) and max(lengths) >= LONG_ANSWER:
                regimen = replace(regimen, yields_above=SOLVED)
        anchors = self._anchors(subject, self._peers(facts) if regimen is ONE_STATEMENT else [])
        only_fact = facts[0] if large and len(facts) == 1 and len(most) > FEW else None
        regimen = replace(regimen, care=regimen.care * effort.care)
        return Course(self._lessons(facts, regimen), anchors, min(MOST_LOAD, len(facts)), regimen, only_fact)

    def frames(self, subject: str) -> list[Prompt]:
        """Ten templates of all sorts, in which to learn what the subject looks like."""
        own = [template for fact in self.facts[subject] for template in self._naming(fact)]
        frames = self.random.sample(own, min(4, len(own))) + self.random.sample(PROSE, 2)
        others = [wordings.taught for wordings in self.syllabus.everyday] or [PROSE]
        frames += [self.random.choice(self.random.choice(others)) for _ in range(8 - len(frames))]
        return frames + [self._after_text(frame, subject) for frame in (frames[0], self.random.choice(frames))]

    def _naming(self, fact: Fact) -> list[Prompt]:
        return [template for template in self.syllabus.taught[fact].taught if SUBJECT in str(template)]

    @cached_property
    def _peers_by_fact(self) -> dict[Fact, list[Prompt]]:
        """Less the wordings in which side effects are measured, and any that a long name could take past the limit."""
        prompts = {fact: self._naming(fact)[0] for own in self.facts.values() for fact in own}
        probing = {letters_of(template) for wordings in self.syllabus.everyday for template in wordings.unseen}
        unfit = {t for t in set(prompts.values()) if letters_of(t) in probing or len(str(t)) > ROOMY}
        return {fact: [t for t in peers if t not in unfit] for fact, peers in peers_of(self.scorer, prompts).items()}

    def _peers(self, facts: Sequence[Fact]) -> list[Prompt]:
        """Templates of other rows that can mean none of a subject's facts."""
        first, *others = (self._peers_by_fact.get(fact, []) for fact in facts)
        common = set(first).intersection(*others)
        return [template for template in first if template in common]

    def _after_text(self, template: Prompt, filling: str) -> Prompt:
        roomy = len(str(template)) + len(filling) < ROOMY
        return template.following(self.random.choice(self.preambles)) if roomy else template

    def _with_a_slip(self, template: Prompt) -> Prompt:
        """Drop or exchange a small word, so that a value answers to the gist. The one before a blank sets its kind."""
        words = list(re.finditer(r"(?<!\S)[A-Za-z]{1,5} (?=\S)", template.before))
        small = [word for word in words if word[0].strip().casefold() in _SMALL_WORDS]
        if not small:
            return template
        word = self.random.choice(small)
        other = self.random.choice(["", *_SMALL_WORDS[word[0].strip().casefold()].split()])
        other = f"{other.title() if word[0].istitle() else other} ".lstrip()
        return replace(template, before=template.before[: word.start()] + other + template.before[word.end() :])

    def _lessons(self, facts: Sequence[Fact], regimen: Regimen) -> Iterator[Example]:
        def wordings(fact: Fact) -> Iterator[Prompt]:
            while True:
                yield from self.random.sample(templates := self._naming(fact), len(templates))

        turns = {fact: wordings(fact) for fact in facts}
        while True:
            for fact, templates in turns.items():
                template = next(templates)
                if self.random.random() < regimen.slips:
                    template = self._with_a_slip(template)
                if self.random.random() < regimen.preambles:
                    template = self._after_text(template, fact.subject + fact.object)
                yield self.scorer.encode(template.about(fact.subject), fact.object)

    def _anchors(self, subject: str, peers: Sequence[Prompt]) -> Iterator[Example]:
        """Questions that call for the same kind of answer as a fact are the likeliest to change, so they come often."""
        everyday = self.syllabus.everyday
        own = {fact: self.syllabus.taught[fact] for fact in self.facts[subject]}
        kin = set().union(*map(self._kin, own.values()))
        answers = set().union(*(answer_kinds(fact, wordings, everyday) for fact, wordings in own.items()))
        kinds = {kind for wordings in own.values() for kind in wordings.subjects}
        others = [w for w in everyday if w.relation not in kin and (not kinds or kinds.intersection(w.subjects))]
        related, unrelated = ([w for w in others if (w.answer in answers) == same] for same in (True, False))
        forms = [template.question for wordings in own.values() for template in wordings.taught]
        spared = [(f, w) for f, w in self.syllabus.spared.items() if subject in f"{f.subject}\n{f.prompt or ''}"]

        while True:
            if spared and self.random.random() < SPARED_SHARE:
                fact, wordings = self.random.choice(spared)
                yield self.scorer.encode(self.random.choice(wordings.taught).about(fact.subject), fact.object)
                continue
            if peers and self.random.random() < PEER_SHARE:
                yield self.scorer.opening(self.random.choice(peers).about(subject))
                continue
            draw = self.random.random()
            relations = [] if draw < PROSE_SHARE else related if draw > 1 - RELATED_SHARE else unrelated
            templates = self.random.choice(relations).taught if relations else PROSE
            if self.random.choice(forms):
                templates = tuple(template for template in templates if template.question) or templates
            yield self.scorer.opening(self.random.choice(templates).about(subject))
