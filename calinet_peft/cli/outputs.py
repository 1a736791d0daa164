"""The files that a command saves its result in."""

import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.readers.cases import check_written
from calinet_peft.facts.readers.folders import is_table
from calinet_peft.storage import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CARD, REPORT, check_file

Html = Annotated[Path | None, Option("--html", metavar="FILE", help="Also save a report, as one web page.")]
Csv = Annotated[Path | None, Option("--csv", metavar="FILE", help="Also save a line for each fact, for a spreadsheet.")]

_ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, REPORT, CARD)
_MODEL_FILES = ("*config.json", "tokenizer*", "vocab.*", "*.safetensors*")


@dataclass(frozen=True)
class Outputs:
    """What --json, --html and the like name, and what these must not replace.

    Attributes:
        inputs: The command's other arguments that may name a file, a folder of tables or a model.
        folder: Where `calibrate` saves its adapter. An output may lie inside it.
    """

    json: Path | None = None
    html: Path | None = None
    csv: Path | None = None
    inputs: Sequence[str | Path | None] = ()
    folder: Path | None = None
    plot: Path | None = None
    junit: Path | None = None
    tests: Path | None = None
    templates: Path | None = None

    def check(self, overwrite: bool) -> None:
        """Fail now, before any model loads, if a file could not be saved or would take another's place."""
        sources = [_full(source) for source in self.inputs if source is not None]
        folders = [source for source in sources if os.path.isdir(source)]
        of_tables = [f for f in folders if not any((f / name).exists() for name in ("config.json", ADAPTER_CONFIG))]
        taken = dict.fromkeys(sources, "which this command reads")
        taken |= {file: "a file of the model" for f in folders for name in _MODEL_FILES for file in f.glob(name)}
        taken |= {source / name: "a file of the model" for source in sources for name in _ADAPTER_FILES}
        if self.folder is not None:
            taken |= {_full(self.folder) / name: "a file of the adapter" for name in _ADAPTER_FILES}
            if overwrite and self.json and _full(self.json) == _full(self.folder) / REPORT:
                del taken[_full(self.json)]  # it gets the very text that it has
        named: dict[Path, str] = {}
        files = {"--json": self.json, "--html": self.html, "--csv": self.csv, "--plot": self.plot}
        files |= {"--junit": self.junit, "--write-tests": self.tests, "--write-templates": self.templates}
        for flag, path in files.items():
            if path is None:
                continue
            target = _full(path)
            if self.folder is not None and _full(self.folder).is_relative_to(target):
                raise CaliNetError(f"{flag} names {path}, where the adapter's folder goes. Choose another file.")
            for other, role in taken.items():
                if _same(target, other):
                    raise CaliNetError(f"{flag} names {path}, {role}. Choose another file.")
            if is_table(target.name) and any(map(target.is_relative_to, of_tables)):
                raise CaliNetError(f"{flag} names {path}, among the tables that this command reads. Save it elsewhere.")
            for other, earlier in named.items():
                if _same(target, other) or target in other.parents or other in target.parents:
                    raise CaliNetError(f"{flag} names {path}, which collides with {earlier}. Choose another file.")
            check_file(path, overwrite)
            named[target] = flag
        if self.tests:
            check_written(self.tests)

    def show(self, result: Any, overwrite: bool, reading: Sequence[str] = ()) -> None:
        """Print a result and save it. `reading` holds the warnings about the tables, for a report's page."""
        print(result, flush=True)
        if self.json:
            result.save(self.json, overwrite=overwrite)
        if self.html:
            told = {"reading": reading} if reading else {}
            result.save_html(self.html, overwrite, command=shlex.join(["calinet", *sys.argv[1:]]), **told)
        if self.csv:
            result.save_csv(self.csv, overwrite)
        if self.plot:
            result.save_plot(self.plot, overwrite=overwrite)
        if self.junit:
            result.save_junit(self.junit, overwrite)
        if self.tests:
            result.save_tests(self.tests, overwrite)


def _full(path: str | Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _same(one: Path, other: Path) -> bool:
    return one == other or (os.path.exists(one) and os.path.exists(other) and one.samefile(other))
