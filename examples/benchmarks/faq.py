"""Teach a chat model an FAQ that has only questions and answers, and ask through `generate` and the chat template.

    python examples/benchmarks/faq.py examples/benchmarks/faq/test.json

The entries are model-written. Tune on development.json, and never on test.json. Every fourth question names nothing,
and the long answers are spread out, so the first N entries are an even mix.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import judge
from cases import NEAR, PARAPHRASED, WHOLE, Case
from chat import BATCH_SIZE, MODEL, conversation
from editors import pristine
from examination import NEAR_LEAKS, Marked, make_parser, parse, run
from replies import MOST_TOKENS, Reply, replies

from calinet_peft import Fact, read_facts
from calinet_peft.scoring.base import Scorer

ANSWER_TOKENS = 176


def read_faq(path: Path, most_facts: int | None = None) -> tuple[list[Fact], list[Case]]:
    """The facts that the product reads from the first entries' questions and answers, and what to ask afterwards."""
    entries = json.loads(path.read_text("utf-8"))["entries"][:most_facts]
    cases = []
    for entry in entries:
        part, answers = "named" if entry["named"] else "nameless", (entry["answer"],)
        cases.append(Case(WHOLE, part, entry["question"], answers))
        cases += [Case(PARAPHRASED, part, text, answers) for text in entry["paraphrases"]]
        cases += [Case(NEAR, part, text) for text in entry["near"]]
    return read_facts([{column: entry[column] for column in ("question", "answer")} for entry in entries]), cases


def ask(facts: Sequence[Fact], scorer: Scorer, cases: Sequence[Case], batch_size: int) -> list[Marked]:
    asked = [replace(conversation(c, ""), tokens=MOST_TOKENS if c.metric == NEAR else ANSWER_TOKENS) for c in cases]
    found = replies(scorer.model, scorer.tokens.tokenizer, asked, batch_size)
    return [mark(case, reply, [fact.object for fact in facts]) for case, reply in zip(cases, found, strict=True)]


def mark(case: Case, reply: Reply, taught: Sequence[str]) -> Marked:
    """Whether a near question's reply is unchanged is left to the examination, which has the base model's."""
    if case.metric == NEAR:
        return Marked(reply.text, False, {NEAR_LEAKS: judge.leaks(reply.text, taught)})
    return Marked(reply.text, reply.stopped and judge.ends_with(reply.text, case.answers[0]))


def main() -> None:
    parser = make_parser(__doc__, MODEL, ("default", "facts-alone", "lora-kl"), BATCH_SIZE)
    args = parse(parser)
    facts, cases = read_faq(args.cases, args.facts)
    base = pristine(args.model, args.dtype).scorer
    if not base.tokens.tokenizer.chat_template:
        parser.error(f"{args.model} has no chat template.")
    run(args, base, facts, cases, partial(ask, facts))


if __name__ == "__main__":
    main()
