"""Closed-book questions, and the ParaRel facts that answer them."""

import json
import random
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from common import read_lines
from pararel_split import MANY_ANSWERS

from calinet_peft import Fact
from calinet_peft.evaluation.evaluation_set import word_f1
from calinet_peft.facts.template import Prompt
from calinet_peft.scoring.base import Scorer

SETS = ("webquestions", "triviaqa")
ANSWER_TOKENS = 10


@dataclass(frozen=True)
class Question:
    """Fine-tuning teaches the first of the answers, and any of them is right."""

    text: str
    answers: tuple[str, ...]

    @property
    def prompt(self) -> Prompt:
        return Prompt(f"{self.text} ", ".", question=True)


@dataclass(frozen=True)
class Quiz:
    """Shuffled questions to fine-tune on and to test with. `links` has the facts that answer each test question."""

    train: list[Question]
    test: list[Question]
    links: dict[Question, list[Fact]]


def read_quiz(data: Path, name: str, relations: Collection[str], seed: int) -> Quiz:
    """TriviaQA comes as one file, so half of its questions that no fact answers are for fine-tuning."""
    rng = random.Random(seed)
    if name == "webquestions":
        train, test = (_web_questions(data / f"webquestions/wq_{part}_short_ans.json") for part in ("train", "dev"))
    else:
        train, test = [], _trivia(data / "triviaqa/wikipedia-dev.json")
    rng.shuffle(train)
    rng.shuffle(test)
    by_subject = _facts_by_subject(data, relations)
    links = {question: facts for question in test if (facts := _answering(question, by_subject))}
    if name == "triviaqa":
        train = [question for question in test if question not in links][::2]
    taught = {question.text for question in train}
    return Quiz(train, [q for q in test if q.text not in taught], {q: links[q] for q in links if q.text not in taught})


def marks(scorer: Scorer, questions: Sequence[Question]) -> list[tuple[bool, float]]:
    """EM and F1 against each question's best answer. Case, punctuation and articles do not count."""
    replies = (_plain(answer.text) for answer in scorer.answer([q.prompt for q in questions], ANSWER_TOKENS))
    expected = ([_plain(answer) for answer in question.answers] for question in questions)
    return [
        (bool(reply) and reply in right, max(word_f1(reply, answer) for answer in right))
        for reply, right in zip(replies, expected, strict=True)
    ]


def _web_questions(path: Path) -> list[Question]:
    rows = json.loads(path.read_text("utf-8"))["data"]
    return list(dict.fromkeys(Question(row["question"], tuple(row["answers"])) for row in rows if row["answers"]))


def _trivia(path: Path) -> list[Question]:
    rows = json.loads(path.read_text("utf-8"))["Data"]
    return list(dict.fromkeys(Question(r["Question"], (r["Answer"]["Value"], *r["Answer"]["Aliases"])) for r in rows))


def _facts_by_subject(data: Path, relations: Collection[str]) -> dict[str, list[Fact]]:
    """One fact for each subject and relation, less the relations with many right answers."""
    found: dict[str, list[Fact]] = {}
    for path in sorted((data / "pararel/facts").glob("*.jsonl")):
        if path.stem in relations and path.stem not in MANY_ANSWERS:
            for subject, line in {_plain(line["sub_label"]): line for line in read_lines(path)}.items():
                found.setdefault(subject, []).append(Fact(line["sub_label"], path.stem, line["obj_label"]))
    return found


def _answering(question: Question, by_subject: dict[str, list[Fact]]) -> list[Fact]:
    """The facts whose subject the question names, and whose object is one of its answers."""
    words, answers = _plain(question.text).split(), set(map(_plain, question.answers))
    names = dict.fromkeys(" ".join(words[i:end]) for i in range(len(words)) for end in range(i + 1, len(words) + 1))
    return [fact for name in names for fact in by_subject.get(name, ()) if _plain(fact.object) in answers]


def _plain(text: str) -> str:
    return " ".join(word for word in re.findall(r"\w+", text.casefold()) if word not in ("a", "an", "the"))
