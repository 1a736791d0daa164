"""Tell whether a folder may be written into."""

import os
from pathlib import Path

from calinet_peft.errors import CaliNetError
from calinet_peft.storage.names import ADAPTER_CONFIG, CARD, HIDDEN, PathLike
from calinet_peft.storage.workspace import check_parent, recover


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
    if present and not overwrite:
        raise CaliNetError(
            f"{target} exists already and was left as it is. Choose another folder, or write into it with "
            "--overwrite (overwrite=True in Python)."
        )
    check_parent(target / ADAPTER_CONFIG)
