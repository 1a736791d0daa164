"""What `explain` returns."""

from dataclasses import dataclass
from typing import Any

from calinet_peft.analysis.explain.findings import CLASSES, Meanings, Trace, Value
from calinet_peft.report import explanation_parts as parts
from calinet_peft.report.base import Loadable
from calinet_peft.report.explanation_text import meanings_text, section_text, trace_text
from calinet_peft.report.html import render
from calinet_peft.report.text import noted, paragraphs, printable
from calinet_peft.storage import PathLike, write_text

ROWS_IN_TERMINAL, ROWS_IN_NOTEBOOK, ROWS_ON_PAGE = 10, 20, 1000


@dataclass(frozen=True, repr=False)
class Explanation(Loadable):
    """What an adapter's slots hold and what fires them.

    Attributes:
        fact_count: How many facts were run.
        values: Every slot's value, in the adapter's order, then the model's own that were named.
        meanings: The shares of each class of meaning, if they were asked for.
        trace: The prompt's top tokens layer by layer, if one was given.
    """

    model_name: str
    fact_count: int
    values: list[Value]
    meanings: list[Meanings]
    trace: Trace | None
    settings: dict[str, Any]
    notes: list[str]

    def __str__(self) -> str:
        return paragraphs(
            self._headline(),
            *(section_text(each, bool(self.fact_count)) for each in parts.sections(self.values, ROWS_IN_TERMINAL)),
            meanings_text(self.meanings) if self.meanings else "",
            trace_text(self.trace, self.values) if self.trace else "",
            noted(self.notes),
        )

    def save_html(self, path: PathLike, overwrite: bool = False, *, command: str | None = None) -> None:
        """Write one page that loads nothing. It quotes `command` as the way to repeat the run."""
        write_text(path, self._html(ROWS_ON_PAGE, notebook=False, command=command), overwrite)

    def __repr__(self) -> str:
        return f"<Explanation of {self._headline()}>"

    def _repr_html_(self) -> str:
        return self._html(ROWS_IN_NOTEBOOK, notebook=True, command=None)

    def _headline(self) -> str:
        return f"{printable(self.model_name)}: {parts.headline(self.values, self.fact_count)}"

    def _html(self, rows: int, **options: Any) -> str:
        sections = parts.sections(self.values, rows)
        return render("explanation.html", result=self, sections=sections, parts=parts, classes=CLASSES, **options)
