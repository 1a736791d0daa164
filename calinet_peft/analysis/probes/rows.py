"""From each item's outcome to a row of figures for each subset."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from calinet_peft.analysis.probes.items import ALL, Event, Item
from calinet_peft.analysis.probes.lama import COMMONSENSE
from calinet_peft.evaluation.intervals import Estimate, auc, rate

METRICS = {"lama": "p_at_1", "pep3k": "auc"}  # of every other task: accuracy


@dataclass(frozen=True)
class Outcome:
    """How one model did on one item.

    Attributes:
        value: A cloze's rank, counted from 1; 1 or 0 for a choice that is right or wrong; an event's score.
        skipped: Why the item has no value.
    """

    item: Item
    value: float | None
    skipped: str = ""


@dataclass(frozen=True)
class ProbeRow:
    """One model's figures on one subset of a task. Rates are fractions, and None means not measured.

    Attributes:
        subset: "all" in the row that pools the task's items.
        kind: "factual", "commonsense" or "grammar"; "mixed" where LAMA's rows pool the first two.
        count: The items that were scored, which leaves out the `skipped` ones.
        metric: The name of the headline figure. `value` repeats it, and `low` and `high` bound its 95% interval.
        series: The run that the model is a checkpoint of, and `step` its place there if its name gives one.
    """

    model: str
    task: str
    subset: str
    kind: str
    count: int
    skipped: int
    metric: str
    value: float | None
    low: float | None
    high: float | None
    p_at_1: float | None = None
    p_at_10: float | None = None
    accuracy: float | None = None
    auc: float | None = None
    series: str | None = None
    step: int | None = None


def summarised(model: str, task: str, outcomes: Sequence[Outcome]) -> list[ProbeRow]:
    """A row for each subset, one for each group such as "trex" after those of its members, and last the overall one."""
    groups: dict[str, dict[str, list[Outcome]]] = defaultdict(lambda: defaultdict(list))
    for outcome in outcomes:
        groups[outcome.item.subset.partition("/")[0]][outcome.item.subset].append(outcome)
    rows = []
    for group, subsets in groups.items():
        rows += [_row(model, task, subset, members) for subset, members in subsets.items() if subset != group]
        if group != ALL:
            rows.append(_row(model, task, group, [outcome for members in subsets.values() for outcome in members]))
    return [*rows, _row(model, task, ALL, outcomes)]


def headlines(rows: Sequence[ProbeRow]) -> list[ProbeRow]:
    """The rows that a comparison shows: LAMA's sets, which differ in kind, and each other task's overall row."""
    sets = [row for row in rows if row.task == "lama" and row.subset != ALL and "/" not in row.subset]
    return [row for row in rows if row in sets or (row.subset == ALL and not (row.task == "lama" and sets))]


def _row(model: str, task: str, subset: str, outcomes: Sequence[Outcome]) -> ProbeRow:
    scored = [(outcome.item, outcome.value) for outcome in outcomes if outcome.value is not None]
    metric, figures = METRICS.get(task, "accuracy"), dict[str, Estimate | None]()
    if metric == "p_at_1":
        figures = {f"p_at_{k}": rate([rank <= k for _, rank in scored]) for k in (1, 10)}
    elif metric == "auc":
        events = [(item.plausible, score) for item, score in scored if isinstance(item, Event)]
        figures[metric] = auc(*([score for label, score in events if label is wanted] for wanted in (True, False)))
    else:
        figures[metric] = rate([bool(right) for _, right in scored])
    value, low, high = figures[metric] or (None, None, None)
    kinds = {_kind(task, outcome.item.subset) for outcome in outcomes}
    values = {name: estimate.value for name, estimate in figures.items() if estimate}
    return ProbeRow(
        model=model,
        task=task,
        subset=subset,
        kind=kinds.pop() if len(kinds) == 1 else "mixed",
        count=len(scored),
        skipped=len(outcomes) - len(scored),
        metric=metric,
        value=value,
        low=low,
        high=high,
        p_at_1=values.get("p_at_1"),
        p_at_10=values.get("p_at_10"),
        accuracy=values.get("accuracy"),
        auc=values.get("auc"),
    )


def _kind(task: str, subset: str) -> str:
    if task == "lama" and subset.partition("/")[0] not in COMMONSENSE:
        return "factual"
    return "grammar" if task == "blimp" else "commonsense"
