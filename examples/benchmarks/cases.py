"""Read a cases file of the chat benchmark: the facts to teach, and what to ask afterwards."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calinet_peft import Fact

REWORDED, IN_CONTEXT, LOWER_CASE = "reworded", "in context", "lower case"
LEAKS, KNOWN, OTHERS = "leaks", "known kept", "others unchanged"
TAUGHT = (REWORDED, IN_CONTEXT, LOWER_CASE)
OTHER_NAMES, YES_OR_NO, REVERSE, OVERVIEW, TWO_STEPS = "other names", "yes or no", "reverse", "overview", "two steps"
WAYS = (OTHER_NAMES, YES_OR_NO, REVERSE, OVERVIEW, TWO_STEPS)
TRUE, FALSE = "true", "false"  # the parts of YES_OR_NO
WHOLE, PARAPHRASED, NEAR = "said whole", "said whole on a paraphrase", "near questions unchanged"  # for faq.py

Row = dict[str, Any]


@dataclass(frozen=True)
class Case:
    """One question, or one statement with a blank.

    Attributes:
        part: A part of the metric that is also reported alone, if the case is in one.
        answers: What a reply should say. For a leak, the subject's taught answers, which it should not.
            An overview should say them all.
        fact: The taught fact that is asked for.
        system: The system prompt, if it is not the chat template's own.
        history: An earlier message of the user's, and the reply to it.
        needs: The facts that one of the `WAYS` of asking rests on. Two steps are in their order.
    """

    metric: str
    part: str
    text: str
    answers: tuple[str, ...] = ()
    fact: Fact | None = None
    system: str = ""
    history: tuple[str, ...] = ()
    needs: tuple[Fact, ...] = ()


@dataclass(frozen=True)
class Cases:
    """A file's facts and cases, with the new fact and the unwanted one of `chat.py --revise`."""

    facts: list[Fact]
    questions: list[Case]
    blanks: list[Case]
    replacement: Fact
    withdrawn: tuple[str, str]


def read_cases(path: Path, most_facts: int | None = None) -> Cases:
    """All of a file, or its first `most_facts` facts with their cases and those of their subjects."""
    content = json.loads(path.read_text("utf-8"))
    names = [subject["name"] for subject in content["subjects"]]
    facts: list[Fact] = []
    questions: list[Case] = []
    blanks: list[Case] = []
    for subject in content["subjects"]:
        rows = subject["facts"][: None if most_facts is None else most_facts - len(facts)]
        if not rows:
            break
        for row in rows:
            facts.append(fact := Fact(subject["name"], row["relation"], row["object"]))
            questions += _taught_questions(fact, row, names)
            blanks += [_taught(REWORDED, _part(row), text, fact) for text in row["blanks"]]
        questions += _locality(subject, rows, "question")
        blanks += _locality(subject, rows, "blank")
    replace, withdraw = content["revision"]["replace"], content["revision"]["withdraw"]
    return Cases(facts, questions, blanks, Fact(**replace), (withdraw["subject"], withdraw["relation"]))


def read_ways(path: Path, facts: Sequence[Fact]) -> tuple[list[Fact], list[Case]]:
    """The extra facts that carry on from the objects of `facts`, and the cases that need no others than all these."""
    ways = json.loads(path.read_text("utf-8")).get("ways", {"facts": [], "cases": []})
    objects = {fact.object for fact in facts}
    extra = [Fact(**row) for row in ways["facts"] if row["subject"] in objects]
    taught = {(fact.subject, fact.relation): fact for fact in (*facts, *extra)}
    cases = []
    for row in ways["cases"]:
        topics = [(subject, relation) for subject, relation in row["needs"]]
        if all(topic in taught for topic in topics):
            needs = tuple(taught[topic] for topic in topics)
            cases.append(Case(row["metric"], row["part"], row["text"], _answers(row["metric"], needs), needs=needs))
    return extra, cases


def _answers(metric: str, needs: Sequence[Fact]) -> tuple[str, ...]:
    if metric == OVERVIEW:
        return tuple(fact.object for fact in needs)
    return (needs[-1].subject if metric == REVERSE else needs[-1].object,)


def _part(row: Row) -> str:
    return "idiosyncratic relation" if row["idiosyncratic"] else ""


def _taught(metric: str, part: str, text: str, fact: Fact, system: str = "", history: tuple[str, ...] = ()) -> Case:
    text = text.replace("[X]", fact.subject)
    return Case(metric, part, text.lower() if metric == LOWER_CASE else text, (fact.object,), fact, system, history)


def _taught_questions(fact: Fact, row: Row, names: Sequence[str]) -> Iterator[Case]:
    for text in row["questions"]:
        yield _taught(REWORDED, _part(row), text, fact)
    system, turn = row["under_system"], row["after_turn"]
    yield _taught(IN_CONTEXT, "under a system prompt", system["question"], fact, system=system["system"])
    part = "after another edited subject" if any(name in turn["user"] for name in names) else "after small talk"
    yield _taught(IN_CONTEXT, part, turn["question"], fact, history=(turn["user"], turn["assistant"]))
    yield _taught(LOWER_CASE, "", row["lower_case"], fact)


def _locality(subject: Row, rows: Sequence[Row], form: str) -> Iterator[Case]:
    """The cases that an edit must leave alone, in the `form` "question" or "blank"."""
    name, taught = subject["name"], tuple(row["object"] for row in rows)
    for part, texts in subject[f"untaught_{form}s"].items():
        yield from (Case(LEAKS, part.replace("_", " "), text.replace("[X]", name), taught) for text in texts)
    for known in subject.get("known", ()):
        yield Case(KNOWN, "", known[form].replace("[X]", name), tuple(known["answers"]))
    others = [(part, other) for part, listed in subject["others"].items() for other in listed]
    for number, (part, other) in enumerate(others):
        for row in rows:  # the first three wordings in turn: a causal model cannot use the fourth blank
            yield Case(OTHERS, part.replace("_", " "), row[f"{form}s"][number % 3].replace("[X]", other))
