"""A workbook stores a date as a number of days. Its format tells which parts of the date are meant."""

import datetime
import re

from calinet_peft.facts.readers.workbooks.format_codes import Section, Token, UnknownFormat

_MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_ENGLISH = re.compile(r"[0-9a-f]?[048c]09|en\b.*")
_SECONDS = {"h": 3600, "n": 60, "s": 1}  # n stands for minutes, which a format writes as it does months
_HALVES = ("am/pm", "a/p")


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
