"""Mark a model's answers."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from calinet_peft import Fact
from calinet_peft.evaluation.cka import answer_tokens
from calinet_peft.facts.template import Prompt, template_of_row
from calinet_peft.scoring.base import Scorer


@dataclass(frozen=True)
class Marks:
    """What one state of a model scored, by column.

    Attributes:
        rates: Fractions that need no other model.
        answers: What it said where an edit should change nothing.
    """

    rates: Mapping[str, float]
    answers: Mapping[str, Sequence[object]] = field(default_factory=dict)

    def against(self, base: "Marks") -> dict[str, float]:
        """The rates, and the share of each kind of answer that is the base model's."""
        return dict(self.rates) | {
            name: fmean(ours == theirs for ours, theirs in zip(answers, base.answers[name], strict=True))
            for name, answers in self.answers.items()
        }


def own_prompt(fact: Fact) -> Prompt:
    """The prompt that a fact carries."""
    return template_of_row(str(fact.prompt), fact.subject).about(fact.subject)


def said(scorer: Scorer, asked: Sequence[tuple[Prompt, Fact]]) -> list[bool]:
    """Whether each freely decoded answer starts with the fact's object, as whole words, or a chat reply states it."""
    by_length = defaultdict(list)
    for i, (_, fact) in enumerate(asked):
        by_length[answer_tokens(scorer, [fact])].append(i)
    marks = {}
    for length, group in by_length.items():
        for i, answer in zip(group, scorer.answer([asked[i][0] for i in group], length), strict=True):
            expected = asked[i][1].object
            start = r"\s*" + " *".join(map(re.escape, "".join(expected.split()))) + r"(?!\w)"
            marks[i] = scorer.says(answer, expected) if answer.is_reply else bool(re.match(start, answer.decoded))
    return [marks[i] for i in range(len(asked))]
