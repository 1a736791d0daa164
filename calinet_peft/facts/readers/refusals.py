"""Collect the rows that cannot be read, so that one message gives them all."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType

from calinet_peft.errors import CaliNetError, listed_places

_MOST_CAUSES = 20


class Refusals:
    """A context that ends in one `CaliNetError` if any row was refused in it."""

    def __init__(self) -> None:
        self._places: dict[str, list[str]] = {}

    def add(self, place: str, cause: str) -> None:
        self._places.setdefault(cause, []).append(place)

    @contextmanager
    def at(self, place: str) -> Iterator[None]:
        """Note a `CaliNetError` as this row's, and go on after the block."""
        try:
            yield
        except CaliNetError as error:
            self.add(place, str(error))

    def __bool__(self) -> bool:
        return bool(self._places)

    def __enter__(self) -> "Refusals":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if not self._places or not isinstance(error, CaliNetError | None):
            return
        causes = [(cause, list(dict.fromkeys(places))) for cause, places in self._places.items()]
        lines = [f"{listed_places(places)}: {cause}" for cause, places in causes[:_MOST_CAUSES]]
        if others := [place for _, places in causes[_MOST_CAUSES:] for place in places]:
            lines.append(f"Also refused: {listed_places(others)}.")
        if (count := len({place for _, places in causes for place in places})) > 1:
            lines.insert(0, f"{count:,} rows cannot be read.")
        raise CaliNetError("\n".join([*lines, str(error)] if error else lines)) from None
