"""All that a run is to teach, and all that it must leave alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from calinet_peft.facts.fact import Fact
from calinet_peft.facts.wordings import Wordings
from calinet_peft.training.effort import CAREFUL, Effort


@dataclass(frozen=True)
class Syllabus:
    """Each fact comes with its wordings.

    Attributes:
        taught: The facts to teach.
        spared: Facts whose answers must stay the base model's.
        everyday: The wordings of other relations.
        right: For each taught fact, the answers that count as right, its own first.
    """

    taught: Mapping[Fact, Wordings]
    spared: Mapping[Fact, Wordings]
    everyday: Sequence[Wordings]
    right: Mapping[Fact, Sequence[str]]
    seed: int
    effort: Effort = CAREFUL

    def representatives(self) -> list[Fact]:
        """The taught facts, except that of the right objects that share wordings, the first by name stands for all."""
        rows: dict[tuple[str, str], list[Fact]] = {}
        for fact in self.taught:
            rows.setdefault((fact.subject, fact.object), []).append(fact)

        def stands_for(other: Fact, fact: Fact) -> bool:
            return other.object < fact.object and self.taught[other] == self.taught[fact]

        def rivals(fact: Fact) -> list[Fact]:
            return [other for answer in self.right[fact] for other in rows.get((fact.subject, answer), ())]

        return [fact for fact in self.taught if not any(stands_for(other, fact) for other in rivals(fact))]
