"""The report as a web page, and its short form for a notebook."""

import json
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean, median
from typing import Any

from calinet_peft.errors import counted
from calinet_peft.evaluation.judge import UNSTATED
from calinet_peft.report.comparison import RemovedFact, SideEffect
from calinet_peft.report.html import render
from calinet_peft.report.outcomes import Row, worst_first
from calinet_peft.report.side_effects import Change, is_large, kind_of
from calinet_peft.report.testing import TestRun
from calinet_peft.report.text import score
from calinet_peft.report.verdict import Verdict

MAX_LISTED = 20_000  # rows in one table of a page
NOTEBOOK_FACTS = 10
_TABLES = {"templates": "Templates", "keep": "Facts to keep"}


_EDGES = (0.1, 0.5, 0.99, 1, 1.01, 2, 10, 100)  # narrow around 1, where the scores of unknown names crowd
_BANDS = (f"Below {_EDGES[0]}", *(f"{low} to {high}" for low, high in pairwise(_EDGES)), f"{_EDGES[-1]} or more")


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


# The facts in groups: by their CKA, and by their relation.


@dataclass(frozen=True)
class Band:
    """How many facts have a CKA in one range, without the adapter and with it."""

    label: str
    is_false: bool
    is_near_one: bool
    before: int
    after: int


@dataclass(frozen=True)
class Standing:
    """One state of the model on some facts: the share right in every wording, and their CKA if any was scored."""

    right: float
    false_rate: float | None
    median_cka: float | None

    @classmethod
    def of(cls, correct: Iterable[bool], ckas: Iterable[float | None]) -> "Standing":
        if scores := [cka for cka in ckas if cka is not None]:
            return cls(fmean(correct), fmean(score < 1 for score in scores), median(scores))
        return cls(fmean(correct), None, None)


@dataclass(frozen=True)
class RelationFigures:
    """The facts of one relation, as typed. `name` is empty for those that have only a prompt."""

    name: str
    count: int
    before: Standing
    after: Standing


def cka_bands(rows: Sequence[Row]) -> list[Band]:
    """A range includes its lower end. Facts that were not scored are in none."""

    def counts(ckas: Iterable[float | None]) -> Counter[int]:
        return Counter(bisect_right(_EDGES, cka) for cka in ckas if cka is not None)

    before, after = counts(row.cka_before for row in rows), counts(row.fact.cka for row in rows)
    last_false = _EDGES.index(1)
    return [
        Band(label, i <= last_false, i - last_false in (0, 1), before[i], after[i]) for i, label in enumerate(_BANDS)
    ]


def by_relation(rows: Sequence[Row]) -> list[RelationFigures]:
    """The relation with the least share right comes first, and the larger of equals."""
    groups = defaultdict(list)
    for row in rows:
        groups[row.fact.relation].append(row)
    figures = (
        RelationFigures(
            name,
            len(group),
            Standing.of((row.was_correct for row in group), (row.cka_before for row in group)),
            Standing.of((row.fact.correct for row in group), (row.fact.cka for row in group)),
        )
        for name, group in groups.items()
    )
    return sorted(figures, key=lambda relation: (relation.after.right, -relation.count))
