"""Read each task's set and draw its items, once for any number of models."""

import os
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from calinet_peft.analysis.probes.choices import (
    CATS_SEPARATOR,
    blimp_row,
    cats_lines,
    cats_row,
    event_lines,
    event_row,
    hellaswag_row,
    swag_row,
)
from calinet_peft.analysis.probes.fields import Fields, lines_of, rows_of_file, rows_of_objects
from calinet_peft.analysis.probes.files import files_at, sample_file
from calinet_peft.analysis.probes.items import ANSWERS, TASKS, Cloze, Event, Item, ProbeSet, task_name
from calinet_peft.analysis.probes.lama import read_clozes
from calinet_peft.errors import CaliNetError
from calinet_peft.facts.readers.columns import quoted_names
from calinet_peft.facts.readers.text import File, TextFile, as_text, read_file

_ROWS: dict[str, Callable[[Fields], Item]] = {
    "cats": cats_row,
    "blimp": blimp_row,
    "swag": swag_row,
    "hellaswag": hellaswag_row,
    "pep3k": event_row,
}
_LINES: dict[str, Callable[[TextFile], Iterator[Item]]] = {"cats": cats_lines, "pep3k": event_lines}
_SAMPLE = "With no data given, the built-in sample was used. It is small and model-written: a check, not a benchmark."


def read_sets(
    task: str | Iterable[str], data: Any = None, limit: int | None = None, seed: int = 0, vocabulary: Any = None
) -> list[ProbeSet]:
    """The sets of one task or several. The arguments are those of `probe`."""
    tasks = _tasks(task)
    if limit is not None and (not isinstance(limit, int) or limit < 1):
        raise CaliNetError(f"`limit` is {limit!r}. Give a whole number, 1 or more.")
    if vocabulary is not None and "lama" not in tasks:
        raise CaliNetError("A vocabulary is for the task lama alone. Add that task, or leave the vocabulary out.")
    sources = _sources(tasks, data)
    return [_read(name, sources[name], limit, seed, vocabulary if name == "lama" else None) for name in tasks]


def drawn(items: Sequence[Item], limit: int | None, seed: int) -> list[Item]:
    """At most `limit` items of each subset, in their order.

    A subset's draw depends on no other, and lies within any larger one. Events keep the shares of their labels.
    """
    if limit is None:
        return list(items)
    strata = defaultdict(list)
    for i, item in enumerate(items):
        strata[item.subset, isinstance(item, Event) and item.plausible].append(i)
    turns: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for (subset, plausible), members in strata.items():
        random.Random(f"{seed} {subset} {plausible}").shuffle(members)
        turns[subset] += [(turn / len(members), i) for turn, i in enumerate(members)]
    return [items[i] for i in sorted(i for queue in turns.values() for _, i in sorted(queue)[:limit])]


def _tasks(task: str | Iterable[str]) -> list[str]:
    given = [task] if isinstance(task, str) or not isinstance(task, Iterable) else task
    names = [name for names in given for name in str(names).split(",")]
    tasks = list(map(task_name, names))
    if unknown := [name for name in names if task_name(name) not in TASKS]:
        raise CaliNetError(f"There is no task {unknown[0]!r}. Choose from {', '.join(TASKS)}.")
    if not tasks:
        raise CaliNetError(f"No task was given. Choose from {', '.join(TASKS)}.")
    return list(dict.fromkeys(tasks))


def _sources(tasks: list[str], data: Any) -> Mapping[str, Any]:
    if not isinstance(data, Mapping):
        if len(tasks) > 1 and not isinstance(data, str | os.PathLike | None):
            raise CaliNetError("Rows can serve one task. For several, give a dict from each task to its rows.")
        return dict.fromkeys(tasks, data)
    sources = {task_name(str(name)): source for name, source in data.items()}
    if missing := [task for task in tasks if task not in sources]:
        raise CaliNetError(
            f"The data is for {quoted_names(list(map(str, data)))}, and none is for {missing[0]}. Give each task its "
            'own; of a DatasetDict, give one split, such as data["validation"].'
        )
    return sources


def _read(task: str, source: Any, limit: int | None, seed: int, vocabulary: Any) -> ProbeSet:
    notes: list[str] = []
    paths: list[str] = []
    if source is None:
        name, items = "the built-in sample", list(_of_files(task, [sample_file(task)], notes))
        notes.append(_SAMPLE)
    elif isinstance(source, str | os.PathLike):
        if not (name := os.fspath(source)):
            raise CaliNetError(f"The path of the data for {task} is empty. Give one, or leave it out for the sample.")
        files, paths = files_at(task, name)
        items = list(_of_files(task, files, notes))
    else:
        name, items = "rows in memory", list(_of_rows(task, rows_of_objects(source), notes))
    if not items:
        raise CaliNetError(f"There is no item of {task} in {name}. Check the data.")
    if task == "pep3k" and len({item.plausible for item in items if isinstance(item, Event)}) < 2:
        raise CaliNetError(
            f"AUC needs plausible and implausible events, and {name} has one kind. Give the folder that holds both "
            "pos-all.txt and neg-all.txt."
        )
    settings: dict[str, object] = {"data": name, "limit": limit, "seed": seed}
    answers: dict[str, dict[str, None]] = defaultdict(dict)
    for item in items:
        if isinstance(item, Cloze):
            answers[item.subset][item.object] = None
    if task == "lama":
        named = isinstance(vocabulary, str | os.PathLike)
        settings["vocabulary"] = os.fspath(vocabulary) if named else None if vocabulary is None else "words in memory"
        paths += [os.fspath(vocabulary)] if named and vocabulary != ANSWERS else []
    known = {subset: tuple(words) for subset, words in answers.items()}
    return ProbeSet(task, drawn(items, limit, seed), settings, paths, notes, _words(vocabulary), known)


def _of_files(task: str, files: Iterable[File], notes: list[str]) -> Iterator[Item]:
    if task not in _LINES:
        yield from _of_rows(task, (row for file in files for row in rows_of_file(file)), notes)
        return
    for file in files:
        if ".txt" in file.name.lower() or file.data.lstrip()[1:2] == CATS_SEPARATOR.encode():
            yield from _LINES[task](as_text(file))
        else:
            yield from _of_rows(task, rows_of_file(file), notes)


def _of_rows(task: str, rows: Iterable[Fields], notes: list[str]) -> Iterable[Item]:
    return read_clozes(rows, notes) if task == "lama" else map(_ROWS[task], rows)


def _words(vocabulary: Any) -> Sequence[str] | None:
    if vocabulary is None or (isinstance(vocabulary, str) and vocabulary == ANSWERS):
        return vocabulary
    if isinstance(vocabulary, str | os.PathLike):
        vocabulary = [line.strip() for _, line in lines_of(as_text(read_file(vocabulary)))]
    words = tuple(vocabulary) if isinstance(vocabulary, Iterable) else ()
    if not words or not all(isinstance(word, str) for word in words):
        raise CaliNetError(f"The vocabulary has no words. Give a file with one on each line, a list, or {ANSWERS!r}.")
    return words
