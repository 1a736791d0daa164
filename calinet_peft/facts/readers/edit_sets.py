"""The records of the published knowledge-editing sets: CounterFact, MQuAKE, zsRE, KnowEdit and WikiBio."""

import logging
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

from calinet_peft.errors import CaliNetError, listed
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.readers.cells import as_list
from calinet_peft.facts.readers.edit_layouts import REWRITE, WIKIBIO, Layout, layout_of
from calinet_peft.facts.readers.refusals import Refusals
from calinet_peft.facts.readers.rows import Row, cell_text
from calinet_peft.facts.readers.sources import FactSource, rows_of
from calinet_peft.facts.template import BLANK, SUBJECT, as_question, template_of_row

logger = logging.getLogger(__name__)

_PARAPHRASE_KEYS = ("paraphrase_prompts", "rephrase_prompt", "rephrase")
_MOST_LISTED = 5


_PLACE_OF_SUBJECT = re.compile(r"\{(?:subject|0)?\}")
_SENTENCE = re.compile(r"""(?:\S+ ){3,}\S+[.!]["”)]?""")


@dataclass(frozen=True)
class EditCase:
    """One record of a benchmark: the edit, and what it is scored with.

    Attributes:
        fact: The subject, the prompt and the new target. Training may see nothing else.
        old_object: The answer before the edit, if the record gives one.
        paraphrases: Other prompts that should now give the new target.
        neighbours: Prompts that the edit should leave alone, each with its right answer.
    """

    fact: Fact
    old_object: str | None
    paraphrases: tuple[str, ...]
    neighbours: tuple[tuple[str, str], ...]


def read_edit_cases(source: FactSource) -> list[EditCase]:
    """Read a benchmark's records, in input order. Their facts are those that `read_facts` gives.

    Raises:
        CaliNetError: There are no records, or one is malformed or of no known benchmark.
    """
    cases = []
    with Refusals() as refusals:
        name, rows = rows_of(source, refusals)
        for row in edits_of(rows, refusals):
            with refusals.at(row.place):
                cases.append(_to_case(row))
    if not cases:
        raise CaliNetError(f"{name} is empty: it has no records. Give a CounterFact, zsRE or KnowEdit file.")
    return cases


def is_edit_record(row: Row) -> bool:
    """Whether a row has the keys of a benchmark. One with an object column is an ordinary row."""
    return layout_of(row.names) is not None


def edits_of(rows: Iterable[Row], refusals: Refusals) -> list[Row]:
    """A row for each edit. Those whose new target is empty, as a few of zsRE's are, are left out with a warning."""
    skipped, kept = [], []
    for row in chain.from_iterable(map(_each_edit, rows)):
        if not is_edit_record(row):
            kept.append(row)
            continue
        with refusals.at(row.place):
            record, keys = _opened(row)
            if keys.new in record and not _new_target(record, keys):
                skipped.append(row.place)
            else:
                kept.append(row)
    if skipped and not kept:
        raise CaliNetError(f"{skipped[0]}: No record has a new target. Fill in 'target_new' (in zsRE, 'alt').")
    if skipped:
        logger.warning(
            "Skipped %s with an empty new target (%s). Fill in 'target_new' (in zsRE, 'alt') to have it taught.",
            "a record" if len(skipped) == 1 else f"{len(skipped):,} records",
            listed(skipped, _MOST_LISTED),
        )
    return kept


def fact_of_record(row: Row) -> Fact:
    """The subject, prompt and new target of a benchmark's record."""
    record, keys = _opened(row)
    subject, prompt = cell_text(record.get(keys.subject), "subject"), cell_text(record.get(keys.prompt), "prompt")
    target = _new_target(record, keys)
    for key, text in ((keys.subject, subject), (keys.prompt, prompt), (keys.new, target)):
        if not text:
            raise CaliNetError(f"The record has no {key!r}. Complete the record, or remove it.")
    prompt = as_prompt(prompt, subject, target, is_passage=keys is WIKIBIO)
    subject = _as_spelt_in(prompt, subject)
    if _holds_questions(record):
        prompt = _as_question(prompt, subject)
    template_of_row(prompt, subject)
    return Fact(subject, "", target, prompt, origin=row.place)


def _each_edit(row: Row) -> Iterator[Row]:
    """A record of MQuAKE holds several edits."""
    position = row.names.index(REWRITE) if REWRITE in row.names else None
    if position is None or not (edits := as_list(row.cells[position])):
        yield row
        return
    for number, edit in enumerate(edits, 1):
        yield Row(f"{row.place}, edit {number}", row.names, (*row.cells[:position], edit, *row.cells[position + 1 :]))


