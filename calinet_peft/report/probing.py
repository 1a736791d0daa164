"""What `probe` returns."""

from dataclasses import dataclass
from typing import Any

from calinet_peft.analysis.probes.rows import ProbeRow, headlines
from calinet_peft.errors import counted
from calinet_peft.report.base import Loadable
from calinet_peft.report.plots import METRIC_NAMES, plot_format, plotted
from calinet_peft.report.text import noted, paragraphs, percent, printable, table
from calinet_peft.storage import PathLike, check_file, write_bytes

MODELS_IN_FULL = 2  # with more, the table leaves the subsets to the JSON


@dataclass(frozen=True, repr=False)
class Probing(Loadable):
    """Models' figures on knowledge probes.

    Attributes:
        results: For each model and task, a row for each subset and then one whose subset is "all".
    """

    results: list[ProbeRow]
    settings: dict[str, Any]
    notes: list[str]

    def save_plot(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write an SVG, PNG or PDF file: curves over a series of checkpoints, or else the models side by side."""
        kind = plot_format(path)
        check_file(path, overwrite)
        write_bytes(path, plotted(self.results, kind), overwrite)

    def __str__(self) -> str:
        models = self._models()
        shown = self.results if len(models) <= MODELS_IN_FULL else headlines(self.results)
        tasks = dict.fromkeys(row.task for row in shown)
        tables = (_table([row for row in shown if row.task == task], len(models) > 1) for task in tasks)
        return paragraphs(printable(models[0]) if len(models) == 1 else "", *tables, noted(self.notes))

    def __repr__(self) -> str:
        tasks = ", ".join(dict.fromkeys(row.task for row in self.results))
        return f"<Probing of {counted(len(self._models()), 'model')} on {tasks}>"

    def _models(self) -> list[str]:
        return list(dict.fromkeys(row.model for row in self.results))


def _table(rows: list[ProbeRow], several: bool) -> str:
    """One task's rows. Those of a subset stand together, so that the models can be compared."""
    order = {subset: place for place, subset in enumerate(dict.fromkeys(row.subset for row in rows))}
    ranked = rows[0].metric == "p_at_1"

    def cells(row: ProbeRow) -> list[str]:
        interval = "-" if row.value is None else f"{percent(row.low)} to {percent(row.high)}"
        figures = [f"{row.count:,}", f"{row.skipped:,}", percent(row.value), interval]
        return [row.subset, *[row.model] * several, *figures, *[percent(row.p_at_10)] * ranked]

    header = [rows[0].task, *["Model"] * several, "Items", "Skipped", METRIC_NAMES[rows[0].metric], "95% interval"]
    header += ["P@10"] * ranked
    return table(header, map(cells, sorted(rows, key=lambda row: order[row.subset])), range(1 + several, len(header)))
