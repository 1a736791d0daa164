"""A workbook stores 007 as 7 and 15% as 0.15. A cell's format tells what the sheet shows."""

import datetime
import math
import operator
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from calinet_peft.facts.readers.rows import Unreadable
from calinet_peft.facts.readers.workbooks.sheet import Cell

_TOKEN = re.compile(
    r""""(?P<quoted>[^"]*)" | \\(?P<escaped>.) | (?P<padding>[_*].) | (?P<end>;)
      | \[\$(?P<currency>[^]-]*)(?:-(?P<locale>[^]]*))?] | \[(?P<test>[<>=]{1,2})\s*(?P<limit>-?\d+(?:\.\d+)?)]
      | (?P<colour>\[(?:black|blue|cyan|green|magenta|red|white|yellow|color\s*\d+)])
      | (?P<code>general | \[(?:h+|m+|s+)] | am/pm | a/p | e[+-] | y+ | m+ | d+ | h+ | s+ | [0\#?.,%/@])
      | (?P<unknown>\[[^]]*] | [beg] | a{3}) | (?P<bare>.)""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_TESTS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "=": operator.eq, "<>": operator.ne}


_PLACES = ("0", "#", "?")
_ROUNDING = Context(prec=1000, rounding=ROUND_HALF_UP)


_MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_ENGLISH = re.compile(r"[0-9a-f]?[048c]09|en\b.*")
_SECONDS = {"h": 3600, "n": 60, "s": 1}  # n stands for minutes, which a format writes as it does months
_HALVES = ("am/pm", "a/p")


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


def as_shown(number: float, code: str | None, from_1904: bool = False) -> Cell:
    """A number as the sheet shows it. `code` is None for a format that depends on the computer's language."""
    try:
        if code is None or not math.isfinite(number):
            raise UnknownFormat
        section, sign = _choose(sections_of(code), number)
        if is_date(section):
            return date_shown(number, section, from_1904)
        size = abs(Decimal(number if isinstance(number, int) else f"{number:.15g}"))  # Excel keeps 15 digits
        text = _number_shown(size, section.tokens).strip()
    except (UnknownFormat, ArithmeticError):
        what = "its format" if code is None else f"the format {code!r}"
        return Unreadable(
            f"it is not clear how {what} shows {number}. Give the cell another format, or type it as text"
        )
    return sign + text if any(digit in text for digit in "123456789") else text


def _choose(sections: list[Section], number: float) -> tuple[Section, str]:
    """The section for this number, and the sign that the section does not show."""
    if any(section.conditions for section in sections):
        chosen = next((section for section in sections if section.admits(number)), None)
        if chosen is None:
            return sections_of("General")[0], "-" * (number < 0)
        for_negatives = bool(chosen.conditions) and not any(map(chosen.admits, (1e-9, 1e300, -number)))
    else:
        for_negatives = number < 0 and len(sections) > 1
        chosen = sections[1 if for_negatives else 2 if number == 0 and len(sections) > 2 else 0]
    by_colour_alone = chosen is not sections[0] and chosen.literal == sections[0].literal
    return chosen, "-" * (number < 0 and (by_colour_alone or not for_negatives))


def _number_shown(size: Decimal, tokens: list[Token]) -> str:
    codes = [token.code for token in tokens]
    size = size.scaleb(2 * codes.count("%"), _ROUNDING)
    if "general" in codes:
        return "".join(f"{size:f}" if token.code == "general" else token.text for token in tokens)
    if not set(codes) & set(_PLACES):
        return "".join(token.text for token in tokens)
    for position, code in enumerate(codes):
        if code in ("e+", "e-"):
            return _scientific(size, tokens[:position], tokens[position], tokens[position + 1 :])
        if code == "/" and position and codes[position - 1] in ("?", "#"):
            return _fraction(size, tokens[:position], tokens[position + 1 :])
    return _decimal(size, tokens)


def _decimal(size: Decimal, tokens: list[Token]) -> str:
    whole, decimals = _sides(tokens)
    is_grouped = False
    for side in (whole, decimals):
        places = [i for i, token in enumerate(side) if token.code in _PLACES]
        for i, token in enumerate(side):
            if token.code == "," and places and places[0] < i < places[-1]:
                is_grouped, side[i] = True, Token("")
            elif token.code == "," and places and i > places[-1] and not side[i - 1].text.strip("0#?"):
                size, side[i] = size.scaleb(-3, _ROUNDING), Token("")  # in thousands
    rounded = size.quantize(Decimal(1).scaleb(-_count(decimals)), context=_ROUNDING)
    digits, _, fraction = f"{rounded:f}".partition(".")
    fraction = fraction.rstrip("0").ljust(_count(decimals, "0"), "0")
    rest = iter(fraction)
    after = "".join(next(rest, "") if token.code in _PLACES else token.text for token in decimals)
    return _whole(digits.lstrip("0") if fraction else digits, whole, is_grouped) + "." * bool(fraction) + after


def _whole(digits: str, tokens: list[Token], is_grouped: bool = False) -> str:
    """Fill the places from the right. The first place takes any digits that are left over."""
    digits = digits.zfill(_count(tokens, "0")) if digits or _count(tokens, "0") else ""
    places = [i for i, token in enumerate(tokens) if token.code in _PLACES]
    texts = ["" if token.code in _PLACES else token.text for token in tokens]
    if is_grouped:
        digits = ",".join(digits[max(end - 3, 0) : end] for end in reversed(range(len(digits), 0, -3)))
    for i in [] if is_grouped else places[:0:-1]:
        digits, texts[i] = digits[:-1], digits[-1:]
    texts.insert(places[0] if places else len(texts), digits)
    return "".join(texts)


def _scientific(size: Decimal, mantissa: list[Token], mark: Token, exponent: list[Token]) -> str:
    whole, decimals = _sides(mantissa)
    step = max(_count(whole), 1)
    power = size.adjusted() // step * step if size else 0
    if size.scaleb(-power).quantize(Decimal(1).scaleb(-_count(decimals)), context=_ROUNDING) >= 10**step:
        power += step
    sign = "-" if power < 0 else "+" * (mark.code == "e+")
    return _decimal(size.scaleb(-power), mantissa) + mark.text[0] + sign + _whole(str(abs(power)), exponent)


def _fraction(size: Decimal, before: list[Token], after: list[Token]) -> str:
    start = len(before)
    while start and before[start - 1].code in _PLACES:
        start -= 1
    below = "".join(token.text for token in after)
    unit = below.lstrip("0123456789#?")
    below = below.removesuffix(unit)
    whole = int(size) if _count(before[:start]) else 0
    if below.isdigit() and int(below):
        top, bottom = round((size - whole) * int(below)), int(below)
    else:
        top, bottom = Fraction(size - whole).limit_denominator(max(10 ** len(below) - 1, 1)).as_integer_ratio()
    if _count(before[:start]) and top in (0, bottom):
        return _decimal(Decimal(whole + top // bottom), before[:start]).strip() or "0"
    return f"{_whole(str(whole or ''), before[:start]).strip()} {top}/{bottom}{unit}"


def _sides(tokens: list[Token]) -> tuple[list[Token], list[Token]]:
    """What stands before the decimal point, and after it."""
    point = next((i for i, token in enumerate(tokens) if token.code == "."), len(tokens))
    return tokens[:point], tokens[point + 1 :]


def _count(tokens: list[Token], *codes: str) -> int:
    return sum(token.code in (codes or _PLACES) for token in tokens)


# A workbook stores a date as a number of days. Its format tells which parts of the date are meant.


def is_date(section: Section) -> bool:
    return any(token.code.strip("[")[:1] in ("y", "m", "d", "h", "s") for token in section.tokens)


def date_shown(days: float, section: Section, from_1904: bool) -> str:
    """As the sheet shows it, except that a whole date which could be misread, such as 03/04/57, is 1957-03-04."""
    tokens = _with_minutes(section.tokens)
    places = sum(token.code == "0" for token in tokens)
    seconds = round(days * 86400, places)
    parts = {token.code[0]: len(token.code) for token in tokens if token.code[:1] in ("y", "m", "d")}
    if days < 0 and not parts:
        raise UnknownFormat
    # Excel counts a 29 February 1900, so its earlier days are one ahead.
    epoch = datetime.datetime(1904, 1, 1) if from_1904 else datetime.datetime(1899, 12, 31 if 0 < days < 60 else 30)
    moment = epoch + datetime.timedelta(seconds=seconds)
    is_english = all(map(_ENGLISH.fullmatch, section.locales))
    has_names = any(token.code.startswith(("mmm", "ddd")) for token in tokens)
    clock = [i for i, token in enumerate(tokens) if token.code[:1] in _SECONDS or token.code in _HALVES]
    date = ""
    is_spelt = is_english if parts.get("m", 0) > 2 else not section.literal.isascii() and not has_names
    if len(parts) == 3 and not (is_spelt and parts["y"] > 2):
        date, tokens = f"{moment:%Y-%m-%d} ", tokens[clock[0] : clock[-1] + 1] if clock and seconds % 86400 else []
    elif has_names and not is_english:
        raise UnknownFormat
    has_halves = any(token.code in _HALVES for token in tokens)
    decimals = iter(f"{moment.microsecond:06}".ljust(places, "0"))
    texts = (next(decimals) if token.code == "0" else _part(token, moment, seconds, has_halves) for token in tokens)
    return (date + "".join(texts)).strip()


def _with_minutes(tokens: list[Token]) -> list[Token]:
    """An m means minutes after hours, before seconds, and in brackets."""
    units = [(i, token.code.strip("[]")) for i, token in enumerate(tokens) if token.code.strip("[]").isalpha()]
    marked = list(tokens)
    for (_, before), (i, code), (_, after) in zip([(0, ""), *units], units, [*units[1:], (0, "")], strict=False):
        if code in ("m", "mm") and (before[:1] == "h" or after[:1] == "s" or tokens[i].code[0] == "["):
            marked[i] = Token(tokens[i].code.replace("m", "n"))
    return marked


def _part(token: Token, moment: datetime.datetime, seconds: float, has_halves: bool) -> str:
    unit, size = token.code[:1], len(token.code)
    if token.code in _HALVES:
        return token.text.split("/")[moment.hour >= 12]
    if unit == "[":
        return str(int(seconds // _SECONDS[token.code[1]])).zfill(size - 2)
    if unit == "y":
        return str(moment.year) if size > 2 else f"{moment.year % 100:02}"
    if unit in ("m", "d") and size > 2:
        name = _MONTHS[moment.month - 1] if unit == "m" else _DAYS[moment.weekday()]
        return name[: {3: 3, 5: 1}.get(size)]
    hour = (moment.hour - 1) % 12 + 1 if has_halves else moment.hour
    numbers = {"m": moment.month, "d": moment.day, "h": hour, "n": moment.minute, "s": moment.second}
    return str(numbers[unit]).zfill(min(size, 2)) if unit in numbers else token.text