def _opened(row: Row) -> tuple[dict[str, Any], Layout]:
    """A record with all its keys on one level, and their names."""
    keys = layout_of(row.names)
    if keys is None:
        raise CaliNetError(
            f"The keys {reprlib.repr(list(row.names))} are not those of CounterFact, zsRE or KnowEdit. "
            f"Give records with 'target_new', with {REWRITE!r}, or with 'src' and 'alt', and no object column."
        )
    record: dict[str, Any] = dict(zip(row.names, row.cells, strict=True))
    rewrite = record.get(REWRITE, {})
    if not isinstance(rewrite, Mapping):
        raise CaliNetError(
            f"The {REWRITE} is {reprlib.repr(rewrite)}. Give one object with 'subject', 'prompt' and 'target_new'."
        )
    return {**record, **rewrite}, keys


def _new_target(record: Mapping[str, Any], keys: Layout) -> str:
    target = record.get(keys.new)
    return cell_text(target["str"] if isinstance(target, Mapping) and "str" in target else target, "new target")


def _as_spelt_in(prompt: str, subject: str) -> str:
    """The subject in the case and spacing that the prompt gives it, so that the prompt can stay as published."""
    if SUBJECT in str(template_of_row(prompt.removesuffix("."), subject)):
        return subject
    letters = " ?".join(map(re.escape, subject.replace(" ", "")))
    found = re.search(rf"(?<![\w\[]){letters}(?!\w)", prompt, re.IGNORECASE)
    return found[0] if found else subject


def _holds_questions(record: Mapping[str, Any]) -> bool:
    """Whether a record is zsRE's, whose prompts are all questions. KnowEdit's copy keeps the key "cond"."""
    return bool(record.get("src") or record.get("cond"))


def _as_question(prompt: str, subject: str) -> str:
    if "?" in prompt.replace(subject, "") or BLANK in prompt or prompt.endswith("?"):
        return prompt
    return f"{prompt if prompt.endswith(subject) else prompt.rstrip('. ')}?"


def _to_case(row: Row) -> EditCase:
    fact = fact_of_record(row)
    record, keys = _opened(row)
    old_object = next(_texts(record.get(keys.old), keys.old), None)
    paraphrases = [text for key in _PARAPHRASE_KEYS for text in _texts(record.get(key), key)]
    if _holds_questions(record):
        paraphrases = [_as_question(text, fact.subject) for text in paraphrases]
    return EditCase(fact, old_object, tuple(paraphrases), tuple(_neighbours(record, old_object)))


def _neighbours(record: Mapping[str, Any], old_object: str | None) -> Iterator[tuple[str, str]]:
    """Each prompt with the first of its answers. One that has no answer cannot be scored."""
    pairs = [
        (record.get("neighborhood_prompts"), old_object),
        (record.get("locality_prompt"), record.get("locality_ground_truth")),
        ([_as_question(text, "") for text in _texts(record.get("loc"), "loc")], record.get("loc_ans")),
        *((item.get("prompt"), item.get("ground_truth")) for item in _locality(record.get("locality"))),
    ]
    for prompts, answers in pairs:
        if answer := next(_texts(answers, "neighbour's answer"), None):
            yield from ((prompt, answer) for prompt in _texts(prompts, "neighbour's prompt"))


def _locality(value: object) -> Iterator[Mapping[str, Any]]:
    """KnowEdit's prompts with their answers, which it keeps in named groups."""
    if isinstance(value, Mapping) and "prompt" in value:
        yield value
    elif isinstance(value, Iterable) and not isinstance(value, str):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _locality(item)


def _texts(value: object, key: str) -> Iterator[str]:
    """Every text in a value, be it one, a list, a list of lists of aliases, or ROME's {"str": ..., "id": ...}."""
    if isinstance(value, Mapping) and "str" in value:
        value = value["str"]
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        for item in value:
            yield from _texts(item, key)
    elif text := cell_text(value, key):
        yield text


# A row's own prompt, in the forms that other editing tools use.


def as_prompt(prompt: str, subject: str, answer: str, is_passage: bool = False) -> str:
    """The prompt with its subject in place of {}, and with a blank after it if the answer is its next sentence."""
    if BLANK not in prompt and (is_passage or _continues(prompt, answer)):
        prompt = f"{prompt} {BLANK}"
    is_part_of_subject = _PLACE_OF_SUBJECT.search(subject) and subject in prompt
    if SUBJECT in prompt or is_part_of_subject or not _PLACE_OF_SUBJECT.search(prompt):
        return prompt
    spelt, marked = (_PLACE_OF_SUBJECT.sub(text.replace("\\", r"\\"), prompt) for text in (subject, SUBJECT))
    return spelt if template_of_row(spelt, subject) == template_of_row(marked, subject) else marked


def _continues(prompt: str, answer: str) -> bool:
    return bool(re.search(r"\w{4}\.$", prompt) and _SENTENCE.fullmatch(answer) and not as_question(prompt))
