"""A cell that holds several values."""

import ast
import json
import re
import reprlib
from collections.abc import Iterable, Mapping
from itertools import pairwise

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.library import find_relation

_WRITTEN_LIST = re.compile(r"""\[\s*(?:["'].*["']\s*)?\]""", re.DOTALL)
_BULLET = re.compile(r"^(?:[-*•·] |•|\d{1,2}[.)] )")
_RUNS_ON = re.compile(r"(?:[,&/(–-]|\b(?:of|the|and|for|in|at|de|von|van))$")
_OUTSIDE_BRACKETS = r"(?![^()]*\))"
_SEPARATOR = re.compile(rf"[;|；、•]{_OUTSIDE_BRACKETS}| [/·] {_OUTSIDE_BRACKETS}")
_COMMA = re.compile(rf"(?<!\d),(?: ?and )?{_OUTSIDE_BRACKETS}")
_AND = re.compile(rf" (?:and|&) {_OUTSIDE_BRACKETS}")
_TAIL_OF_NAME = re.compile(r"(?:Jr|Sr|Inc|Ltd|LLC|Co|Corp|PhD|I+|The)\.?|.* (?:of|of the)")
# The objects of these relations have no comma in their own names.
_COMMA_LISTS = (
    *("languages spoken", "official language", "occupation", "field of work", "instrument", "genre", "has part"),
    *("shares border with", "diplomatic relation", "hobby"),
)


def as_list(value: object) -> list[object] | None:
    """The items of a list, also of one that JSON or pandas wrote as text. None for a single value."""
    if not isinstance(value, str):
        return list(value) if isinstance(value, Iterable) and not isinstance(value, bytes | Mapping) else None
    if "[" in value and _WRITTEN_LIST.fullmatch(value.strip()):
        for parse in (json.loads, ast.literal_eval):
            try:
                return list(parse(re.sub(r"'\s+'", "', '", value.strip())))  # numpy writes no commas
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                continue
    return None


def split_objects(text: str, relation: str) -> list[str]:
    """The objects in a cell, for a relation that allows many."""
    parts = (part for line in _lines(text) for part in _SEPARATOR.split(line))
    return [item for part in parts for item in _split_at_commas(part, relation)]


def check_one_object(text: str, relation: str) -> None:
    """Refuse names on lines of their own, which would be run together into one."""
    lines = _lines(text)
    if any(above[-1] not in ".!?:;" and below[0].isupper() for above, below in pairwise(lines)):
        marking = json.dumps({"relation": relation or "NAME", "many": True}, ensure_ascii=False)
        raise CaliNetError(
            f"The cell has the lines {reprlib.repr(lines)}. If they are one answer, write it on one line. "
            f"If each is an answer, put the line {marking} in --templates."
        )


def _lines(text: str) -> list[str]:
    """The lines without their bullets. One that only carries on the line above is joined to it."""
    lines: list[str] = []
    found = [line.strip() for line in text.splitlines() if line.strip()]
    for line in found:
        is_aside = line[0] == "(" or (line[0].islower() and bool(lines) and lines[-1][0].isupper())
        if lines and (is_aside or _RUNS_ON.search(lines[-1])):
            lines[-1] += f" {line}"
        else:
            lines.append(_BULLET.sub("", line) or line if len(found) > 1 else line)
    return lines


def _split_at_commas(text: str, relation: str) -> list[str]:
    """A comma separates only where it is unlikely to be part of a name, as it is in "Portland, Oregon"."""
    known = find_relation(relation)
    name, kind = (known.name, known.answer) if known else ("", "")
    parts = [part.strip() for part in _COMMA.split(text) if part.strip()]
    if kind in ("language", "person") and (len(parts) > 1 or " and " in text):
        parts = [each for part in parts for each in _AND.split(part)]
    if any(_TAIL_OF_NAME.fullmatch(part) for part in parts) or (
        parts and " and " in parts[-1] and ", and " not in text
    ):
        return [text]
    are_names = kind == "person" and all(" " in part for part in parts)
    is_unspaced = "," in text and ", " not in text
    return parts if name in _COMMA_LISTS or are_names or is_unspaced else [text]
