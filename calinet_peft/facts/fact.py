"""A fact, as every other part of the package sees it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Fact:
    """One row of the user's table.

    Attributes:
        subject: What the fact is about, such as "Australia".
        relation: A plain name, an alias or a Wikidata id, as typed. Empty only when there is a prompt.
        object: The right answer, such as "Canberra".
        prompt: The row's own wording: a template with [X] and [Y], a sentence start, or a question.
        origin: Where the row stood, such as "facts.csv, line 3". Messages quote it.
    """

    subject: str
    relation: str
    object: str
    prompt: str | None = None
    origin: str = field(default="", compare=False, repr=False)

    def to_dict(self) -> dict[str, str]:
        """The row as `calinet facts` prints it."""
        row = {"subject": self.subject, "relation": self.relation, "object": self.object}
        return row | {"prompt": self.prompt} if self.prompt else row

    def __str__(self) -> str:
        return f"{self.subject} / {self.relation or self.prompt} / {self.object}"
