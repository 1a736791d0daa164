"""What a kill would leave on disk at each step of a write."""

import os
import shutil
from contextlib import contextmanager

import pytest

_STEPS = ("mkdir", "rmdir", "rename", "replace", "unlink", "link", "symlink")


@contextmanager
def at_every_step(action):
    """Call `action` before each change to a folder's entries, less the changes that it makes itself."""
    acting = []

    def watched(change):
        def step(*args, **kwargs):
            if not acting:
                acting.append(True)
                try:
                    action()
                finally:
                    acting.clear()
            return change(*args, **kwargs)

        return step

    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in _STEPS:
            monkeypatch.setattr(os, name, watched(getattr(os, name)))
        yield


@contextmanager
def copies(folder, into):
    """A list that gets a copy of the folder at each step. No handler of an exception has tidied these."""
    made = []
    with at_every_step(lambda: made.append(shutil.copytree(folder, into / str(len(made)), symlinks=True))):
        yield made


def visible(folder):
    """What a reader finds in a folder, less what is hidden."""
    files = (file for file in folder.rglob("*") if file.is_file())
    named = {file.relative_to(folder).as_posix(): file for file in files}
    return {name: file.read_bytes() for name, file in named.items() if not name.startswith(".calinet-")}
