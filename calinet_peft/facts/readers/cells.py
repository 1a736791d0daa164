"""What people and programs write in a cell besides one plain value: lists, placeholders, footnote marks and guards."""

import ast
import json
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.library import find_relation
from calinet_peft.facts.readers.rows import Row
from calinet_peft.facts.relation import relation_key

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


_PLACEHOLDER = re.compile(
    r"""[(\[<]?
    (?: (?i: n/a | n\.\ ?a\.? | n/d | t\.?b\.?[acd]\.? | unknown | undefined | no\ data
           | to\ be\ (?:determined|announced) | not\ (?:available|applicable|known|specified|set) )
      | NULL | null | NaN | nan | NaT | \\N | [-‐‑–—−?]+ | \.{2,3} | … | \#{3,}
      | \#[A-Z]+(?:/0)?[!?] | \#N/A | \#NV | Err:\d{3}                       # a spreadsheet's errors
    ) [)\]>]?
    | <NA> | \((?i:blank|empty|none|missing)\)""",
    re.VERBOSE,
)
_NAME_OF_CODES = re.compile(r"code|iso|symbol|ticker|abbr|region|continent|alpha|country")
_CODE = re.compile(r"(?=.*[A-Z])[A-Z\d.-]{1,5}|0\d+|[^\W\d]{1,3}")


_MAY_HAVE_MARK = re.compile(r"[\[*†‡⁰¹²³⁴-⁹]")
_REFERENCE = r"\[(?:[1-9]\d{0,2}|[a-z]|(?i:note|nb|fn|n|lower-alpha) ?\w{1,3}|[a-z ]+ needed|[a-z ]+\?|update|edit)]"
_REFERENCES = re.compile(rf"(?<=[^\s\[])(?: ?{_REFERENCE})+(?=$|[\s,;|.)*†‡])")
_INDEXED = re.compile(r"[a-z]\w*[._]\w+(?:\[\w+])+|[a-z](?:\[\w+])+")  # sys.argv[1] and a[i] are code
_DAGGERS = re.compile(r"(?<=\S) ?[†‡]+$")
_NAME_OR_YEAR = r"(?P<value>(?:.*\W)?(?:[^\W\d_a-z][^\W\d_]{2,}\.?|\d{4}))"  # not A*, char*, km² or 10⁶
_STARS_OR_DIGITS = re.compile(rf"{_NAME_OR_YEAR} ?(?:\*{{1,3}}|[⁰¹²³⁴-⁹]{{1,2}}(?:,[⁰¹²³⁴-⁹]{{1,2}})*)")
_STARS_AFTER_FIGURE = re.compile(r"(?P<value>.*[\d)%]) ?\*{1,3}")
_BOLD = re.compile(r"\*\*(?P<value>[^*]+)\*\*")


REPORT_COLUMN = "wordings_asked"  # only a report's CSV has it
_FORMULA = re.compile(r"'*\s*[=+\-@＝＋－＠]")  # text that has the apostrophe already gets another, to lose again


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


# What people and programs write in a cell that has no value.


def is_placeholder(text: str) -> bool:
    return _PLACEHOLDER.fullmatch(text) is not None


def na_is_missing(relation: str, texts: Iterable[str]) -> bool:
    """Whether NA in a column is R's missing value, and not a code such as Namibia's. The other values tell."""
    others = [text for text in texts if text and text != "NA" and not is_placeholder(text)]
    if not others or _NAME_OF_CODES.search(relation_key(relation)):
        return False
    return 2 * sum(_CODE.fullmatch(text) is not None for text in others) < len(others)


# The marks that a table copied from an encyclopedia or a report has after its values.


def without_marks(text: str) -> str:
    """The text without marks such as [3] or †, and without Markdown's bold. Exponents and M*A*S*H stay."""
    if not _MAY_HAVE_MARK.search(text) or _INDEXED.fullmatch(text):
        return text
    bare = _DAGGERS.sub("", _REFERENCES.sub("", text))
    if bold := _BOLD.fullmatch(bare):
        bare = bold["value"].strip()
    elif (found := _STARS_OR_DIGITS.fullmatch(bare) or _STARS_AFTER_FIGURE.fullmatch(bare)) and "*" not in found[
        "value"
    ]:
        bare = found["value"] if len(found["value"]) > 1 else bare  # 5* is a rating
    return text if bare == text else without_marks(bare)


# The apostrophe that keeps a spreadsheet from running a cell, and that a report's CSV loses when it is read again.


def guarded(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def typed(text: str) -> str:
    """A text as it was before `guarded`."""
    return text.removeprefix("'") if _FORMULA.match(text) else text


def unguarded(rows: Iterable[Row]) -> Iterator[Row]:
    """The rows of a report's CSV as they were before `guarded`. Any others stay as typed."""

    def as_it_was(cell: object) -> object:
        return typed(cell) if isinstance(cell, str) else cell

    for row in rows:
        yield row._replace(cells=tuple(map(as_it_was, row.cells))) if REPORT_COLUMN in row.names else row
