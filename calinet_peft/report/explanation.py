"""What `explain` returns."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from calinet_peft.analysis.explain.findings import CLASSES, Meanings, Token, Trace, Value
from calinet_peft.report import explanation_parts as parts
from calinet_peft.report.base import Loadable
from calinet_peft.report.explanation_parts import (
    FIRED_SHOWN,
    FIRINGS_SHOWN,
    Section,
    chance,
    fired_by_prompt,
    label_of,
    name_of,
    no_tokens,
    place_of,
    title_of,
)
from calinet_peft.report.html import render
from calinet_peft.report.text import noted, paragraphs, percent, printable, spoken, table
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


# An explanation for the terminal.


def section_text(section: Section, with_facts: bool) -> str:
    def row(value: Value) -> list[str]:
        cells = [f"{name_of(value)} {value.subject or ''}".rstrip(), *[_tokens(value)] * section.has_tokens]
        fired = [f"{f.subject} / {f.object}, {place_of(f)}" for f in value.firings[:FIRINGS_SHOWN]]
        strength = f"{value.firings[0].strength:.2f}" if value.firings else "-"
        raised = ", ".join(f"{token.text} +{token.probability:.0%}" for token in (value.effect or [])[:3])
        return [*cells, f"{value.fired_by:,}", strength, "; ".join(fired), raised or "-"][: len(header)]

    header = ["Value", *["Top tokens"] * section.has_tokens, *["Facts", "Strength", "Fired most by"] * with_facts]
    header += ["Raises"] * section.has_effects
    left = section.count - len(section.shown)
    lines = [
        title_of(section),
        textwrap.fill(section.about, 120),
        table(header, map(row, section.shown), numbers=(2, 3) if section.has_tokens else (1, 2)),
        f"{left:,} more are not shown: see --html or --json." if left else "",
        f"No fact fires {section.silent:,} of the {section.count:,}." if with_facts and section.silent else "",
    ]
    return "\n".join(filter(None, lines))


def _tokens(value: Value) -> str:
    return " ".join(value.tokens) or f"({no_tokens(value)})"


def meanings_text(meanings: Sequence[Meanings]) -> str:
    header = ("Meanings, model-labelled", "Values", *(name.capitalize() for name in CLASSES))
    rows = [(title_of(m), f"{m.count:,}", *(percent(m.shares[name]) for name in CLASSES)) for m in meanings]
    return table(header, rows, numbers=range(1, len(header)))


def trace_text(trace: Trace, values: Sequence[Value]) -> str:
    def row(label: str, tokens: list[Token]) -> tuple[str, str, str]:
        return label, chance(tokens[0].probability), " ".join(token.text for token in tokens)

    rows = []
    for layer in trace.layers:
        rows.append(row(str(layer.layer), layer.before or layer.after))
        if layer.before not in (None, layer.after):
            rows.append(row(f"{layer.layer} with the adapter", layer.after))
    without = "" if trace.base_answer is None else f"\nWithout the adapter: {spoken(trace.base_answer)}"
    fired = fired_by_prompt(values)
    strongest = [(label_of(v), f"{v.in_prompt:.2f}", _tokens(v)) for v in fired[:FIRED_SHOWN]]
    return paragraphs(
        f"Prompt: {printable(trace.prompt)}\nAnswer: {spoken(trace.answer)}{without}",
        table(("Layer", "First", "Top tokens at the start of the answer"), rows, numbers=(1,)),
        table((f"The prompt fires {len(fired):,}", "Strength", "Top tokens"), strongest, numbers=(1,)) if fired else "",
        "The prompt fires none of the values." if values and not fired else "",
    )
