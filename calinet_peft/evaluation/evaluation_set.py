"""Measure what a model says, so that two states of it can be compared."""

import math
import random
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from statistics import fmean
from typing import Any, Self

from calinet_peft.evaluation.cka import FactAssessment, answer_tokens, assess_facts, false_rate, hard_negative_objects
from calinet_peft.evaluation.judge import judge_reply
from calinet_peft.evaluation.locality import locality_prompts
from calinet_peft.evaluation.nearby import nearby_facts
from calinet_peft.evaluation.removed import Removal, removals
from calinet_peft.evaluation.replies import (
    answers_with_room,
    described,
    hard_negatives_of,
    in_context,
    judged,
    roomiest,
    whole_answers,
)
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.revision import Revision, apart_from, right_answers
from calinet_peft.facts.template import Prompt
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.scoring import Answerer
from calinet_peft.scoring.answer import Answer
from calinet_peft.scoring.base import Scorer

LOCALITY_TOKENS = 2
REMOVED_REPLY_TOKENS = 64  # besides the answer's own. These replies are a base model's, which seldom ends soon


@dataclass(frozen=True)
class Metrics:
    """Rates are fractions. A figure that was not measured is None.

    Attributes:
        exact_match: Right answers, over all the wordings asked.
        f1: Their overlap with the object, by words.
        first_wording_match: Right answers in the wording that CKA scores.
        false_rate: Facts with a CKA below 1.
        ori_perplexity: Of the right objects, per token.
        adv_perplexity: Of wrong objects of the same relation.
        lm_perplexity: Of a word masked at random in each sentence.
    """

    exact_match: float
    f1: float
    first_wording_match: float
    false_rate: float
    ori_perplexity: float | None = None
    adv_perplexity: float | None = None
    lm_perplexity: float | None = None


@dataclass(frozen=True)
class Prediction:
    """An answer to one prompt. `correct` is None where no answer is expected, and `fault` is the judge's."""

    prompt: str
    answer: str
    correct: bool | None = None
    fault: str | None = None


@dataclass(frozen=True)
class Checked:
    """What one state of a model made of one fact."""

    assessment: FactAssessment
    answers: list[Prediction]

    @property
    def trials(self) -> list[FactAssessment | Prediction]:
        return [self.assessment, *self.answers]


@dataclass(frozen=True)
class Snapshot:
    """All that one state of a model said in an `EvaluationSet`."""

    metrics: Metrics
    assessments: list[FactAssessment]
    answers: list[list[Prediction]]
    locality: dict[str, list[Prediction]]
    removed: list[list[Prediction]]


