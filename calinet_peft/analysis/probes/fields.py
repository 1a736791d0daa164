"""The rows of a probe's file, in whichever format, and their fields."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from calinet_peft.errors import CaliNetError, at
from calinet_peft.facts.readers.columns import quoted_names
from calinet_peft.facts.readers.json_records import is_json, read_records
from calinet_peft.facts.readers.parquet import is_parquet, read_parquet
from calinet_peft.facts.readers.rows import Record, Row, cell_text, numbered, within_limit
from calinet_peft.facts.readers.tables import find_header, read_rows
from calinet_peft.facts.readers.text import File, TextFile, as_text

_COLUMNS = {  # by which a CSV's header is told from a title
    *("sub_label", "obj_label", "template", "masked_sentence", "sentence_good", "sentence_bad", "subset"),
    *("startphrase", "ending0", "ending1", "ending2", "ending3", "subject", "verb", "object", "text", "label"),
}


@dataclass(frozen=True)
class Fields:
    """One row. `file` is empty for a row that was given in Python."""

    place: str
    values: Mapping[str, Any]
    file: str = ""

    @property
    def stem(self) -> str:
        return PurePosixPath(self.file).name.partition(".")[0]

    def optional(self, name: str) -> str:
        with at(self.place):
            return cell_text(self.values.get(name), name)

    def text(self, name: str) -> str:
        if not (text := self.optional(name)):
            raise self.lacks(name)
        return text

    def texts(self, name: str, least: int) -> tuple[str, ...]:
        """A list of at least so many texts."""
        if (value := self.values.get(name)) is None:
            raise self.lacks(name)
        with at(self.place):
            texts = tuple(cell_text(each, name) for each in value) if isinstance(value, list | tuple) else ()
        if len(texts) < least or not all(texts):
            raise self.error(f"{name!r} is {reprlib.repr(value)}. Give a list of {least} or more texts, none empty.")
        return texts

    def index(self, name: str, count: int) -> int:
        """The position of the right one among `count` options."""
        if not (text := self.optional(name)):
            raise self.error(f"The row has no {name!r}. Test splits hide theirs: give the validation split.")
        if text not in map(str, range(count)):
            hidden = " If this is a test split, which hides them so, give the validation split." if text == "-1" else ""
            raise self.error(f"The {name} is {text[:40]!r}. Give a number from 0 to {count - 1}.{hidden}")
        return int(text)

    def subset(self, default: str) -> str:
        return self.optional("subset") or default

    def lacks(self, name: str) -> CaliNetError:
        if name in self.values:
            return self.error(f"{name!r} is empty. Fill it in, or remove the row.")
        found = quoted_names(list(map(str, self.values)))
        return self.error(f"The row has no {name!r}, only {found}. Check that the data is that of this --task.")

    def error(self, message: str) -> CaliNetError:
        return CaliNetError(f"{self.place}: {message}")


def rows_of_file(file: File) -> Iterator[Fields]:
    """The rows of a JSON, Parquet or CSV file."""
    if is_parquet(file):
        return _named(read_parquet(file), file.name)
    text = as_text(file)
    if is_json(text):
        return _of_records(within_limit(read_records(text), file.name), file.name)
    header = find_header(text, lambda names: len(_COLUMNS.intersection(name.lower() for name in names)))
    if header is None:
        return iter(())
    header = header._replace(names=tuple(n.lower() if n.lower() in _COLUMNS else n for n in header.names))
    return _named(read_rows(text, header, None), file.name)


def rows_of_objects(rows: Any) -> Iterator[Fields]:
    """The rows of a `Dataset`, a DataFrame or a list of dicts."""
    if isinstance(rows, bytes | Mapping) or hasattr(rows, "read") or not isinstance(rows, Iterable):
        raise CaliNetError(
            f"Cannot read items from {reprlib.repr(rows)}. Pass a path, a list of dicts, or one split of a dataset."
        )
    if hasattr(rows, "itertuples"):
        frame: Any = rows
        rows = [{k: v.tolist() if hasattr(v, "tolist") else v for k, v in r.items()} for r in frame.to_dict("records")]
    elif hasattr(rows, "with_format"):
        rows = rows.with_format(None)
    return _of_records(numbered(within_limit(rows, "The data")), "")


def lines_of(file: TextFile) -> Iterator[tuple[str, str]]:
    """The place and the text of each line that has any."""
    lines = within_limit(file.text.split("\n"), file.name)
    return ((file.place(number), line) for number, line in enumerate(lines, 1) if line.strip())


def _named(rows: Iterable[Row], file: str) -> Iterator[Fields]:
    return (Fields(row.place, dict(zip(row.names, row.cells, strict=True)), file) for row in rows)


def _of_records(records: Iterable[Record], file: str) -> Iterator[Fields]:
    for place, value in records:
        if not isinstance(value, Mapping):
            raise CaliNetError(
                f"{place}: {reprlib.repr(value)} is not a row. Give each item as a dict (a JSON object)."
            )
        yield Fields(place, value, file)
