"""Which files of a folder, on disk or on the Hub, hold its facts."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.readers import limits
from calinet_peft.facts.readers.columns import quoted_names
from calinet_peft.facts.readers.lama import holds_wordings
from calinet_peft.facts.readers.text import File, check_size, read_file

logger = logging.getLogger(__name__)

_TABLE = re.compile(r"\.(?:csv|tsv|json|jsonl|ndjson|parquet|xls[xm]?|ods)(?:\.gz)?$", re.IGNORECASE)
_OTHER_TABLE = re.compile(r"\.(?:xlsb|numbers|arrow|feather|zip)$", re.IGNORECASE)
_HIDDEN = (".", "~$", "__MACOSX")  # ~$ is the lock on a workbook that is open
_METADATA = ("dataset_infos.json", "dataset_info.json", "dataset_dict.json", "state.json")
_SPLITS = {"train", "training", "validation", "valid", "val", "dev", "test", "eval"}


class Entry(NamedTuple):
    """A file, by its path below the folder."""

    path: PurePosixPath
    size: int


def read_folder(location: str, split: str | None) -> Iterator[File]:
    """Yield each table of a folder on disk, named by its path there."""
    root = Path(location).expanduser()
    for entry in choose_files(location, walk(root), split):
        yield read_file(root / entry.path, str(entry.path))


def is_table(path: str) -> bool:
    return _TABLE.search(path) is not None


def choose_files(name: str, entries: Iterable[Entry], split: str | None) -> list[Entry]:
    """The tables, in order of their paths. A folder that is divided into splits gives only the one asked for."""
    found = list(islice(entries, limits.MAX_FOLDER_FILES + 1))
    if len(found) > limits.MAX_FOLDER_FILES:
        raise CaliNetError(f"{name} is over the limit of {limits.MAX_FOLDER_FILES:,} files. Give a folder inside it.")
    tables = sorted(entry for entry in found if _holds_facts(entry.path))
    if not tables:
        raise CaliNetError(
            f"{name} is a folder with no CSV, JSON or Parquet tables, and no workbooks. Give the path of a file."
        )
    _warn_of_others(name, sorted(entry.path for entry in found if not _is_hidden(entry.path)))
    splits = sorted({word for entry in tables for word in _words(entry.path)} & _SPLITS)
    if split is not None:
        chosen = [entry for entry in tables if f" {' '.join(_words(split))} " in f" {' '.join(_words(entry.path))} "]
        if not chosen:
            offered = quoted_names(splits or [str(entry.path) for entry in tables])
            raise CaliNetError(f"{name} has no split {split!r}. It has {offered}.")
        tables = chosen
    elif len(splits) > 1:
        raise CaliNetError(f"{name} has the splits {quoted_names(splits)}. Choose one with --split, or give a file.")
    check_size(sum(entry.size for entry in tables), name)
    if len(parts := list(dict.fromkeys(str(entry.path.parent) for entry in tables))) > 1:
        logger.warning("Read the tables of %s in %s together. To read one, give its path.", quoted_names(parts), name)
    return tables


def _warn_of_others(name: str, paths: list[PurePosixPath]) -> None:
    """Name the files that may hold facts, and are not read."""
    if others := [str(path) for path in paths if _OTHER_TABLE.search(path.name)]:
        logger.warning("Passed over %s in %s. Save such tables as xlsx or CSV.", quoted_names(others), name)
    if wordings := sorted({_wordings_at(path) for path in paths if is_table(path.name) and holds_wordings(path)}):
        logger.warning("Passed over %s in %s as wordings, which --templates takes.", quoted_names(wordings), name)


def _holds_facts(path: PurePosixPath) -> bool:
    return is_table(path.name) and not _is_hidden(path) and path.name not in _METADATA and not holds_wordings(path)


def _is_hidden(path: PurePosixPath) -> bool:
    return any(part.startswith(_HIDDEN) for part in path.parts)


def _wordings_at(path: PurePosixPath) -> str:
    """The folder, where it is all wordings."""
    return str(path.parent if holds_wordings(path.parent / "_") else path)


def _words(path: PurePosixPath | str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", str(path).lower())


def walk(root: Path) -> Iterator[Entry]:
    """Every file below a folder on disk, but for those in hidden folders."""

    def refuse(error: OSError) -> None:
        raise CaliNetError(f"Cannot read {error.filename!r}: {error.strerror}. Check its permissions.")

    for folder, subfolders, names in os.walk(root, onerror=refuse):
        subfolders[:] = [name for name in subfolders if not name.startswith(_HIDDEN)]
        for path in (Path(folder, name) for name in names):
            yield Entry(PurePosixPath(path.relative_to(root).as_posix()), path.stat().st_size if path.is_file() else 0)
