"""Check the other ways of asking, in wordings that training did not see."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass

from calinet_peft.evaluation.evaluation_set import Prediction
from calinet_peft.evaluation.judge import NO_NEGATIVES, UNSTATED
from calinet_peft.evaluation.mentions import Lexicon
from calinet_peft.evaluation.replies import answers_with_room, judged
from calinet_peft.facts.derivation import Check
from calinet_peft.scoring.base import Scorer

MOST_ASKED = 24  # in each way
WRONG_OPENING = "does not start with the right yes or no"


@dataclass(frozen=True)
class WayOfAsking:
    """Of `count` prompts that ask in one `way`, how many got a `right` reply, and the others."""

    way: str
    count: int
    right: int
    misses: list[Prediction]


def sampled(checks: Sequence[Check], seed: int) -> list[Check]:
    """Those that a run asks."""
    lots = _by_way(checks).values()
    return [check for some in lots for check in random.Random(seed).sample(some, min(len(some), MOST_ASKED))]


def check_ways(scorer: Scorer, checks: Sequence[Check]) -> list[WayOfAsking]:
    """One result for each way."""
    results = []
    for way, some in _by_way(checks).items():
        said = _asked(scorer, some, f"Asking: {way}")
        misses = [each for each in said if not each.correct]
        results.append(WayOfAsking(way, len(said), len(said) - len(misses), misses))
    return results


def _by_way(checks: Sequence[Check]) -> dict[str, list[Check]]:
    by_way: dict[str, list[Check]] = {}
    for check in checks:
        by_way.setdefault(check.way, []).append(check)
    return by_way


def _asked(scorer: Scorer, checks: Sequence[Check], label: str) -> list[Prediction]:
    prompts, firsts = [check.prompt for check in checks], [check.answers[:1] for check in checks]
    answers = answers_with_room(scorer, prompts, firsts, label)
    verdicts = judged(scorer, prompts, answers, firsts, [NO_NEGATIVES] * len(checks))
    said = [
        (c, answer.text, fault or fault_in(answer.text, c)) for c, (answer, fault) in zip(checks, verdicts, strict=True)
    ]
    return [Prediction(str(check.prompt), text, fault is None, fault) for check, text, fault in said]


def fault_in(reply: str, check: Check) -> str | None:
    """What is wrong with a reply that states the check's first answer well."""
    if check.opening and not re.match(rf"\s*{check.opening}\b", reply, re.IGNORECASE):
        return WRONG_OPENING
    return None if all(any(Lexicon([answer]).find(reply)) for answer in check.answers[1:]) else UNSTATED
