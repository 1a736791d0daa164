"""The one hidden folder in which a run keeps all that it has not finished: its lock, its draft and its checkpoints.

The lock is the operating system's, so it ends with its process. A workspace that nobody has locked is therefore that
of a run which is over, and its draft can go.
"""

import hashlib
import logging
import os
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import gettempdir

from filelock import FileLock, Timeout

from calinet_peft.errors import CaliNetError
from calinet_peft.storage.names import HIDDEN, PathLike
from calinet_peft.storage.replacing import REPLACING, files_in, replace_files, settle

SECONDS_FOR_A_RUN = 1.0  # only enough to outlast another run that is tidying up
SECONDS_FOR_A_SAVE = 30.0  # several processes of one program may all save the same file
_WORKSPACE, _DRAFT, _CHECKPOINTS = f"{HIDDEN}unfinished", "draft", "checkpoints"
_LONGEST_NAME = 200  # in bytes

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workspace:
    """Lies inside its output if that is a folder, and else in the nearest folder above it that exists."""

    output: Path
    folder: Path

    @property
    def checkpoints(self) -> Path:
        """For the work that a resumed run needs. Whoever makes this folder removes it, and nothing else is kept."""
        return self.folder / _CHECKPOINTS

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """An empty folder, which goes when the block ends."""
        draft = self.folder / _DRAFT
        try:
            draft.mkdir()
            yield draft
        except OSError as error:
            raise _unwritable(self.output, error) from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def publish(self, draft: Path, stale: Iterable[str] = ()) -> None:
        """Make a file or a folder the output, in one step.

        An output folder that exists loses the files and folders that `stale` names, and keeps those of other names.
        """
        for file in [draft / name for name in files_in(draft)] if draft.is_dir() else [draft]:
            with suppress(PermissionError), file.open("rb+") as opened:
                os.fsync(opened.fileno())  # or a power cut could leave the new name without its contents
        self.output.parent.mkdir(parents=True, exist_ok=True)
        if draft.is_dir() and self.output.is_dir():
            inner = [name / file for name in map(Path, stale) for file in files_in(self.output / name)]
            replace_files(self.output, draft, [*map(Path, stale), *inner])
        else:
            draft.replace(self.output)

    def mention_others(self) -> None:
        """Say where runs for other outputs have left their work. One that was killed could not."""
        for folder in _neighbours(self):
            with suppress(OSError), _locked(folder, 0):
                if (folder / _CHECKPOINTS).is_dir():
                    logger.warning(
                        "%s holds the facts and the work of another run, which was interrupted. Run that again to "
                        "resume it, or delete the folder.",
                        folder,
                    )


@contextmanager
def claimed(path: PathLike, seconds: float | None = None) -> Iterator[Workspace]:
    """Be the only writer of an output, after waiting `seconds` for any other. What killed runs left is cleared."""
    output = Path(os.path.expanduser(path)).resolve()
    seconds = SECONDS_FOR_A_RUN if seconds is None else seconds
    places = {home: home / _name(output.relative_to(home)) for home in (output, *output.parents)}
    home = output if output.is_dir() else _nearest_existing(output)
    own = next(filter(os.path.isdir, places.values()), places[home])
    with ExitStack() as locks:
        try:
            locks.enter_context(_locked(own, seconds))
            for place in places.values():  # a run that began before a folder was made has its workspace higher up
                if place != own and os.path.isdir(place):
                    locks.enter_context(_locked(place, seconds))
            settle(output)
        except Timeout:
            raise CaliNetError(
                f"Another run is writing {path}. Wait until it has ended, or choose another output."
            ) from None
        except OSError as error:
            raise _unwritable(output, error) from None
        workspace = Workspace(output, own)
        for folder in _neighbours(workspace):
            with suppress(OSError), _locked(folder, 0):
                pass  # locking it tidies it
        yield workspace


@contextmanager
def scratch() -> Iterator[Path]:
    """A temporary folder. If its process is killed, the next call removes it."""
    with claimed(Path(gettempdir(), uuid.uuid4().hex)) as workspace:
        (workspace.folder / _DRAFT).mkdir()
        yield workspace.folder / _DRAFT


def recover(folder: Path) -> None:
    """Settle the files of a folder whose writer was killed while replacing them."""
    if os.path.isdir(folder / REPLACING):
        with claimed(folder):
            pass


def check_parent(output: Path) -> None:
    parent = _nearest_existing(output)
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise CaliNetError(f"{parent} is not a folder that you can write in. Choose another place.")


@contextmanager
def _locked(folder: Path, seconds: float) -> Iterator[None]:
    """Make and lock a workspace. It has no draft when the block begins, and only checkpoints outlast the block."""
    lock, deadline = FileLock(folder / "lock", thread_local=False), time.monotonic() + seconds
    while not lock.is_locked:
        try:
            if folder.is_symlink():
                raise OSError(f"{folder} is a link")
            folder.mkdir(exist_ok=True)
            lock.acquire(blocking=False)
        except (Timeout, FileNotFoundError):  # the second, if its last holder has just removed the folder
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.05)
    try:
        with suppress(OSError):  # some file systems keep no permissions
            folder.chmod(folder.stat().st_mode & ~0o077)
        shutil.rmtree(folder / _DRAFT, ignore_errors=True)
        (folder / ".gitignore").write_text("*\n")
        yield
    finally:
        shutil.rmtree(folder / _DRAFT, ignore_errors=True)
        for name in (".gitignore", "lock"):
            with suppress(OSError):  # Windows removes no open file, and there filelock does it on release
                (folder / name).unlink()
        lock.release()
        with suppress(OSError):
            folder.rmdir()


def _neighbours(workspace: Workspace) -> Iterator[Path]:
    """This user's other workspaces, beside this one or beside its output."""
    for home in {workspace.folder.parent, workspace.output.parent}:
        for folder in home.glob(f"{_WORKSPACE}-*"):
            with suppress(OSError):
                if folder != workspace.folder and folder.lstat().st_uid == workspace.folder.stat().st_uid:
                    yield folder


def _name(output: Path) -> str:
    """Of the workspace for an output, which is given relative to the folder that will hold the workspace."""
    name = f"{_WORKSPACE}-{'%'.join(output.parts)}" if output.parts else _WORKSPACE
    if len(encoded := os.fsencode(name)) <= _LONGEST_NAME:
        return name
    return f"{_WORKSPACE}-{hashlib.sha256(encoded).hexdigest()}"


def _nearest_existing(output: Path) -> Path:
    return next(parent for parent in output.resolve().parents if parent.exists())


def _unwritable(output: Path, error: OSError) -> CaliNetError:
    return CaliNetError(f"{output} could not be written: {error}. Free some space, or choose another place.")
