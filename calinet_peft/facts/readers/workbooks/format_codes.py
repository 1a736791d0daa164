"""The parts of a number format, such as `#,##0.00;[Red]-#,##0.00`."""

import operator
import re
from functools import lru_cache
from typing import NamedTuple

_TOKEN = re.compile(
    r""""(?P<quoted>[^"]*)" | \\(?P<escaped>.) | (?P<padding>[_*].) | (?P<end>;)
      | \[\$(?P<currency>[^]-]*)(?:-(?P<locale>[^]]*))?] | \[(?P<test>[<>=]{1,2})\s*(?P<limit>-?\d+(?:\.\d+)?)]
      | (?P<colour>\[(?:black|blue|cyan|green|magenta|red|white|yellow|color\s*\d+)])
      | (?P<code>general | \[(?:h+|m+|s+)] | am/pm | a/p | e[+-] | y+ | m+ | d+ | h+ | s+ | [0\#?.,%/@])
      | (?P<unknown>\[[^]]*] | [beg] | a{3}) | (?P<bare>.)""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_TESTS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "=": operator.eq, "<>": operator.ne}


class UnknownFormat(Exception):
    """What the sheet shows for a cell cannot be told."""


class Token(NamedTuple):
    """A code in lower case, such as "0" or "yyyy"; or, where that is empty, literal text."""

    code: str
    text: str = ""


class Section(NamedTuple):
    """The format of some of the values, such as the negative ones."""

    tokens: list[Token]
    conditions: list[tuple[str, float]]
    locales: list[str]

    def admits(self, number: float) -> bool:
        return all(_TESTS[test](number, limit) for test, limit in self.conditions)

    @property
    def literal(self) -> str:
        return "".join(token.text for token in self.tokens if not token.code).strip()


@lru_cache(maxsize=256)
def sections_of(code: str) -> list[Section]:
    """The sections that apply to numbers."""
    sections = [Section([], [], [])]
    for found in _TOKEN.finditer(code or "General"):
        section = sections[-1]
        if found["unknown"] or (found["test"] and found["test"] not in _TESTS):
            raise UnknownFormat
        if found["end"]:
            sections.append(Section([], [], []))
        elif found["test"]:
            section.conditions.append((found["test"], float(found["limit"])))
        elif found["code"]:
            section.tokens.append(Token(found["code"].lower(), found["code"]))
        elif text := found["quoted"] or found["escaped"] or found["currency"] or found["bare"]:
            section.tokens.append(Token("", text))
        if found["locale"]:
            section.locales.append(found["locale"].lower())
    numeric = [section for section in sections[:3] if Token("@", "@") not in section.tokens]
    return numeric or sections_of("General")
