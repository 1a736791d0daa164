"""The plots of the probes. matplotlib is imported only to draw one."""

import io
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from calinet_peft.analysis.probes.items import ALL
from calinet_peft.analysis.probes.rows import ProbeRow, headlines
from calinet_peft.errors import CaliNetError, install_hint
from calinet_peft.report.text import printable
from calinet_peft.storage import PathLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure

METRIC_NAMES = {"p_at_1": "P@1", "accuracy": "Accuracy", "auc": "AUC"}

_FORMATS = {"svg": {"Date": None}, "png": {}, "pdf": {"CreationDate": None}}  # undated, so that runs repeat exactly
_KINDS = ("factual", "commonsense", "grammar", "mixed")
# Labels are users' text: no formulas, and no outlines in place of letters.
_SETTINGS: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "0",
}
_LINES = ("-", "--", ":", "-.")
_MARKERS = "osD^vPX"


def plot_format(path: PathLike) -> str:
    """The format that a file's name asks for. Call this before any long work, since it fails if none could be drawn."""
    kind = Path(path).suffix.lower().removeprefix(".")
    if kind not in _FORMATS:
        raise CaliNetError(f"The plot {path} has no known format. End its name in .svg, .png or .pdf.")
    if find_spec("matplotlib") is None:
        raise CaliNetError(f"The plot {path} needs matplotlib. {install_hint('plots')}")
    return kind


def plotted(rows: Sequence[ProbeRow], kind: str) -> bytes:
    """A file of this format."""
    import matplotlib

    with matplotlib.rc_context(_SETTINGS):
        page = io.BytesIO()
        figure_of(rows).savefig(page, format=kind, dpi=150, metadata=_FORMATS[kind], bbox_inches="tight")
    return page.getvalue()


def figure_of(rows: Sequence[ProbeRow]) -> "Figure":
    """A panel for each kind of knowledge. Any series of checkpoints makes curves, or else models stand side by side."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    shown = [row for row in headlines(rows) if row.value is not None]
    if not shown:
        raise CaliNetError("No item was scored, so there is nothing to plot. The table's notes say why.")
    models = {row.model: row.series for row in rows}
    runs = [run for run in models.values() if run is not None]
    are_series = len(set(runs)) < len(runs)
    panels = {kind: own for kind in _KINDS if (own := [row for row in shown if row.kind == kind])}
    figure = Figure(figsize=(4.5 * len(panels), 4), layout="constrained")
    handles: dict[str, Any] = {}
    for axes, (kind, own) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        if are_series:
            _curves(axes, own, rows)
        else:
            handles |= _side_by_side(axes, own, list(models))
        axes.set_title(kind.capitalize())
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(axis="y", alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    if handles:
        figure.legend(handles.values(), map(printable, handles), loc="outside lower center", frameon=False)
    return figure


def _curves(axes: Any, shown: Sequence[ProbeRow], rows: Sequence[ProbeRow]) -> None:
    """A colour for each probe and a style for each run, with the interval as a band. A lone model is a level line."""
    from matplotlib.ticker import MaxNLocator

    members: dict[tuple[str, bool], list[str]] = {}
    for model, series in {row.model: row.series for row in rows}.items():
        members.setdefault((model, False) if series is None else (series, True), []).append(model)
    numbered = all(row.step is not None for row in rows if row.series is not None)
    lines, labels = [], []
    for colour, probe in enumerate(dict.fromkeys(map(probe_name, shown))):
        for place, ((name, is_run), models) in enumerate(members.items()):
            if not (own := [row for row in shown if probe_name(row) == probe and row.model in models]):
                continue
            turn, dashes = divmod(place, len(_LINES))
            style = {"linestyle": _LINES[dashes], "color": f"C{colour}"}
            if is_run:
                points = ((r.step if numbered else models.index(r.model) + 1, r.value, r.low, r.high) for r in own)
                steps, values, lows, highs = zip(*sorted(points), strict=True)
                lines += axes.plot(steps, values, marker=_MARKERS[turn % len(_MARKERS)], markersize=4, **style)
                axes.fill_between(steps, lows, highs, color=style["color"], alpha=0.12, linewidth=0)
            else:
                lines.append(axes.axhline(own[0].value, linewidth=1, **style))
            labels.append(printable(f"{probe}, {name}" if len(members) > 1 else probe))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.set_xlabel("Training step" if numbered else "Checkpoint, in the order given")
    axes.legend(lines, labels, loc="upper center", bbox_to_anchor=(0.5, -0.22), frameon=False, fontsize="small")


def _side_by_side(axes: Any, shown: Sequence[ProbeRow], models: Sequence[str]) -> dict[str, Any]:
    """A point and its interval for each model and probe. Returns what stands for each model in the legend."""
    probes, handles = list(dict.fromkeys(map(probe_name, shown))), {}
    for row in shown:
        place = models.index(row.model)
        x = probes.index(probe_name(row)) + 0.6 * ((place + 0.5) / len(models) - 0.5)
        axes.plot([x, x], [row.low, row.high], color=f"C{place}")
        [handles[row.model]] = axes.plot([x], [row.value], _MARKERS[place % len(_MARKERS)], color=f"C{place}")
    axes.set_xticks(range(len(probes)), [printable(probe).replace(" (", "\n(") for probe in probes], fontsize="small")
    axes.set_xlim(-0.5, len(probes) - 0.5)
    return handles


def probe_name(row: ProbeRow) -> str:
    """Such as "trex (P@1)"."""
    return f"{row.task if row.subset == ALL else row.subset} ({METRIC_NAMES[row.metric]})"
