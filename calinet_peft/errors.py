"""The one exception that this package raises on purpose, and the helpers that word messages."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_MOST_LISTED = 20


class CaliNetError(ValueError):
    """Bad input or a failed run. The message names the cause, the place and the remedy."""


@contextmanager
def at(place: str) -> Iterator[None]:
    """Begin the message of any `CaliNetError` with the place that caused it."""
    try:
        yield
    except CaliNetError as error:
        raise CaliNetError(f"{place}: {error}") from None


def listed(items: Sequence[str], most: int = _MOST_LISTED) -> str:
    """The first items, and how many more there are."""
    return "; ".join(items[:most]) + (f"; and {len(items) - most:,} more" if len(items) > most else "")


def listed_places(places: Sequence[str]) -> str:
    """Such as "facts.csv, line 3; line 9"."""
    files = [place.rpartition(", ")[0] for place in places]
    pairs = zip(places, files, [None, *files], strict=False)
    return listed([place.removeprefix(f"{file}, ") if file == before else place for place, file, before in pairs])


def install_hint(extra: str) -> str:
    """The remedy for a package that only one of our extras installs."""
    return f'Run `pip install ".[{extra}]"` in a clone of calinet-peft.'


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
