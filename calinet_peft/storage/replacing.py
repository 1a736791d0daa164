"""Replace several files of a folder as one step, and leave the folder itself and its other files in place.

No system renames several files at once, but one link can stand for them all:

1. The old files are duplicated in `old`, the new ones lie in `new`, and the link `current` points to `old`.
2. Each file becomes a link through `current`, which changes nothing that a reader sees.
3. `current` is turned to `new`. That one rename is the replacement.
4. `settle` puts real files in place of the links, which again changes nothing that a reader sees.

Where there are no links, the old files leave with the config first, and the new ones come with the config last. No
loader opens the folder in between. After a kill, `settle` completes or undoes either kind of replacement.
"""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from calinet_peft.storage.names import CONFIGS, HIDDEN

REPLACING = f"{HIDDEN}replacing"


def replace_files(folder: Path, draft: Path, stale: Iterable[Path]) -> None:
    """Move a draft's files into a folder, and remove the `stale` ones, which are named relative to it."""
    swap = folder / REPLACING
    old, new, current = swap / "old", swap / "new", swap / "current"
    names = _config_last({*files_in(draft), *(name for name in stale if (folder / name).is_file())})
    for place in (folder / name for name in names):
        if place.is_dir() or not _is_within(place, folder):
            raise OSError(f"{place} is a folder, or lies behind a link to one")
    try:
        old.mkdir(parents=True)
        shutil.move(draft, new)
        if _made_link(current, "old"):
            for name in names:
                if (folder / name).is_file():
                    _duplicate(folder / name, old / name)
                _link(folder / name, current / name, swap)
            _link(current, new, swap)
        else:
            for name in reversed(names):
                if os.path.lexists(folder / name):
                    _move(folder / name, old / name)
            current.touch()
    finally:
        try:
            settle(folder)
        except KeyboardInterrupt:
            settle(folder)
            raise


def settle(folder: Path) -> None:
    """Finish a replacement that has passed its decisive step, and undo any other. It may be cut short itself."""
    swap = folder / REPLACING
    old, new, current = swap / "old", swap / "new", swap / "current"
    if swap.is_symlink() or not swap.is_dir():
        return
    decided = os.readlink(current) == "new" if current.is_symlink() else current.exists()
    chosen, other = (new, old) if decided else (old, new)
    for name in _config_last(files_in(chosen)):
        place = folder / name
        if _is_within(place, folder) and (_is_our_link(place) or not os.path.lexists(place)):
            _move(chosen / name, place)
    for name in files_in(other):
        if _is_our_link(folder / name):
            (folder / name).unlink()
        for parent in name.parents[:-1]:
            with suppress(OSError):  # it goes only if it is empty
                (folder / parent).rmdir()
    if other.is_dir():
        shutil.rmtree(other)  # first, or without `current` the old files would pass for those to put back
    shutil.rmtree(swap)


def files_in(folder: Path) -> list[Path]:
    """The files at any depth, named relative to the folder. No link to a folder is followed."""
    walk = () if folder.is_symlink() else os.walk(folder)
    return [Path(parent, name).relative_to(folder) for parent, _, names in walk for name in names]


def _config_last(names: Iterable[Path]) -> list[Path]:
    return sorted(names, key=lambda name: (name.name in CONFIGS, name))


def _is_within(place: Path, folder: Path) -> bool:
    return place.parent.resolve().is_relative_to(folder)


def _is_our_link(place: Path) -> bool:
    return place.is_symlink() and REPLACING in Path(os.readlink(place)).parts


def _made_link(place: Path, target: str) -> bool:
    if os.name == "nt":  # even an account that may make links cannot rename one over a link to a folder
        return False
    with suppress(OSError):
        place.symlink_to(target)
    return place.is_symlink()


def _link(place: Path, target: Path, swap: Path) -> None:
    """The link is relative, so that the folder can be moved or copied."""
    (swap / "link").symlink_to(os.path.relpath(target, place.parent))
    _move(swap / "link", place)


def _duplicate(file: Path, copy: Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(file.resolve(), copy)
    except OSError:
        shutil.copy2(file, copy)


def _move(file: Path, place: Path) -> None:
    place.parent.mkdir(parents=True, exist_ok=True)
    file.replace(place)
