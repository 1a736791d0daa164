"""Measure a served model by its answers alone. CKA and perplexities need probabilities, which a server keeps."""

from collections.abc import Sequence
from dataclasses import dataclass

from calinet_peft.evaluation.cka import FactAssessment
from calinet_peft.evaluation.evaluation_set import Metrics, Snapshot, match_rates, predict
from calinet_peft.evaluation.replies import in_context
from calinet_peft.facts.fact import Fact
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
    answers, assessments = predict(server, book, facts, groups, "Asking the server", facts), []
    for fact, (first, *_) in zip(facts, answers, strict=True):
        row = (fact.subject, fact.relation, fact.object, first.prompt, book.of(fact).source)
        assessments.append(FactAssessment(*row, None, None, first.answer, first.fault is None, fault=first.fault))
    tested = [group[1:] for group in answers]
    return Snapshot(ServedMetrics(**match_rates(assessments, tested)), assessments, tested, {}, [])
