"""The sets of whole sentences: the choices of CATs, BLiMP, SWAG and HellaSwag, and the events of PEP-3K."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from calinet_peft.analysis.probes.fields import Fields, lines_of
from calinet_peft.analysis.probes.items import ALL, Choice, Event, Question
from calinet_peft.errors import CaliNetError
from calinet_peft.facts.readers.text import TextFile

CATS_SEPARATOR = "\x01"

_WIKIHOW_TAG = re.compile(r"(\w?)\s*\[(?:header|title|step|substeps)\]")


_PARTS = ("subject", "verb", "object")


def cats_lines(file: TextFile) -> Iterator[Choice]:
    """A line has the right sentence's index and then the sentences; in the robustness tests, twice over."""
    for place, line in lines_of(file):
        parts = [part.strip() for part in line.rstrip(f"{CATS_SEPARATOR} \t").split(CATS_SEPARATOR)]
        if len(parts) < 3:
            raise CaliNetError(
                f"{place}: This is not a line of CATs. Give the right sentence's index and two or more sentences, "
                "with the character U+0001 between them."
            )
        halves = [parts[:3], parts[3:]] if len(parts) == 6 and parts[3] in ("0", "1") else [parts]
        rows = [Fields(place, {"label": half[0], "sentences": half[1:]}, file.name) for half in halves]
        yield Choice(rows[0].stem, tuple(map(_cats_question, rows)))


def cats_row(row: Fields) -> Choice:
    return Choice(row.subset(row.stem or ALL), (_cats_question(row),))


def blimp_row(row: Fields) -> Choice:
    question = Question("", (row.text("sentence_good"), row.text("sentence_bad")), 0)
    return Choice(row.subset(row.optional("UID") or row.stem or ALL), (question,))


def swag_row(row: Fields) -> Choice:
    context, endings = row.text("startphrase"), tuple(row.text(f"ending{i}") for i in range(4))
    return Choice(row.subset(ALL), (Question(context, endings, row.index("label", len(endings))),))


def hellaswag_row(row: Fields) -> Choice:
    """The subset is the text's source: activitynet or wikihow."""
    endings, begun = tuple(map(_untagged, row.texts("endings", 2))), row.optional("ctx_b")
    context = f"{row.text('ctx_a')} {begun[:1].upper()}{begun[1:]}" if "ctx_a" in row.values else row.text("ctx")
    context = ": ".join(filter(None, (row.optional("activity_label"), _untagged(context))))
    source, marked, _ = row.optional("source_id").partition("~")
    return Choice(
        row.subset(source if marked and source else ALL),
        (Question(context, endings, row.index("label", len(endings))),),
    )


def _cats_question(row: Fields) -> Question:
    """One file marks the end of a context with BERT's separator, which other models would read as text."""
    sentences = tuple(text.replace(" [SEP] ", " ") for text in row.texts("sentences", 2))
    return Question("", sentences, row.index("label", len(sentences)))


def _untagged(text: str) -> str:
    """wikiHow's parts as running text. A heading gets the full stop that it lacks."""
    return " ".join(_WIKIHOW_TAG.sub(lambda tag: f"{tag[1]}. " if tag[1] else " ", text).split())


# PEP-3K: events of a subject, a verb and an object, each physically plausible or not.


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
