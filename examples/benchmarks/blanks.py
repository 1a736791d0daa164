"""The chat benchmark's facts, asked as statements with a blank, for masked, seq2seq and plain causal models.

    python examples/benchmarks/blanks.py examples/benchmarks/chat/test.json --model google-bert/bert-base-cased

Tune on development.json, and never on test.json. A causal model is asked only the statements that end in the blank.
"""

from collections.abc import Sequence
from functools import partial

import judge
from cases import LEAKS, Case, read_cases
from editors import pristine
from examination import Marked, make_parser, parse, run

from calinet_peft import Fact
from calinet_peft.facts.template import Prompt
from calinet_peft.scoring.answer import Answer
from calinet_peft.scoring.base import Scorer

MODEL = "google-t5/t5-small"
BATCH_SIZE = 128


def ask(facts: Sequence[Fact], scorer: Scorer, cases: Sequence[Case], batch_size: int) -> list[Marked]:
    """The marked answers. Each has room for any short object, so a masked model is not told its answer's length."""
    short = [fact.object for fact in facts if judge.opening(fact.object) == fact.object]
    by_room: dict[int, list[Case]] = {}
    for case in cases:
        room = 1 + max(len(scorer.tokens.of(space + text)) for text in (*short, *case.answers) for space in ("", " "))
        by_room.setdefault(room, []).append(case)
    answers: dict[Case, Answer] = {}
    for room, group in by_room.items():
        for start in range(0, len(group), batch_size):
            batch = group[start : start + batch_size]
            answers.update(zip(batch, scorer.answer([Prompt.parse(case.text) for case in batch], room), strict=True))
    return [mark(scorer, case, answers[case]) for case in cases]


def mark(scorer: Scorer, case: Case, answer: Answer) -> Marked:
    """A right answer must be exact. A leak may lie anywhere in the answer, spelled as the tokenizer spells it."""
    if any(scorer.says(answer, expected) for expected in case.answers):
        return Marked(answer.text, True)
    spelled = (scorer.tokens.text(scorer.tokens.of(judge.opening(taught))) for taught in case.answers)
    return Marked(answer.text, case.metric == LEAKS and any(judge.holds(answer.text, text) for text in spelled if text))


def main() -> None:
    args = parse(make_parser(__doc__, MODEL, ("default", "lora-kl"), BATCH_SIZE))
    cases, base = read_cases(args.cases, args.facts), pristine(args.model, args.dtype).scorer
    usable = [case for case in cases.blanks if base.supports(Prompt.parse(case.text))]
    run(args, base, cases.facts, usable, partial(ask, cases.facts))


if __name__ == "__main__":
    main()
