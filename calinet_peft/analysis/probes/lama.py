"""LAMA's four sets. A row's own fields say which it belongs to, so a file may have any name and place."""

import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from calinet_peft.analysis.probes.fields import Fields
from calinet_peft.analysis.probes.files import TEMPLATES
from calinet_peft.analysis.probes.items import ALL, Cloze
from calinet_peft.errors import at
from calinet_peft.facts.library import find_relation
from calinet_peft.facts.readers.lama import relation_of_file
from calinet_peft.facts.template import BLANK, Prompt, parse_template

COMMONSENSE = ("conceptnet", "commonsense")  # the subsets that hold no facts

_GOOGLE_RE = {  # LAMA keeps these three in its code, not in its data
    "place_of_birth": "[X] was born in [Y] .",
    "date_of_birth": "[X] (born [Y]).",
    "place_of_death": "[X] died in [Y] .",
}
_MASK = "[MASK]"


def read_clozes(rows: Iterable[Fields], notes: list[str]) -> Iterator[Cloze]:
    """Any rows of relations.jsonl must come first. What the user should know is added to `notes`."""
    templates, seen, borrowed = dict(_GOOGLE_RE), set(), []
    for row in rows:
        if PurePosixPath(row.file).name == TEMPLATES:
            templates[row.text("relation")] = row.optional("template")
            continue
        answer, (subset, relation) = row.text("obj_label"), _membership(row)
        template = row.optional("template") or templates.get(relation)
        if not template and not {"masked_sentences", "masked_sentence"}.isdisjoint(row.values):
            yield _own_sentence(row, subset, relation, answer)
            continue
        if not template:
            template = templates[relation] = _built_in(row, relation)
            borrowed.append(relation)
        if "masked_sentence" in row.values and (uuid := row.optional("uuid")):
            if uuid in seen:  # `datasets` has a row for each sentence that bears a fact out
                continue
            seen.add(uuid)
        with at(row.place):
            wording = parse_template(template)
        subject = row.text("sub_label")
        yield Cloze(subset, subject, relation, answer, template, wording.about(subject))
    if borrowed:
        notes.append(
            f"No {TEMPLATES} beside the data words {', '.join(borrowed)}, so built-in wordings were used. "
            "The figures will differ from LAMA's."
        )


def _membership(row: Fields) -> tuple[str, str]:
    """The subset and the relation."""
    predicate = row.optional("pred")
    if relation := row.optional("predicate_id") or relation_of_file(row.file) or "":
        subset = f"trex/{relation}"
    elif named := [name for name in _GOOGLE_RE if predicate.endswith(name) or row.stem.startswith(name)]:
        subset, relation = f"google_re/{named[0]}", named[0]
    elif row.optional("sub_label") == "Squad":
        subset = "squad"
    elif re.fullmatch("(?:[A-Z][a-z]*)+", predicate):
        subset, relation = "conceptnet", predicate
    else:
        subset, relation = row.stem or ALL, predicate
    return row.subset(subset), relation


def _own_sentence(row: Fields, subset: str, relation: str, answer: str) -> Cloze:
    many = "masked_sentences" in row.values
    text = " ".join(row.texts("masked_sentences", 1)) if many else row.text("masked_sentence")
    if _MASK not in text or not text.replace(_MASK, "").strip():
        raise row.error(f"{text[:80]!r} is not a sentence with a blank. Write {_MASK} where the answer goes.")
    before, after, *later = text.split(_MASK)
    subject = "" if subset == "squad" else row.optional("sub_label") or row.optional("sub")
    return Cloze(subset, subject, relation, answer, text.replace(_MASK, BLANK), Prompt(before, after), tuple(later))


def _built_in(row: Fields, relation: str) -> str:
    if not relation:
        raise row.lacks("masked_sentences")
    if (known := find_relation(relation)) is None:
        raise row.error(f"{relation} has no template. Put LAMA's {TEMPLATES} beside the data, or add a 'template'.")
    return str(known.templates[0])
