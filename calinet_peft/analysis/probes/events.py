"""PEP-3K: events of a subject, a verb and an object, each physically plausible or not."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from calinet_peft.analysis.probes.fields import Fields, lines_of
from calinet_peft.analysis.probes.items import ALL, Event
from calinet_peft.errors import CaliNetError
from calinet_peft.facts.readers.text import TextFile

_PARTS = ("subject", "verb", "object")


def event_lines(file: TextFile) -> Iterator[Event]:
    """The file's name is the label of all its lines."""
    label = {"pos": "1", "neg": "0"}.get(PurePosixPath(file.name).name[:3].lower())
    if label is None:
        raise CaliNetError(f"{file.name} does not say if its events are plausible. Name it pos-all.txt or neg-all.txt.")
    return (event_row(Fields(place, {"text": line, "label": label})) for place, line in lines_of(file))


def event_row(row: Fields) -> Event:
    """The verbs are bare, and "can" makes a sentence of any of them."""
    words = row.text("text").split() if "text" in row.values else [row.text(part) for part in _PARTS]
    if len(words) != len(_PARTS):
        raise row.error(f"{' '.join(words)[:80]!r} is not an event. Give three words: a subject, a verb and an object.")
    return Event(row.subset(ALL), "The {} can {} the {}.".format(*words), row.index("label", 2) == 1)
