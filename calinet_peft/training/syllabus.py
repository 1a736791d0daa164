"""All that a run is to teach, and all that it must leave alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from calinet_peft.facts.fact import Fact
from calinet_peft.facts.wordings import Wordings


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
