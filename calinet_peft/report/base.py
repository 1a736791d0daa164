"""What all results share: they save as JSON, and some load again."""

from dataclasses import asdict, fields, is_dataclass
from typing import Any, Self

from calinet_peft.report.files import read_result
from calinet_peft.storage import PathLike, write_json


class Result:
    """A dataclass whose fields are its JSON's keys, less those that have `repr=False`."""

    def to_dict(self) -> dict[str, Any]:
        """The result as plain data."""
        return {f.name: _plain(getattr(self, f.name)) for f in fields(self) if f.repr}  # type: ignore[arg-type]

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the result as JSON."""
        write_json(path, self.to_dict(), overwrite)


class Loadable(Result):
    """A result that can be read back."""

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read what `save` or --json wrote. This loads no model."""
        return read_result(cls, path)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else value