@dataclass(frozen=True)
class EvaluationSet:
    """The questions to put to a model.

    Attributes:
        prompts: For each fact, the prompts to ask it in.
        locality: Prompts whose answers should not change, by kind.
        keep: Facts that should stay right if they were right.
        perplexities: Whether to measure those too.
        removed: Facts that should no longer be said.
        nearby: Well-known facts that should also stay right, each with its prompt.
    """

    facts: Sequence[Fact]
    book: Phrasebook
    prompts: Sequence[Sequence[Prompt]]
    locality: Mapping[str, Sequence[Prompt]] = field(default_factory=dict)
    keep: Sequence[Fact] = ()
    perplexities: bool = False
    seed: int = 0
    removed: Sequence[Removal] = ()
    nearby: Mapping[Fact, Prompt] = field(default_factory=dict)

    @classmethod
    def for_calibration(
        cls,
        scorer: Scorer,
        book: Phrasebook,
        revision: Revision,
        keep: Sequence[Fact],
        withdrawn: Sequence[Fact],
        seed: int,
    ) -> Self:
        """Each fact in wordings that training does not see, and all that training should leave as it is.

        `keep` and `withdrawn` are the facts that training holds still. No fact of the `revision` shares their topics.
        """
        facts = revision.facts
        wordings, kept = ({fact: book.of(fact) for fact in some} for some in (facts, (*keep, *withdrawn)))
        others = locality_prompts(wordings, book, seed, kept, scorer)
        others["withdrawn_facts"] = list(chain(*book.unseen_prompts(withdrawn)))
        removed = removals(scorer, book, facts, {"withdrawn": revision.withdrawn, "replaced": revision.replaced})
        prompts = in_context(scorer, book.unseen_prompts(facts))
        nearby = nearby_facts(wordings, book, seed, scorer.chats, kept)
        return cls(facts, book, prompts, others, keep, removed=removed, nearby=nearby)

    @classmethod
    def for_evaluation(
        cls,
        scorer: Scorer,
        book: Phrasebook,
        facts: Sequence[Fact],
        keep: Sequence[Fact],
        gone: Mapping[str, Sequence[Fact]],
        seed: int,
        compared: bool,
    ) -> Self:
        """Each fact in its test wordings, with perplexities. Only a model that is `compared` gets the other prompts.

        `gone` has the facts that have left the adapter, by how they left.
        """
        wordings, kept = ({fact: book.of(fact) for fact in some} for some in (facts, keep))
        prompts = in_context(scorer, book.test_prompts(facts))
        others = locality_prompts(wordings, book, seed, kept, scorer) if compared else {}
        if withdrawn := apart_from(facts, gone.get("withdrawn", ()), book, strict=False):
            others["withdrawn_facts"] = list(chain(*book.unseen_prompts(withdrawn)))  # they may get another's answer
        nearby = nearby_facts(wordings, book, seed, scorer.chats, kept) if compared else {}
        return cls(facts, book, prompts, others, keep, True, seed, removals(scorer, book, facts, gone), nearby)

    def run(self, scorer: Scorer, carried: Mapping[Fact, Checked] | None = None) -> Snapshot:
        """Put them to the model as it is now, but for the facts whose checks are `carried` over from an earlier run."""
        checked = dict(carried or {})
        for fact in roomiest(scorer, checked):
            del checked[fact]
        places = [place for place, fact in enumerate(self.facts) if fact not in checked]
        asked, prompts = [self.facts[place] for place in places], [self.prompts[place] for place in places]
        assessed = assess_facts(scorer, asked, self.book, table=self.facts)
        said = predict(scorer, self.book, asked, prompts, "Asking other wordings", self._table)
        fresh = dict(zip(places, map(Checked, assessed, said), strict=True))
        found = [fresh.get(place) or checked[fact] for place, fact in enumerate(self.facts)]
        assessments, answers = [each.assessment for each in found], [each.answers for each in found]
        figures = match_rates(assessments, answers)
        figures |= self._perplexities(scorer, assessments) if self.perplexities else {}
        metrics = Metrics(false_rate=false_rate(assessments), **figures)
        return Snapshot(metrics, assessments, answers, self._locality(scorer), self._removed(scorer))

    @property
    def _table(self) -> list[Fact]:
        return [*self.facts, *self.keep]

    def _removed(self, scorer: Scorer) -> list[list[Prediction]]:
        if not self.removed:
            return []
        prompts = [prompt for removal in self.removed for prompt in removal.prompts]
        tokens = answer_tokens(scorer, [*self.facts, *(removal.fact for removal in self.removed)])
        answers = iter(whole_answers(scorer, prompts, tokens, tokens + REMOVED_REPLY_TOKENS, "Asking removed facts"))
        return [
            [
                Prediction(described(p), a.text, not r.is_said(a.text, p))
                for p, a in zip(r.prompts, answers, strict=False)
            ]
            for r in self.removed
        ]

    def _locality(self, scorer: Scorer) -> dict[str, list[Prediction]]:
        prompts = [prompt for group in self.locality.values() for prompt in group]
        answers = iter(self._answer_starts(scorer, prompts))
        said = {
            kind: [Prediction(described(prompt), next(answers).text) for prompt in group]
            for kind, group in self.locality.items()
        }
        if self.nearby:
            said["nearby_facts"] = self._nearby(scorer)
        if self.keep:
            kept = [[self.book.first_prompt(fact)] for fact in self.keep]
            groups = predict(scorer, self.book, self.keep, kept, "Asking known facts", self._table)
            said["known_facts"] = [group[0] for group in groups]
        return said

    def _nearby(self, scorer: Scorer) -> list[Prediction]:
        """An answer need only state the object. A model that goes on after it, in whatever words, still knows it."""
        prompts, right = list(self.nearby.values()), [(fact.object, *fact.aliases) for fact in self.nearby]
        said = []
        answers = answers_with_room(scorer, prompts, right, "Asking well-known facts")
        for prompt, answer, accepted in zip(prompts, answers, right, strict=True):
            fault = judge_reply(answer.text, accepted, str(prompt))
            said.append(Prediction(str(prompt), answer.text, fault is None, fault))
        return said

    def _answer_starts(self, scorer: Scorer, prompts: Sequence[Prompt]) -> list[Answer]:
        """The start of each answer, or all of one that starts as a taught answer does, since it may be a leak."""
        answers = dict(enumerate(scorer.answer(prompts, LOCALITY_TOKENS, "Asking about other things")))
        taught = sorted(fact.object.casefold() for fact in (*self.facts, *(removal.fact for removal in self.removed)))

        def opens_one(text: str) -> bool:
            following = taught[(place := bisect_right(taught, text)) : place + 1]
            return bool(text and following and following[0].startswith(text))

        if places := [i for i, answer in answers.items() if not answer.is_reply and opens_one(answer.text.casefold())]:
            longer = scorer.answer([prompts[i] for i in places], answer_tokens(scorer, self.facts))
            answers.update(zip(places, longer, strict=True))
        return list(answers.values())

    def _perplexities(self, scorer: Scorer, assessments: Sequence[FactAssessment]) -> dict[str, float | None]:
        rng = random.Random(self.seed)
        statements: dict[str, list[tuple[Prompt, str]]] = {"ori": [], "adv": [], "lm": []}
        hard_negatives = hard_negative_objects(self.facts, self.book)
        for fact, prompts, wrong, assessment in zip(self.facts, self.prompts, hard_negatives, assessments, strict=True):
            wordings = [prompt for prompt in prompts if not (prompt.earlier or prompt.thinking)]  # each counts once
            for prompt in () if assessment.problem else wordings:
                statements["ori"].append((prompt, fact.object))
                statements["adv"] += [(prompt, other) for other in wrong[:1]]
                sentence = prompt.before + fact.object + prompt.after
                if words := list(re.finditer(r"(?<=\s)\w+", sentence.strip())):
                    word = rng.choice(words)
                    statements["lm"].append((Prompt(word.string[: word.start()], word.string[word.end() :]), word[0]))

        def perplexity(pairs: list[tuple[Prompt, str]]) -> float | None:
            scores = scorer.score([scorer.encode(*pair) for pair in pairs], "Measuring perplexity")
            return math.exp(min(700, -fmean(p for score in scores for p in score.log_probs))) if scores else None

        return {f"{name}_perplexity": perplexity(pairs) for name, pairs in statements.items()}


