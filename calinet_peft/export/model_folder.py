"""The folder of a model that a command makes. It is written whole, and replaces only what that command made."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from calinet_peft.errors import CaliNetError
from calinet_peft.storage import (
    ADAPTER_CONFIG,
    PathLike,
    check_empty,
    check_file,
    claimed,
    names_in,
    share_like,
    write_json,
)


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
        present = names_in(target)
        if ADAPTER_CONFIG in present or ("config.json" in present and self._record not in present):
            raise CaliNetError(
                f"{target} holds an adapter or a model that `{self.command}` did not make, which the new files would "
                "spoil. Choose another folder."
            )
        check_empty(target, present, self.overwrite)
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
        """Keep other runs out, and give a hidden folder to fill, which becomes this one if the block ends well.

        All the files of an earlier model go, since a stale shard would be loaded. Others stay.
        """
        self.check()
        with claimed(self.path) as workspace, workspace.draft() as draft:
            workspace.mention_others()
            yield draft
            write_json(draft / self._record, {"files": sorted(file.name for file in draft.iterdir())})
            self.check()
            workspace.publish(draft, self._earlier_files() & names_in(self._target))

    def _earlier_files(self) -> set[str]:
        record = self._target / self._record
        try:
            return set(json.loads(record.read_text("utf-8"))["files"]) if record.exists() else set()
        except (OSError, ValueError, KeyError, TypeError):
            raise CaliNetError(f"{record} is damaged. Choose another folder, or remove this one.") from None
