"""What training teaches: each fact in each of its wordings."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import takewhile

from calinet_peft.facts.fact import Fact
from calinet_peft.facts.template import SUBJECT, Prompt
from calinet_peft.facts.wordings import Wordings
from calinet_peft.scoring.base import Example, Scorer


@dataclass(frozen=True)
class Lesson:
    """An example of an answer.

    Attributes:
        topic: Lessons of one topic are wordings of the same thing.
        subject: Where the subject's last token stands in the input; or the object's, when the subject is blanked.
    """

    example: Example
    topic: int
    subject: int


def make_lessons(scorer: Scorer, facts: Mapping[Fact, Wordings], mask_subject: bool) -> list[Lesson]:
    """Blank the object in every taught wording, and with `mask_subject` the subject too."""
    topics: dict[tuple[Fact, str], int] = {}
    lessons = []
    spelled = cache(lambda name: [scorer.tokens.of(name), scorer.tokens.of(f" {name}")])
    for fact, wordings in facts.items():
        cases = [(template.about(fact.subject), fact.object) for template in wordings.taught]
        if mask_subject and not scorer.tokens.unspellable(fact.subject):
            reversed_prompts = filter(None, (_subject_blanked(template, fact.object) for template in wordings.taught))
            cases += [(prompt, fact.subject) for prompt in reversed_prompts if scorer.supports(prompt)]
        for prompt, answer in cases:
            topic = topics.setdefault((fact, answer), len(topics))
            example = scorer.encode(prompt, answer)
            given = fact.subject if answer == fact.object else fact.object
            lessons.append(Lesson(example, topic, _end_of(spelled(given), example.input_ids)))
    return lessons


def _end_of(spellings: list[list[int]], ids: list[int]) -> int:
    """The first place where most of a name ends. Its outer tokens vary with the text around it."""

    def matched(end: int) -> int:
        return max(sum(takewhile(bool, map(int.__eq__, ids[end::-1], spelling[::-1]))) for spelling in spellings)

    return max(range(len(ids)), key=matched)


def _subject_blanked(template: Prompt, answer: str) -> Prompt | None:
    if template.question or str(template).count(SUBJECT) != 1:
        return None
    if SUBJECT in template.before:
        before, _, between = template.before.partition(SUBJECT)
        return Prompt(before, between + answer + template.after)
    between, _, after = template.after.partition(SUBJECT)
    return Prompt(template.before + answer + between, after)
