"""The options that say what to probe, which `probe` and `prune --sweep` share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from calinet_peft.analysis.probes.items import TASKS, task_name
from calinet_peft.errors import CaliNetError

Data = Annotated[
    list[str] | None,
    Option(
        metavar="PATH",
        help="A set's file, folder or hf://datasets/OWNER/NAME, or a folder with a subfolder for each task. "
        "Repeat as TASK=PATH to give each task its own. By default, a small built-in sample.",
    ),
]
Limit = Annotated[int | None, Option(min=1, help="Draw at most this many items from each subset.")]
Vocabulary = Annotated[
    str | None,
    Option(metavar="FILE", help="For lama, rank only these words, one on each line; or 'answers' for the set's own."),
]
Plot = Annotated[Path | None, Option(metavar="FILE", help="Also save a plot, as .svg, .png or .pdf.")]


def sources_of(data: list[str] | None) -> dict[str, str] | None:
    """Each task's path. One that names no task serves those that have none of their own."""
    paths: dict[str, str] = {}
    for value in data or ():
        name, marked, path = value.partition("=")
        name, path = (task_name(name), path) if marked and task_name(name) in TASKS else ("", value)
        if name in paths:
            raise CaliNetError(f"--data is given twice{name and ' for '}{name}. Give each task its own, as TASK=PATH.")
        paths[name] = path
    common = dict.fromkeys(TASKS, paths.pop("")) if "" in paths else {}
    return common | paths or None
