"""The shorter names by which people call a table's subjects: a surname, or a company's name without its legal form."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

from calinet_peft.facts.fact import Fact
from calinet_peft.facts.wordings import Wordings

_LEGAL_FORM = re.compile(
    r"(?<![&,])(?<! and),? (?:Inc|Ltd|LLC|LLP|GmbH|Corp|Co|PLC|plc|AG|AB|BV|B\.V|NV|N\.V|SA|S\.A|Oy|Pty Ltd|Limited"
    r"|Corporation|Incorporated)\.?$"
)
_PERSON = re.compile(r"(?:[^\W\d_][\w'’.-]* ){1,2}(?P<surname>[^\W\d_][^\W\d_'’-]+(?:['’-][^\W\d_]+)*|[A-Z]['’]\w+)")


def short_names(facts: Mapping[Fact, Wordings], others: Iterable[Fact] = ()) -> dict[str, str]:
    """By subject, those that no other name or object holds, among these facts and the `others`."""
    kinds: dict[str, list[tuple[str, ...]]] = {}
    for fact, wordings in facts.items():
        kinds.setdefault(fact.subject, []).extend(filter(None, [wordings.subjects]))
    texts = {text for f in (*facts, *others) for text in (f.subject, f.object, *f.subject_aliases)}
    holders = Counter(run for text in texts for run in _runs(text))
    found = {subject: _shortened(subject, some) for subject, some in kinds.items()}
    return {subject: name for subject, name in found.items() if name and holders[_words(name)] == 1}


def _shortened(name: str, kinds: list[tuple[str, ...]]) -> str:
    """A subject is taken for a person if all its relations suit one, and one of them suits nothing else."""
    if (bare := _LEGAL_FORM.sub("", name)) != name:
        return bare
    is_person = ("person",) in kinds and all("person" in some for some in kinds)
    found = _PERSON.fullmatch(name) if is_person else None
    return found["surname"] if found and found["surname"][0].isupper() and not found["surname"].isupper() else ""


def _words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", text.casefold()))


def _runs(text: str) -> set[tuple[str, ...]]:
    """Of up to six words. An address such as ann.lee@example.org is no name."""
    words = () if "@" in text else _words(text)
    return {words[start : start + size] for start in range(len(words)) for size in range(1, 7)}