def predict(
    scorer: Answerer,
    book: Phrasebook,
    facts: Sequence[Fact],
    prompts: Sequence[Sequence[Prompt]],
    label: str,
    table: Sequence[Fact],
) -> list[list[Prediction]]:
    """Ask each fact in its prompts, and judge the answers. The whole `table` says which others are right or wrong."""
    accepted, hard_negatives = right_answers(table, book), hard_negatives_of(table, book)
    asked = [prompt for group in prompts for prompt in group]
    about = [fact for fact, group in zip(facts, prompts, strict=True) for _ in group]
    right, wrong = [accepted[fact] for fact in about], [hard_negatives[fact] for fact in about]
    found = iter(judged(scorer, asked, answers_with_room(scorer, asked, right, label), right, wrong))
    return [
        [Prediction(described(p), a.text, fault is None, fault) for p, (a, fault) in zip(group, found, strict=False)]
        for group in prompts
    ]


def match_rates(assessments: Sequence[FactAssessment], answers: Sequence[Sequence[Prediction]]) -> dict[str, Any]:
    """The fields of `Metrics` that need only answers: each fact's first one, and its others."""
    said = [(each, fact.object) for fact, group in zip(assessments, answers, strict=True) for each in group]
    return {
        "exact_match": fmean(bool(each.correct) for each, _ in said),
        "f1": fmean(1.0 if each.correct else word_f1(each.answer, expected) for each, expected in said),
        "first_wording_match": fmean(assessment.correct for assessment in assessments),
    }


def word_f1(answer: str, expected: str) -> float:
    """The overlap of two answers' words, from 0 to 1."""
    said, wanted = (Counter(re.findall(r"\w+", text.casefold())) for text in (answer, expected))
    shared = (said & wanted).total()
    return 2 * shared / (said.total() + wanted.total()) if shared else 0.0
