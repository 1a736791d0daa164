"""A user's own tests of a model: prompts, with what the reply must and must not say."""

import csv
import io
import json
import logging
import os
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.readers.cells import as_list, guarded, typed
from calinet_peft.facts.readers.columns import column_key, is_misspelling, quoted_names
from calinet_peft.facts.readers.refusals import Refusals
from calinet_peft.facts.readers.rows import Row, cell_text, check_text
from calinet_peft.facts.readers.sources import Layout, rows_of_table

logger = logging.getLogger(__name__)

_ASKING, _EXPECTING = ("prompt", "messages"), ("says", "never_says", "unchanged")
_COLUMNS = {column_key(name): name for name in (*_ASKING, *_EXPECTING, "system", "name")}
_YES, _NO = ("true", "yes", "y", "1", "x"), ("false", "no", "n", "0", "")
_ROLES = ("system", "user", "assistant")
_MESSAGE = '[{"role": "user", "content": "Hello"}]'
WRITTEN = (".jsonl", ".csv")


@dataclass(frozen=True)
class Case:
    """One test.

    Attributes:
        prompt: The user's last message, or a sentence with a blank.
        earlier: The messages before it, each a role and a text.
        says: The reply must state one of these.
        never_says: It must mention none of these.
        unchanged: It must be the base model's reply.
        origin: Where the row stood.
    """

    prompt: str
    earlier: tuple[tuple[str, str], ...] = ()
    says: tuple[str, ...] = ()
    never_says: tuple[str, ...] = ()
    unchanged: bool = False
    name: str = ""
    origin: str = field(default="", compare=False)

    def to_dict(self) -> dict[str, Any]:
        """The row that `read_cases` reads as this."""
        messages = [{"role": role, "content": text} for role, text in (*self.earlier, ("user", self.prompt))]
        asking = {"messages": messages} if self.earlier else {"prompt": self.prompt}
        expected = {"says": list(self.says), "never_says": list(self.never_says), "unchanged": self.unchanged}
        return {key: value for key, value in {"name": self.name, **asking, **expected}.items() if value}


CaseSource: TypeAlias = str | os.PathLike[str] | Iterable[Case | Mapping[str, Any]]
"""A path ("-" is standard input), a Hub address, or rows: dicts, a `Dataset` or a DataFrame."""


def read_cases(source: CaseSource, sheet: str | None = None, split: str | None = None) -> list[Case]:
    """Every row as a case, in order. One message lists all the rows that cannot be read."""
    if isinstance(source, list) and source and all(isinstance(row, Case) for row in source):
        return source
    cases, others = [], set()
    with Refusals() as refusals:
        name, rows = rows_of_table(source, Layout(_count_known, _check_header), refusals, sheet, split)
        for row in rows:
            with refusals.at(row.place):
                cases.append(_case_of(row))
            others |= {column for column in row.names if column and column_key(column) not in _COLUMNS}
    if not cases:
        raise CaliNetError(f"{name} is empty: it has no tests. Add a row with a prompt and what the reply says.")
    if others:
        logger.warning("Passed over %s in %s: tests have no such column.", quoted_names(sorted(others)), name)
    return cases


def check_written(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() not in WRITTEN:
        raise CaliNetError(f"Tests cannot be written as {os.fspath(path)}. End its name in {' or '.join(WRITTEN)}.")


def cases_as_text(cases: Sequence[Case], path: str | os.PathLike[str]) -> str:
    """JSON Lines, or a CSV whose cells no spreadsheet runs, as the path's ending says."""
    rows = [case.to_dict() for case in cases]
    if Path(path).suffix.lower() != ".csv":
        return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)

    def cell(value: Any) -> str:
        match value:
            case str():
                return guarded(value)
            case [str(one)] if guarded(one) == one and _texts(one, "answer") == (one,):
                return one
        return json.dumps(value, ensure_ascii=False)

    sheet = io.StringIO()
    writer = csv.DictWriter(sheet, ("name", *_ASKING, *_EXPECTING), quoting=csv.QUOTE_ALL)
    writer.writeheader()
    writer.writerows({key: cell(value) for key, value in row.items()} for row in rows)
    return "\ufeff" + sheet.getvalue()


