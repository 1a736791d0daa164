"""Which files hold a task's set: in a folder, on the Hub, or in the package."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import partial
from importlib.resources import files
from itertools import islice
from pathlib import Path, PurePosixPath

from calinet_peft.analysis.probes.items import TASKS, task_name
from calinet_peft.errors import CaliNetError
from calinet_peft.facts.readers import limits
from calinet_peft.facts.readers.columns import quoted_names
from calinet_peft.facts.readers.folders import Entry, walk
from calinet_peft.facts.readers.hub_datasets import is_address, read_dataset
from calinet_peft.facts.readers.text import File, read_file

TEMPLATES = "relations.jsonl"  # of T-REx, in LAMA's root folder

_TABLES = re.compile(r"[^.~].*\.(?:jsonl|ndjson|parquet|csv|tsv)(?:\.gz)?", re.IGNORECASE)
_TEXTS = {
    "cats": re.compile(r"(?![.~]|readme|licen[cs]e|requirements).*\.txt(?:\.gz)?", re.IGNORECASE),
    "pep3k": re.compile(r"(?:pos|neg)-all\.txt(?:\.gz)?", re.IGNORECASE),
}
_EXPECTED = {
    "lama": "TREx/P19.jsonl",
    "cats": "commonsense_ability_test/wsc.txt",
    "blimp": "data/causative.jsonl",
    "swag": "val.csv",
    "hellaswag": "hellaswag_val.jsonl",
    "pep3k": "pos-all.txt and neg-all.txt",
}


def sample_file(task: str) -> File:
    return File(f"{task}.jsonl", (files("calinet_peft.analysis.probes") / "data" / f"{task}.jsonl").read_bytes())


def files_at(task: str, location: str) -> tuple[Iterator[File], list[str]]:
    """A set's files, each read when its turn comes, and the paths of those on disk. LAMA's templates come first."""
    if is_address(location):
        return read_dataset(location, None, partial(_choose, task, location)), []
    path = Path(os.path.expanduser(location))
    if os.path.isdir(path):
        path = _own_folder(task, path)
        found = {str(entry.path): str(path / entry.path) for entry in _choose(task, str(path), walk(path))}
    else:
        found = {"standard input" if location == "-" else path.name: location}
    if task == "lama" and not any(PurePosixPath(name).name == TEMPLATES for name in found):
        nearby = (folder / TEMPLATES for folder in Path(os.path.abspath(path)).parents[:2])
        if templates := next(filter(os.path.isfile, nearby), None):
            found = {TEMPLATES: str(templates)} | found
    return (read_file(file, name) for name, file in found.items()), list(found.values())


def _own_folder(task: str, root: Path) -> Path:
    """The task's subfolder, in a folder that has one for each set."""
    folders = {task_name(path.name): path for path in sorted(root.glob("*")) if path.is_dir()}
    if task not in folders and (others := [f"{folders[other].name}/" for other in TASKS if other in folders]):
        raise CaliNetError(f"{root} has {quoted_names(others)}, but no {task}/. Add it, or give --data {task}=PATH.")
    return folders.get(task, root)


def _choose(task: str, name: str, entries: Iterable[Entry]) -> list[Entry]:
    found = sorted(islice(entries, limits.MAX_FOLDER_FILES + 1))
    if len(found) > limits.MAX_FOLDER_FILES:
        raise CaliNetError(f"{name} is over the limit of {limits.MAX_FOLDER_FILES:,} files. Give a folder inside it.")
    chosen = [entry for entry in found if task in _TEXTS and _TEXTS[task].fullmatch(entry.path.name)]
    chosen = chosen or [entry for entry in found if _TABLES.fullmatch(entry.path.name)]
    if not chosen:
        raise CaliNetError(f"{name} has no file of {task}, such as {_EXPECTED[task]}. Give the set's folder or file.")
    if any(entry.path.parts[0] == "data" for entry in chosen):  # a clone has results beside it
        chosen = [entry for entry in chosen if entry.path.parts[0] in ("data", TEMPLATES)]
    if task in ("swag", "hellaswag"):
        chosen = _validation(name, chosen)
    return sorted(chosen, key=lambda entry: entry.path.name != TEMPLATES)


def _validation(name: str, entries: list[Entry]) -> list[Entry]:
    """The split that is scored. SWAG also publishes it in a "full" layout, which has no labels."""

    def with_any(*words: str) -> list[Entry]:
        return [entry for entry in entries if set(words) & set(re.findall("[a-z]+", str(entry.path).lower()))]

    chosen = with_any("val", "valid", "validation", "dev")
    if not chosen and with_any("train", "test") and len(entries) > 1:
        offered = quoted_names([str(entry.path) for entry in entries])
        raise CaliNetError(f"{name} has no validation split, only {offered}. Give the path of the file to score.")
    full = with_any("full")
    return [entry for entry in chosen if entry not in full] or chosen or entries
