"""What the probes' sets are read into."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from calinet_peft.facts.template import Prompt

TASKS = ("lama", "cats", "blimp", "swag", "hellaswag", "pep3k")
ALL = "all"  # the subset of a task's overall row, and of items that belong to no other
ANSWERS = "answers"  # as a vocabulary: the answers that occur in an item's subset


def task_name(written: str) -> str:
    """A name such as "PEP-3K", as TASKS would spell it."""
    return written.strip().lower().replace("-", "").replace("_", "")


@dataclass(frozen=True)
class Cloze:
    """A blank, and the word that belongs in it.

    Attributes:
        subset: Such as "trex/P103". What comes before a slash also gets a row of results.
        template: With [Y], and with [X] unless the item brought a sentence of its own.
        prompt: The template about this subject, as far as any second blank.
        later: The text after each further blank.
    """

    subset: str
    subject: str
    relation: str
    object: str
    template: str
    prompt: Prompt
    later: tuple[str, ...] = ()


class Question(NamedTuple):
    """Texts that might follow a context, which may be empty, and the index of the right one."""

    context: str
    options: tuple[str, ...]
    right: int


@dataclass(frozen=True)
class Choice:
    """It is right if all its questions are. Only the robustness items of CATs have two."""

    subset: str
    questions: tuple[Question, ...]


@dataclass(frozen=True)
class Event:
    """A sentence that is plausible, or is not."""

    subset: str
    sentence: str
    plausible: bool


Item: TypeAlias = Cloze | Choice | Event


@dataclass(frozen=True)
class ProbeSet:
    """The items that were drawn for one task. Every model is given the same.

    Attributes:
        settings: Where they came from, and how they were drawn.
        files: The local files that were read.
        vocabulary: The words that a blank's answer is ranked among, or ANSWERS. None for all of a model's tokens.
        answers: Each subset's answers, before any draw, so that a limit makes no ranking easier.
    """

    task: str
    items: Sequence[Item]
    settings: Mapping[str, object]
    files: Sequence[str] = ()
    notes: Sequence[str] = ()
    vocabulary: Sequence[str] | None = None
    answers: Mapping[str, Sequence[str]] = field(default_factory=dict)
