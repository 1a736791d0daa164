"""A workbook stores 007 as 7 and 15% as 0.15. A cell's format tells what the sheet shows."""

import math
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction

from calinet_peft.facts.readers.rows import Unreadable
from calinet_peft.facts.readers.workbooks.date_formats import date_shown, is_date
from calinet_peft.facts.readers.workbooks.format_codes import Section, Token, UnknownFormat, sections_of
from calinet_peft.facts.readers.workbooks.sheet import Cell

_PLACES = ("0", "#", "?")
_ROUNDING = Context(prec=1000, rounding=ROUND_HALF_UP)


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
