"""What people and programs write in a cell that has no value."""

import re
from collections.abc import Iterable

from calinet_peft.facts.relation import relation_key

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


def is_placeholder(text: str) -> bool:
    return _PLACEHOLDER.fullmatch(text) is not None


def na_is_missing(relation: str, texts: Iterable[str]) -> bool:
    """Whether NA in a column is R's missing value, and not a code such as Namibia's. The other values tell."""
    others = [text for text in texts if text and text != "NA" and not is_placeholder(text)]
    if not others or _NAME_OF_CODES.search(relation_key(relation)):
        return False
    return 2 * sum(_CODE.fullmatch(text) is not None for text in others) < len(others)
