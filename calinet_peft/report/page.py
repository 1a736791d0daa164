"""The report as a web page, and its short form for a notebook."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from calinet_peft.errors import counted
from calinet_peft.evaluation.judge import UNSTATED
from calinet_peft.report.breakdown import by_relation, cka_bands
from calinet_peft.report.comparison import RemovedFact, SideEffect
from calinet_peft.report.html import render
from calinet_peft.report.leaks import Change
from calinet_peft.report.outcomes import Row, worst_first
from calinet_peft.report.side_effects import is_large, kind_of
from calinet_peft.report.testing import TestRun
from calinet_peft.report.text import score
from calinet_peft.report.verdict import Verdict

MAX_LISTED = 20_000  # rows in one table of a page
NOTEBOOK_FACTS = 10
_TABLES = {"templates": "Templates", "keep": "Facts to keep"}


@dataclass(frozen=True)
class Report:
    """All that a page shows.

    Attributes:
        kind: The name of the result's class.
        figures: Rows of a label and its formatted values: before and after if `compared`, or else one.
        compared: Whether the model was measured without an adapter and with it.
        gone: Facts that left the adapter in this run, by how they did.
        changes: Those of the side effects, by kind.
    """

    kind: str
    model_name: str
    verdict: Verdict
    figures: Sequence[Sequence[str]]
    rows: Sequence[Row]
    settings: Mapping[str, Any]
    notes: Sequence[str]
    compared: bool = False
    side_effects: Sequence[SideEffect] = ()
    gone: Sequence[tuple[str, Mapping[str, Any]]] = ()
    changes: Mapping[str, Sequence[Change]] = field(default_factory=dict)
    removed: Sequence[RemovedFact] = ()
    tests: TestRun | None = None

    def page(self, command: str | None, reading: Sequence[str]) -> str:
        """One file that loads nothing."""
        return render(
            "report.html",
            **self._shared(),
            most=MAX_LISTED,
            outcomes=Counter(row.outcome for row in worst_first(self.rows)),
            bands=cka_bands(self.rows),
            relations=by_relation(self.rows),
            reading=reading,
            command=command,
            options=_options(self.settings),
            tables={
                title: [json.dumps(row, ensure_ascii=False) for row in self.settings[name]]
                for name, title in _TABLES.items()
                if self.settings.get(name)
            },
        )

    def fragment(self) -> str:
        """The verdict and the worst few facts, in a size that does not grow with the table."""
        return render("report_cell.html", notebook=True, **self._shared(), most=NOTEBOOK_FACTS)

    def _shared(self) -> dict[str, Any]:
        helpers = {"kind_of": kind_of, "is_large": is_large, "score": score, "unstated": UNSTATED}
        return {"report": self, "rows": worst_first(self.rows), "compared": self.compared, **helpers}


def _options(settings: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The settings that fit on a line. Those left to their default are None."""
    slots = (f"{counted(g['count'], g['kind'] + ' slot')} in {g['module']}" for g in settings.get("slots", ()))
    versions = (f"{name} {version}" for name, version in settings.get("versions", {}).items())
    shown = {**settings, "slots": "; ".join(slots), "versions": ", ".join(versions)}
    return [
        (name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        for name, value in shown.items()
        if name not in (*_TABLES, "fact_slots") and value not in (None, "")
    ]
