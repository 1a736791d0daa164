"""What a writer gave, and what the checks dropped."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from calinet_peft.facts.fact import Fact
from calinet_peft.facts.readers.reading import as_rows
from calinet_peft.storage import PathLike, write_json, write_text


@dataclass(frozen=True)
class Dropped:
    """A line that failed a check. `origin` is its relation, or the place of its source sentence."""

    origin: str
    text: str
    reason: str

    def __str__(self) -> str:
        return f"{self.origin}: Dropped {self.text[:200]!r}, because {self.reason}."


@dataclass(frozen=True)
class WrittenTemplates:
    """The result of `write_templates`.

    Attributes:
        templates: The rows of a templates file, the user's own included. They can be given as `templates`.
        written: The relations that gained wordings.
    """

    templates: list[dict[str, Any]]
    written: list[str]
    dropped: list[Dropped]

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the templates file, as a JSON list with a line for each wording."""
        write_text(path, json.dumps(self.templates, indent=2, ensure_ascii=False) + "\n", overwrite)


@dataclass(frozen=True)
class Extraction:
    """The result of `extract_facts`.

    Attributes:
        writer: The name of the model that wrote the rows.
        sources: For each fact, the sentence that it was read from.
    """

    writer: str
    facts: list[Fact]
    sources: list[str]
    dropped: list[Dropped]

    def to_dict(self) -> dict[str, Any]:
        """The rows as `calinet facts` prints them, and those that were dropped."""
        rows = zip(as_rows(self.facts), self.facts, self.sources, strict=True)
        label = {"model_written_by": self.writer}
        return {
            "facts": [row | {"source": source, "origin": fact.origin} | label for row, fact, source in rows],
            "writer": {"name": self.writer, "dropped": list(map(asdict, self.dropped))},
        }

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write JSON that `read_facts` reads as a table."""
        write_json(path, self.to_dict(), overwrite)
