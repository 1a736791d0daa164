"""What kind of thing a table's values are, as far as their spelling shows. The word lists are model-written."""

import json
import re
from collections.abc import Iterable
from functools import cache
from importlib.resources import files

from calinet_peft.facts.relation import Relation

_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?"
    r"|nov(?:ember)?|dec(?:ember)?)"
)
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_FIGURE = r"\d[\d,.' ]*"
_SCALE = r"(?:k|m|mn|b|bn|thousand|million|billion|trillion)"
_CURRENCY = r"(?:[a-z]{0,2}[$€£¥₹₩₽]|usd|eur|gbp|chf|jpy|cny|inr|cad|aud|dollars|euros|pounds|yen|rupees)"
_POST = (
    r"(?:c[efimopt]o|ciso|chro|[se]?vp|accountant|administrator|advis[eo]r|ambassador|analyst|architect|assistant"
    r"|associate|attorney|(?:arch)?bishop|cardinal|cashier|chair(?:man|woman|person)?|chancellor|chef|chief|clerk"
    r"|commissioner|congress(?:wo)?man|consultant|controller|coordinator|council?lor|counsel|designer|developer"
    r"|director|editor|emperor|empress|engineer|executive|founder|governor|head|intern|judge|justice|lawyer|lead"
    r"|leader|lecturer|manager|mayor|minister|nurse|officer|operator|owner|partner|premier|president|principal"
    r"|professor|programmer|receptionist|recruiter|representative|researcher|scientist|secretary|senator|sheriff"
    r"|speaker|specialist|supervisor|teacher|technician|treasurer|writer)"
)
_SPELLINGS = {  # the first that matches decides
    "year": r"1\d{3}|20\d\d",
    "date": rf"\d{{4}}-\d\d-\d\d.*|\d\d?[./]\d\d?[./]\d{{4}}|(?:{_DAY} )?{_MONTH}\.?(?: {_DAY})?,? \d{{4}}",
    "number": rf"[-+−~]?(?:{_CURRENCY} ?{_FIGURE}{_SCALE}?|{_FIGURE}{_SCALE}? ?(?:{_CURRENCY}|%)?)",
    "link": r"\S+@\S+\.\w+|(?:https?://|www\.)\S+",
    "post": rf"(?!the |an? )(?:[\w&./'-]+[ -]){{0,4}}{_POST}(?: i+|(?:,| of| for| to| at| -) .+| \(.+\))?"
    r"|pope|(?:king|queen|member|vp) of .+|[se]?vp .+",
    "code": r"python|java(?:script)?|typescript|c|c\+\+|c#|go|rust|ruby|php|swift|kotlin|scala|perl|haskell|fortran",
}
_PATTERNS = {kind: re.compile(pattern) for kind, pattern in _SPELLINGS.items()}
_TIME = re.compile(
    rf"\d|\b(?:{_MONTH}|\w*days?|tomorrow|tonight|spring|summer|autumn|fall|winter|christmas|easter|week|month"
    r"|quarter|year|century|age|era|period|antiquity|now|never|present)\b"
)
_AMOUNT = re.compile(
    r"\d|\b(?:zero|none|free|unlimited|half|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|(?:dozen|hundred|thousand|[mb]illion|minute|hour|day|week|year)s?)\b"
)
_LISTS = {"work": "work", "person": "person", "city": "place", "country": "place", "region": "place"}
_UNCERTAIN = {  # these would be taken for a place or a number, and are often somebody's name
    *("3m", "alexandria", "florence", "houston", "india", "israel", "jordan", "kendal", "kent", "lima", "london"),
    *("lyon", "milan", "paris", "santiago", "sofia", "sydney", "valencia"),
}

_FIGURES = {"year", "date", "number"}
_NOT_A_NAME = _FIGURES | {"link"}
_MISFITS = {
    # By the kind of a relation's answers.
    "place": _NOT_A_NAME | {"post", "person"},
    "person": _NOT_A_NAME | {"place"},
    "organisation": _NOT_A_NAME,
    "language": _NOT_A_NAME | {"code"},
    "number": {"date", "link"},
    "other": _FIGURES,
    # By its name.
    **dict.fromkeys(("job title", "position held"), _NOT_A_NAME | {"place", "person", "work"}),
    "position played": _NOT_A_NAME | {"place", "post"},
    **{name: set() for name in ("version", "dimensions", "warranty", "time zone", "opening hours", "stock ticker")},
    **{name: set() for name in ("colour", "has part", "part of", "named after", "nickname", "known for")},
}


def contradicts(relation: Relation, objects: Iterable[str]) -> bool:
    """Whether more than half of the distinct objects are clearly not what a built-in relation asks for.

    A name that the lists do not know is no evidence against a person or a place, and nothing contradicts a relation
    whose kind of answer is unknown.
    """
    texts = set(objects)
    return 2 * sum(_misfits(relation, text) for text in texts) > len(texts)


def kind_of(text: str) -> str:
    """One of year, date, number, link, post, code (a programming language), place, person and work. Else empty."""
    text = text.casefold()
    if known := _known_names().get(text):
        return known
    if kind := next((kind for kind, pattern in _PATTERNS.items() if pattern.fullmatch(text)), ""):
        return kind
    return "place" if _known_names().get(text.rpartition(", ")[2]) == "place" else ""


def _misfits(relation: Relation, text: str) -> bool:
    kind, text = kind_of(text), text.casefold()
    if relation.answer == "date":
        return not _TIME.search(text) or (kind == "number" and re.search(_CURRENCY, text) is not None)
    if relation.answer == "number" and not _AMOUNT.search(text):
        return True
    if relation.name == "email address":
        return "@" not in text
    if relation.name == "job title" and text.startswith(("the ", "a ", "an ")):
        return True
    if relation.answer in ("person", "organisation") and text in _UNCERTAIN:
        return False
    return kind in _MISFITS.get(relation.name, _MISFITS.get(relation.answer, ()))


@cache
def _known_names() -> dict[str, str]:
    names = json.loads((files("calinet_peft.facts") / "data" / "names.json").read_text("utf-8"))
    return {name.casefold(): kind for group, kind in _LISTS.items() for name in names[group]}
