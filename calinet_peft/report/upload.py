"""What `push` returns."""

from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from calinet_peft.report.base import Result
from calinet_peft.report.text import noted, paragraphs, printable, table
from calinet_peft.storage import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CARD, REPORT

_CONTENTS = {
    ADAPTER_CONFIG: "The slots' settings, and which base model they fit",
    ADAPTER_WEIGHTS: "The slots, which say the facts to anyone who asks",
    CARD: "The card: figures and how to load, with no facts",
    REPORT: "The list of facts, with those to keep, your templates and the model's answers",
}


@dataclass(frozen=True)
class Upload(Result):
    """What went to the Hub, or in a dry run would go.

    Attributes:
        url: That of the commit or the pull request. None in a dry run.
        private: Whether the repository is. None in a dry run.
        commit: huggingface_hub's `CommitInfo`.
    """

    repo: str
    revision: str | None
    files: list[str]
    notes: list[str]
    url: str | None = None
    private: bool | None = None
    commit: Any = field(default=None, repr=False)

    def __str__(self) -> str:
        place = printable(f"{self.repo}@{self.revision}" if self.revision else self.repo)
        headline = f"Nothing was sent. These files would go to {place}:"
        if self.url is not None:
            headline = f"Uploaded to {place}, which is {'private' if self.private else 'public'}: {printable(self.url)}"
        rows = [(name, _CONTENTS[PurePosixPath(name).name]) for name in self.files]
        return paragraphs(headline, table(("File", "Holds"), rows), noted(self.notes))
