"""What all results share: they save as JSON, and some load again."""

import json
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from calinet_peft.errors import CaliNetError
from calinet_peft.storage import REPORT, RESULT_VERSION, PathLike, write_json

T = TypeVar("T")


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


def read_result(kind: type[T], path: PathLike, **unstored: Any) -> T:
    """A result from its JSON, or from the folder of an adapter. `unstored` gives the fields that JSON lacks."""
    from pydantic import TypeAdapter, ValidationError

    file = Path(path).expanduser()
    file = file / REPORT if file.is_dir() else file
    remedy = f"Give the JSON that a result of the class {kind.__name__} saved."
    try:
        stored = json.loads(file.read_bytes())
    except OSError as error:
        raise CaliNetError(f"Cannot read {file}: {error.strerror}. {remedy}") from None
    except (ValueError, RecursionError) as error:
        raise CaliNetError(f"{file} is not JSON: {error}. {remedy}") from None
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise CaliNetError(f"{file} has no format_version. {remedy}")
    if version > RESULT_VERSION:
        raise CaliNetError(f"{file} has format version {version}. Upgrade calinet-peft.")
    try:
        return TypeAdapter(kind).validate_python(stored | unstored)
    except ValidationError as error:
        first = error.errors()[0]
        raise CaliNetError(f"{file}, at {'.'.join(map(str, first['loc']))}: {first['msg']}. {remedy}") from None
