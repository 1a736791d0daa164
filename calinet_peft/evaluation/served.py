"""Measure a served model by its answers alone. CKA and perplexities need probabilities, which a server keeps."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from calinet_peft.evaluation.cka import FactAssessment
from calinet_peft.evaluation.evaluation_set import Metrics, Prediction, Snapshot, word_f1
from calinet_peft.evaluation.replies import answers_with_room, described, hard_negatives_of, in_context, judged
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.revision import right_answers
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.scoring.server import Server


@dataclass(frozen=True)
class ServedMetrics(Metrics):
    """Without CKA there is no false rate."""

    false_rate: None = None  # type: ignore[assignment]


def examine(server: Server, facts: Sequence[Fact], book: Phrasebook) -> Snapshot:
    """Ask each fact in its first wording and in its test wordings, as a loaded model is asked."""
    tests = in_context(server, book.test_prompts(facts))
    groups = [[book.first_prompt(fact), *group] for fact, group in zip(facts, tests, strict=True)]
    accepted, hard_negatives = right_answers(facts, book), hard_negatives_of(facts, book)
    prompts = [prompt for group in groups for prompt in group]
    about = [fact for fact, group in zip(facts, groups, strict=True) for _ in group]
    right = [accepted[fact] for fact in about]
    answers = answers_with_room(server, prompts, right, "Asking the server")
    found = iter(judged(server, prompts, answers, right, [hard_negatives[fact] for fact in about]))

    assessments, tested, overlaps = [], [], []
    for fact, group in zip(facts, groups, strict=True):
        first, *others = (
            Prediction(described(prompt), answer.text, fault is None, fault)
            for prompt, (answer, fault) in zip(group, found, strict=False)
        )
        row = (fact.subject, fact.relation, fact.object, first.prompt, book.of(fact).source)
        assessments.append(FactAssessment(*row, None, None, first.answer, first.fault is None, fault=first.fault))
        tested.append(others)
        overlaps += [1.0 if said.correct else word_f1(said.answer, fact.object) for said in others]
    metrics = ServedMetrics(
        exact_match=fmean(bool(said.correct) for others in tested for said in others),
        f1=fmean(overlaps),
        first_wording_match=fmean(assessment.correct for assessment in assessments),
    )
    return Snapshot(metrics, assessments, tested, {}, [])
