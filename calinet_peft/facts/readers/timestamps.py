"""Dates as programs export them: a count since 1970, or a day with a midnight after it."""

import datetime
import re
from collections.abc import Iterable

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.library import find_relation
from calinet_peft.facts.relation import relation_key

_COUNT = re.compile(r"(-?[1-9]\d{8,18})(?:\.0)?")
_MIDNIGHT = re.compile(r"\+?(-?\d{4}-\d\d-\d\d)[T ]00:00(?::00(?:\.0+)?)?(?:Z|[+-]00:?00| UTC)?")
_SERIAL = re.compile(r"[1-5]\d{4}(?:\.\d+)?")
_FLOAT_YEAR = re.compile(r"(\d{4})\.0")
_NAME_OF_DATES = re.compile(  # not "sales to date" or "copies released"
    r"(?:.* )?(?<!\bto )(?:date|datetime|timestamp|birthday|since)|date .*|\w+ed (?:at|on)"
    r"|(?:last )?(?:year|died|created|updated|modified|released|published|joined|hired|opened|launched|listed)"
)
_MILLISECONDS = 86_400_000  # in a day
_UNITS = (_MILLISECONDS * 10**6, _MILLISECONDS * 1000, _MILLISECONDS, _MILLISECONDS // 1000)
_EPOCH = datetime.date(1970, 1, 1)
_DAYS = range((datetime.date(1000, 1, 1) - _EPOCH).days, (datetime.date(2500, 1, 1) - _EPOCH).days)


def holds_dates(relation: str) -> bool:
    """A loose name such as "deadline" is not enough, since a column of dates is refused if it holds bare counts."""
    known = find_relation(relation)
    if known and not known.loose:
        return known.answer == "date"
    return _NAME_OF_DATES.fullmatch(relation_key(relation)) is not None


def is_count(text: str) -> bool:
    return _COUNT.fullmatch(text) is not None


def unit_of(texts: Iterable[str], are_dates: bool) -> int | None:
    """How many of a column's counts make a day, if they all fall on a midnight.

    Where the column's name does not speak of dates, only pandas' milliseconds are taken for them, and not if they
    are all round numbers, as sums of money may be.
    """
    filled = [text for text in texts if text[-1:].isdigit() and text != "0"]
    counts = [int(found[1]) for text in filled if (found := _COUNT.fullmatch(text))]
    if not are_dates and (len(counts) < len(filled) or not any(count % 10**8 for count in counts)):
        return None
    units = _UNITS if are_dates else (_MILLISECONDS,)
    return next((unit for unit in units if all(n % unit == 0 and n // unit in _DAYS for n in counts)), None)


def from_count(text: str, unit: int | None) -> str:
    if unit is None:
        raise CaliNetError(
            f"{text} looks like a timestamp, whose day depends on its unit and time zone. Write it as a date "
            '(in pandas: to_json(date_format="iso")).'
        )
    return str(_EPOCH + datetime.timedelta(days=int(text.removesuffix(".0")) // unit))


def refuse_serial(text: str) -> None:
    """A spreadsheet's count of days starts in 1900 or in 1904, and a cell that lost its format does not say which."""
    if _SERIAL.fullmatch(text):
        raise CaliNetError(
            f"{text} looks like a spreadsheet's count of days. Format the cell as a date, and save again."
        )


def without_padding(text: str, are_dates: bool) -> str:
    """A day without its midnight, and a year without the ".0" that pandas gives a column with gaps."""
    found = _MIDNIGHT.fullmatch(text) or (_FLOAT_YEAR.fullmatch(text) if are_dates else None)
    return found[1] if found else text
