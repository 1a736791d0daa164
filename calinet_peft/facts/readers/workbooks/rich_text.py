"""A cell whose text is partly raised or struck out."""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

_RAISED = str.maketrans("0123456789+-−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻")
_EXPONENT = re.compile(r"[-+−]?\d+[-+]?|[-+]")
_BASE = re.compile(r"(?:(?<![^\W\d])(?![A-Z]{2})[^\W\d]{1,2}|(?<![\d.,])(?:10|\d))$")  # km, Ca, 10, 2
_MARK = re.compile(r"[\d\s,*†‡§()–-]+|\(?[a-z]\)?|(?:\[[^]]*]\s*)+")
_FRENCH_ORDINAL = re.compile(r"(?:\b\d{1,2}|\b[IVX]+)e")


class Run(NamedTuple):
    """A stretch of text in one font."""

    text: str
    raised: bool = False
    struck: bool = False


def as_plain(runs: Iterable[Run]) -> tuple[str, bool]:
    """The text without struck-out words and raised footnote marks, and whether it had any. Exponents stay raised."""
    text, trimmed = "", False
    for (raised, struck), group in groupby(runs, key=lambda run: run[1:]):
        part = "".join(run.text for run in group)
        if struck:
            text += " " * (part != part.strip())
            trimmed |= bool(part.strip())
        elif not raised or not part.strip() or not text.strip():
            text += part
        elif _EXPONENT.fullmatch(part) and _BASE.search(text[-8:]):
            text += part.translate(_RAISED)
        elif _MARK.fullmatch(part.strip()) and not _FRENCH_ORDINAL.fullmatch(text.split()[-1] + part):
            text += " " * part.endswith(" ")
            trimmed = True
        else:
            text += part
    return text.strip(), trimmed
