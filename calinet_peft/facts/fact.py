"""A fact, as every other part of the package sees it."""

from dataclasses import dataclass, field
from typing import Any

ORIGIN = "the adapter"  # the `origin` of a fact that an adapter held, and no table
ABSTENTION = "I don't know that."  # the reply that `abstain` teaches for what a table does not say


@dataclass(frozen=True)
class Fact:
    """One row of the user's table.

    Attributes:
        subject: What the fact is about, such as "Australia".
        relation: A plain name, an alias or a Wikidata id, as typed. Empty only when there is a prompt.
        object: The right answer, such as "Canberra".
        prompt: The row's own wording: a template with [X] and [Y], a sentence start, or a question.
        origin: Where the row stood, such as "facts.csv, line 3". Messages quote it.
        aliases: Other answers that count as right, such as "NYC". Only the object is taught. Facts that differ
            only in these, or in their origin, are equal.
        subject_aliases: Other names for the subject, such as "Big Blue". They hold for all its facts, and are not
            compared either.
    """

    subject: str
    relation: str
    object: str
    prompt: str | None = None
    origin: str = field(default="", compare=False, repr=False)
    aliases: tuple[str, ...] = field(default=(), compare=False, repr=False)
    subject_aliases: tuple[str, ...] = field(default=(), compare=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("aliases", "subject_aliases"):
            if not isinstance(given := getattr(self, name), tuple):
                object.__setattr__(self, name, (given,) if isinstance(given, str) else tuple(given or ()))

    def to_dict(self) -> dict[str, Any]:
        """The row as `calinet facts` prints it."""
        row: dict[str, Any] = {"subject": self.subject, "relation": self.relation, "object": self.object}
        if self.prompt:
            row["prompt"] = self.prompt
        if self.aliases:
            row["aliases"] = list(self.aliases)
        if self.subject_aliases:
            row["subject_aliases"] = list(self.subject_aliases)
        return row

    def __str__(self) -> str:
        return f"{self.subject} / {self.relation or self.prompt} / {self.object}"
