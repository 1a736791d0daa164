"""Write single files, and tell whether a folder may be written into."""

import json
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from calinet_peft.errors import CaliNetError
from calinet_peft.storage.names import ADAPTER_CONFIG, CARD, HIDDEN, RESULT_VERSION, PathLike
from calinet_peft.storage.workspace import SECONDS_FOR_A_SAVE, check_parent, claimed, recover


def check_file(path: PathLike, overwrite: bool) -> None:
    """Fail now, before any long work, if a file could not be written here."""
    target = Path(os.path.expanduser(path))
    if target.is_dir():
        raise CaliNetError(f"{target} is a folder. Give the name of a file.")
    if target.is_file() and not overwrite:
        raise CaliNetError(f"{target} exists already. Choose another name, or replace it with --overwrite.")
    if not _is_stream(target):
        check_parent(target)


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
    with claimed(path, SECONDS_FOR_A_SAVE) as workspace, workspace.draft() as draft:
        check_file(path, overwrite)  # it may have been written while this call waited
        file = draft / workspace.output.name
        file.write_bytes(data)
        workspace.publish(file)


def share_like(config: Path, weights: Iterable[Path]) -> None:
    """Give weights the permissions of their config: safetensors 0.8 lets only their owner read them."""
    for file in weights:
        with suppress(OSError):  # some file systems keep no permissions, and only the main process writes
            shutil.copymode(config, file)


def _is_stream(path: Path) -> bool:
    return path.is_char_device() or path.is_fifo()


def names_in(folder: Path) -> set[str]:
    """What an output folder holds, less unfinished work. It need not exist."""
    if folder.exists() and not folder.is_dir():
        raise CaliNetError(f"{folder} is a file. Give the name of a folder.")
    recover(folder)
    return {name for name in (os.listdir(folder) if folder.is_dir() else ()) if not name.startswith(HIDDEN)}


def check_folder(path: PathLike, overwrite: bool) -> None:
    """Fail now, before any long work, if an adapter could not be saved here."""
    target = Path(os.path.expanduser(path))
    present = names_in(target)
    if "config.json" in present or (CARD in present and ADAPTER_CONFIG not in present):
        raise CaliNetError(
            f"{target} holds a model or a README of its own, which an adapter's files would spoil. "
            "Choose another folder."
        )
    check_empty(target, present, overwrite)
    check_parent(target / ADAPTER_CONFIG)


def check_empty(target: Path, present: set[str], overwrite: bool) -> None:
    if present and not overwrite:
        raise CaliNetError(
            f"{target} exists already and was left as it is. Choose another folder, or write into it with "
            "--overwrite (overwrite=True in Python)."
        )
