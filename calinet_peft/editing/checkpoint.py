"""Keep a run's work on disk, so that the same run can go on after an interruption.

A run is a series of stages, each with a file. Run again, it passes through the same stages, and takes what they saved
until it meets one that saved nothing. Later files are then void, since they were built on what is lost.
"""

import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

import torch

from calinet_peft.editing.serialization import load_nested, save_nested
from calinet_peft.errors import CaliNetError
from calinet_peft.runtime.memory import CPU
from calinet_peft.runtime.processes import by_main, is_main

T = TypeVar("T")

WORK_VERSION = 3
SECONDS_BETWEEN_SAVES = 10.0
_FILES = "*.safetensors"

logger = logging.getLogger(__name__)


class DeadEndError(CaliNetError):
    """A failure that the same run would meet again, so its work is not worth keeping."""


@dataclass
class _Journal:
    folder: Path | None
    stamp: dict[str, str]
    stages: int = 0
    reading: bool = True
    writing: bool = True


_journal: ContextVar[_Journal | None] = ContextVar("journal", default=None)


@contextmanager
def resumable(folder: Path | None, fingerprint: str) -> Iterator[None]:
    """Let the stages inside keep their work in a folder, which goes when the block ends well.

    Args:
        folder: None keeps nothing. Of several processes, only the main one has a folder.
        fingerprint: Of all that the work depends on.
    """
    token = _journal.set(_Journal(folder, {"format_version": str(WORK_VERSION), "run": fingerprint}))
    worth_keeping = True
    try:
        yield
        worth_keeping = False
    except DeadEndError:
        worth_keeping = False
        raise
    finally:
        _journal.reset(token)
        if folder is not None and worth_keeping and any(folder.glob(_FILES)):
            logger.warning("The work so far, which holds your facts, is in %s. Run the same again to resume.", folder)
        elif folder is not None:
            shutil.rmtree(folder, ignore_errors=True)


class Stage:
    """The run's next stage. Stages follow each other, and never nest.

    Args:
        classes: The dataclasses in what it saves.

    Attributes:
        saved: What it last saved before the interruption, on the CPU; or None.
    """

    def __init__(self, name: str, *classes: type) -> None:
        self.journal, self.classes, self.last = _journal.get(), classes, monotonic()
        self.saved: Any = None
        if (journal := self.journal) is None:
            return
        self.file = f"{journal.stages:05}-{name}.safetensors"
        self.saved = by_main(lambda: self._read(journal), CPU)
        if self.saved is not None and journal.stages == 0 and is_main():
            logger.warning("Resuming an interrupted run, from the work in %s.", journal.folder)
        journal.stages += 1
        journal.reading &= self.saved is not None

    def save(self, state: Callable[[], Any], final: bool) -> None:
        """Keep the state if it is final, or if it has been a while. A run that cannot keep it goes on."""
        journal = self.journal
        if journal is None or journal.folder is None or not journal.writing:
            return
        if not final and monotonic() - self.last < SECONDS_BETWEEN_SAVES:
            return
        try:
            self._write(journal.folder, state(), journal.stamp)
        except OSError as error:
            journal.writing = False
            logger.warning(
                "No more work can be kept in %s, so an interruption would lose it: %s", journal.folder, error
            )
        self.last = monotonic()

    def _read(self, journal: _Journal) -> Any:
        if journal.folder is None or not journal.reading:
            return None
        return load_nested(journal.folder / self.file, journal.stamp, self.classes)

    def _write(self, folder: Path, value: Any, stamp: dict[str, str]) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        (folder / ".gitignore").write_text("*\n")
        for later in [file for file in folder.glob(_FILES) if file.name > self.file]:
            later.unlink()
        draft = folder / "draft"
        try:
            save_nested(draft, value, stamp, self.classes)
            draft.replace(folder / self.file)
        finally:
            draft.unlink(missing_ok=True)


def checkpointed(name: str, compute: Callable[[], T], *classes: type) -> T:
    """A stage that is done in one go."""
    stage = Stage(name, *classes)
    if stage.saved is not None:
        return stage.saved
    value = compute()
    stage.save(lambda: value, final=True)
    return value


def check_finite(*tensors: torch.Tensor) -> None:
    """Stop a run whose numbers have blown up."""
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise DeadEndError(
            "Training diverged: it met values that are not finite. Nothing was saved. Run the model in float32 "
            "(--dtype float32), with the default activation."
        )
