"""Write files and folders whole or not at all, and never over what the user has."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from calinet_peft.errors import CaliNetError

RESULT_VERSION = 1
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
REPORT = "calibration.json"
CARD = "README.md"
_DRAFT = ".calinet-draft-"
_WORK = ".calinet-unfinished"

PathLike = str | os.PathLike[str]


def check_file(path: PathLike, overwrite: bool) -> None:
    """Fail now, before any long work, if a file could not be written here."""
    target = _expanded(path)
    if target.is_dir():
        raise CaliNetError(f"{target} is a folder. Give the name of a file.")
    if target.is_file() and not overwrite:
        raise CaliNetError(f"{target} exists already. Choose another name, or replace it with --overwrite.")
    if not _is_stream(target):
        _check_parent(target)


def check_folder(path: PathLike, overwrite: bool) -> None:
    """Fail now, before any long work, if an adapter could not be saved here."""
    target = _expanded(path)
    if target.exists() and not target.is_dir():
        raise CaliNetError(f"{target} is a file. Give the name of a folder.")
    names = os.listdir(target) if target.is_dir() else []
    present = {name for name in names if not name.startswith((_DRAFT, _WORK))}
    if "config.json" in present or (CARD in present and ADAPTER_CONFIG not in present):
        raise CaliNetError(
            f"{target} holds a model or a README of its own, which an adapter's files would spoil. "
            "Choose another folder."
        )
    if present and not overwrite:
        raise CaliNetError(
            f"{target} exists already and was left as it is. Choose another folder, or write into it with "
            "--overwrite (overwrite=True in Python)."
        )
    _check_parent(target / ADAPTER_CONFIG)


def write_json(path: PathLike, content: dict[str, Any], overwrite: bool = False) -> None:
    """Write a result, with the version of its format."""
    text = json.dumps({"format_version": RESULT_VERSION, **content}, indent=2, ensure_ascii=False, allow_nan=False)
    write_text(path, text + "\n", overwrite)


def write_text(path: PathLike, text: str, overwrite: bool = False) -> None:
    """Write UTF-8, with line ends as they are given."""
    write_bytes(path, text.encode(), overwrite)


def write_bytes(path: PathLike, data: bytes, overwrite: bool = False) -> None:
    check_file(path, overwrite)
    if _is_stream(Path(path)):
        Path(path).write_bytes(data)
        return
    target = _expanded(path).resolve()
    with _draft(target) as draft:
        draft.write_bytes(data)
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.replace(target)


def share_like(config: Path, weights: Iterable[Path]) -> None:
    """Give weights the permissions of their config: safetensors 0.8 lets only their owner read them."""
    for file in weights:
        with suppress(OSError):  # some file systems keep no permissions, and only the main process writes
            shutil.copymode(config, file)


def work_folder(path: PathLike) -> Path:
    """Where a run keeps its unfinished work for this output: inside it if it exists, and else beside it."""
    target = _expanded(path).resolve()

    def within(home: Path) -> Path:
        return home / "-".join([_WORK, *target.relative_to(home).parts]).encode()[:200].decode(errors="ignore")

    earlier = (folder for home in (target, *target.parents) if os.path.isdir(folder := within(home)))
    return next(earlier, within(_home(target)))


@contextmanager
def staged_folder(path: PathLike, overwrite: bool, home: Path | None = None) -> Iterator[Path]:
    """A hidden folder to fill, whose files move to `path` if the block ends well.

    In a folder that exists, files of other names stay. `home` is where to make it, on the same file system.
    """
    target = _expanded(path).resolve()
    with _draft(target, home) as draft:
        draft.mkdir(parents=True)
        yield draft
        check_folder(path, overwrite)
        if target.is_dir():
            try:
                _move_files(draft, target)
            except KeyboardInterrupt:  # half of one adapter and half of another would be worse than either
                _move_files(draft, target)
                raise
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(target)


def _move_files(source: Path, target: Path) -> None:
    for file in source.iterdir():
        file.replace(target / file.name)


def _home(target: Path) -> Path:
    """A folder on the target's file system, so that moves from it are atomic."""
    return target if target.is_dir() else _nearest_existing(target)


@contextmanager
def _draft(target: Path, home: Path | None = None) -> Iterator[Path]:
    draft = (home or _home(target)) / f"{_DRAFT}{uuid.uuid4().hex[:12]}"
    try:
        yield draft
    except OSError as error:
        raise CaliNetError(
            f"{target} could not be written: {error}. Free some space, or choose another place."
        ) from None
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        draft.unlink(missing_ok=True)


def _expanded(path: PathLike) -> Path:
    return Path(os.path.expanduser(path))


def _is_stream(path: Path) -> bool:
    return path.is_char_device() or path.is_fifo()


def _nearest_existing(target: Path) -> Path:
    return next(parent for parent in target.resolve().parents if parent.exists())


def _check_parent(target: Path) -> None:
    parent = _nearest_existing(target)
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise CaliNetError(f"{parent} is not a folder that you can write in. Choose another place.")
