"""Progress bars, on standard error."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm.auto import tqdm

_shown = ContextVar("shown", default=False)


@contextmanager
def showing_progress(shown: bool) -> Iterator[None]:
    """Switch the bars on or off for the work inside."""
    token = _shown.set(shown)
    try:
        yield
    finally:
        _shown.reset(token)


def progress_is_shown() -> bool:
    return _shown.get()


def progress_note(text: str) -> None:
    """A line among the bars."""
    if _shown.get():
        tqdm.write(text, file=sys.stderr)


def progress_bar(label: str, total: int, done: int = 0) -> tqdm:
    """A bar for `total` steps, of which some may be `done` already. An empty label hides it."""
    return tqdm(
        desc=label.ljust(26),
        total=total,
        initial=done,
        disable=not (_shown.get() and label and total),
        mininterval=0.5,
        bar_format="{desc} {percentage:3.0f}%|{bar:20}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}]",
    )