def _count_known(names: Sequence[str]) -> int:
    return len(_COLUMNS.keys() & map(column_key, names))


def _check_header(names: Sequence[str]) -> None:
    """A check in a misspelt column would be skipped, and its test would pass."""
    keys = [column_key(name) for name in names]
    for name, key in zip(names, keys, strict=True):
        if key in _COLUMNS and keys.count(key) > 1:
            raise CaliNetError(f"The column {name!r} comes twice. Keep one, and put | between its answers.")
        meant = (_COLUMNS[known] for known in _COLUMNS if known != "name" and is_misspelling(name, known))
        if key not in _COLUMNS and (known := next(meant, None)):
            raise CaliNetError(f"The column {name!r} is not known. Rename it {known}, or else something unlike that.")
    for wanted in (_ASKING, _EXPECTING):
        if not set(keys).intersection(map(column_key, wanted)):
            raise CaliNetError(
                f"A test needs a column {' or '.join(wanted)}, and found {quoted_names(names)}. Add one."
            )


def _case_of(row: Row) -> Case:
    _check_header(row.names)
    cells = {_COLUMNS.get(column_key(name)): cell for name, cell in zip(row.names, row.cells, strict=True)}
    prompt, system, name = (_verbatim(cells.get(column), column) for column in ("prompt", "system", "name"))
    messages = _messages(cells.get("messages"))
    if bool(prompt) == bool(messages):
        raise CaliNetError(f"The row has {'both a prompt and' if prompt else 'no prompt and no'} messages. Give one.")
    if system and messages and messages[0][0] == "system":
        raise CaliNetError("The row has a system prompt, and so do its messages. Keep one.")
    *earlier, (_, last) = [("system", system)] * bool(system) + (messages or [("user", prompt)])
    says, never_says = (_texts(cells.get(column), column) for column in ("says", "never_says"))
    if (unchanged := cell_text(cells.get("unchanged"), "unchanged").casefold()) not in (*_YES, *_NO):
        raise CaliNetError(f"unchanged is {reprlib.repr(unchanged)}. Write true or false, or leave it empty.")
    if not (says or never_says or unchanged in _YES):
        raise CaliNetError("The row checks nothing. Fill in says or never_says, or set unchanged to true.")
    if both := set(says) & set(never_says):
        raise CaliNetError(f"{min(both)!r} is in both says and never_says. Take it out of one.")
    return Case(last, tuple(earlier), says, never_says, unchanged in _YES, name, row.place)


def _verbatim(cell: object, column: str) -> str:
    """A message keeps its lines, and may be as long as the model allows."""
    if not isinstance(cell, str):
        return cell_text(cell, column)
    check_text(cell, column)
    return typed(cell.strip())


def _texts(cell: object, column: str) -> tuple[str, ...]:
    items = as_list(cell)
    if items is None:
        items = list(cell.split("|")) if isinstance(cell, str) else [cell]
    return tuple(dict.fromkeys(filter(None, (cell_text(item, column) for item in items))))


def _messages(cell: Any) -> list[tuple[str, str]]:
    if isinstance(cell, str) and cell.strip():
        try:
            cell = json.loads(cell, strict=False)
        except (ValueError, RecursionError) as error:
            raise CaliNetError(f"The messages are not JSON ({error}). Write them as {_MESSAGE}.") from None
    if (items := as_list(cell)) is None:
        items = [cell] if isinstance(cell, Mapping) or cell_text(cell, "messages") else []
    messages = []
    for number, item in enumerate(items, 1):
        if not isinstance(item, Mapping) or item.get("role") not in _ROLES[number > 1 :]:
            roles = " or ".join(_ROLES[number > 1 :])
            raise CaliNetError(f"Message {number} needs the role {roles}. Write the messages as {_MESSAGE}.")
        if not (text := _verbatim(item.get("content"), "message")):
            raise CaliNetError(f"Message {number} has no content. Write the messages as {_MESSAGE}.")
        messages.append((item["role"], text))
    if messages and messages[-1][0] != "user":
        raise CaliNetError("The last message is not the user's. Take it out, and put the expected answer in says.")
    return messages
