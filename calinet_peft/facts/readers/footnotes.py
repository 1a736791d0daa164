"""The marks that a table copied from an encyclopedia or a report has after its values."""

import re

_MAY_HAVE_MARK = re.compile(r"[\[*†‡⁰¹²³⁴-⁹]")
_REFERENCE = r"\[(?:[1-9]\d{0,2}|[a-z]|(?i:note|nb|fn|n|lower-alpha) ?\w{1,3}|[a-z ]+ needed|[a-z ]+\?|update|edit)]"
_REFERENCES = re.compile(rf"(?<=[^\s\[])(?: ?{_REFERENCE})+(?=$|[\s,;|.)*†‡])")
_INDEXED = re.compile(r"[a-z]\w*[._]\w+(?:\[\w+])+|[a-z](?:\[\w+])+")  # sys.argv[1] and a[i] are code
_DAGGERS = re.compile(r"(?<=\S) ?[†‡]+$")
_NAME_OR_YEAR = r"(?P<value>(?:.*\W)?(?:[^\W\d_a-z][^\W\d_]{2,}\.?|\d{4}))"  # not A*, char*, km² or 10⁶
_STARS_OR_DIGITS = re.compile(rf"{_NAME_OR_YEAR} ?(?:\*{{1,3}}|[⁰¹²³⁴-⁹]{{1,2}}(?:,[⁰¹²³⁴-⁹]{{1,2}})*)")
_STARS_AFTER_FIGURE = re.compile(r"(?P<value>.*[\d)%]) ?\*{1,3}")
_BOLD = re.compile(r"\*\*(?P<value>[^*]+)\*\*")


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
