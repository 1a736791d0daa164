"""The folder of a model that a command makes. It is written whole, and replaces only what that command made."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from calinet_peft.errors import CaliNetError
from calinet_peft.storage import ADAPTER_CONFIG, PathLike, check_file, share_like, staged_folder, write_json

_HIDDEN = ".calinet-"


@dataclass(frozen=True)
class ModelFolder:
    """Where `command` saves a model. A record in the folder lists the files that it wrote."""

    command: str
    path: PathLike
    overwrite: bool

    @property
    def _target(self) -> Path:
        return Path(self.path).expanduser()

    @property
    def _record(self) -> str:
        return f"calinet_{self.command}.json"

    @property
    def _model(self) -> str:
        return f"{self.command}d model"

    def check(self) -> None:
        """Fail now, before any long work, if the model could not be saved here."""
        target = self._target
        if target.exists() and not target.is_dir():
            raise CaliNetError(f"{target} is a file. Give the name of a folder.")
        present = {file.name for file in target.glob("*") if not file.name.startswith(_HIDDEN)}
        if ADAPTER_CONFIG in present or ("config.json" in present and self._record not in present):
            raise CaliNetError(
                f"{target} holds an adapter or a model that `{self.command}` did not make, which the new files would "
                "spoil. Choose another folder."
            )
        if present and not self.overwrite:
            raise CaliNetError(
                f"{target} exists already and was left as it is. Choose another folder, or write into it with "
                "--overwrite (overwrite=True in Python)."
            )
        self._earlier_files()
        check_file(target / self._record, overwrite=True)

    def check_apart(self, json_file: Path | None) -> None:
        """Fail if --json would take this folder's place, or lie in it."""
        if json_file is None:
            return
        folder, file = self._target.resolve(), json_file.expanduser().resolve()
        if folder.is_relative_to(file) or file.is_relative_to(folder):
            raise CaliNetError(f"--json names {json_file}, where the {self._model} goes. Choose another file.")

    def holds(self, name: str) -> bool:
        """Whether the model of this name was loaded from here."""
        return os.path.isdir(name) and Path(name).resolve() == self._target.resolve()

    def fill(self, draft: Path, model: Any, tokenizer: Any) -> None:
        """Save both in the folder that `staged` gave."""
        try:
            model.save_pretrained(draft)
            tokenizer.save_pretrained(draft)
        except (SafetensorError, ValueError) as error:  # a full disk, or a generation config that transformers rejects
            raise CaliNetError(f"The {self._model} could not be saved: {error}") from None
        share_like(draft / "config.json", draft.glob("*.safetensors"))

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """A hidden folder to fill, which becomes this one if the block ends well.

        All the files of an earlier model go, since a stale shard would be loaded. Others stay.
        """
        target = self._target
        place = target / f"{_HIDDEN}{uuid.uuid4().hex[:12]}" if target.is_dir() else target
        with staged_folder(place, overwrite=False) as draft:
            yield draft
            write_json(draft / self._record, {"files": sorted(file.name for file in draft.iterdir())})
            self.check()
        if place != target:
            new = {file.name for file in place.iterdir()}
            stale = (self._earlier_files() | new) - {self._record}
            for file in [file for file in target.iterdir() if file.name in stale]:
                shutil.rmtree(file) if file.is_dir() and not file.is_symlink() else file.unlink()
            for name in sorted(new, key=lambda name: name == "config.json"):  # last, so that half a model does not load
                (place / name).replace(target / name)
            place.rmdir()

    def _earlier_files(self) -> set[str]:
        record = self._target / self._record
        try:
            return set(json.loads(record.read_text("utf-8"))["files"]) if record.exists() else set()
        except (OSError, ValueError, KeyError, TypeError):
            raise CaliNetError(f"{record} is damaged. Choose another folder, or remove this one.") from None
