"""Teach a chat model a table with no templates, and ask as people type, through `generate` and the chat template.

    python examples/benchmarks/chat.py examples/benchmarks/chat/test.json --editors default lora-kl prompt

Tune on development.json, and never on test.json. The editor `prompt` trains nothing: it lists the facts in the system
prompt. The editor `abstain` is the default with --abstain. A reply is cut off after 64 tokens, and one that is cut off
is no sentence.
"""

import argparse
from collections.abc import Sequence
from functools import partial

import judge
from cases import KNOWN, LEAKS, OTHERS, REWORDED, Case, read_cases
from common import machine
from editors import calibrated, pristine
from examination import ABSTAINS, SENTENCES, Marked, make_parser, parse, run, save_replies
from replies import Conversation, Reply, replies

from calinet_peft import Fact
from calinet_peft.facts.fact import ABSTENTION
from calinet_peft.scoring.base import Scorer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE = 64
REVISED_FACTS = 20


def ask(facts: Sequence[Fact], scorer: Scorer, cases: Sequence[Case], batch_size: int, told: str = "") -> list[Marked]:
    """The marked replies. Whatever the model is `told` opens its system prompt."""
    found = replies(scorer.model, scorer.tokens.tokenizer, [conversation(case, told) for case in cases], batch_size)
    return [mark(case, reply, [fact.object for fact in facts]) for case, reply in zip(cases, found, strict=True)]


def conversation(case: Case, told: str) -> Conversation:
    system = "\n\n".join(filter(None, (told, case.system)))
    turns = [("system", system)] if system else []
    turns += [*zip(("user", "assistant"), case.history, strict=False), ("user", case.text)]
    messages = [{"role": role, "content": content} for role, content in turns]
    return Conversation(messages, judge.SAME_CHARACTERS if case.metric == OTHERS else None)


def mark(case: Case, reply: Reply, taught: Sequence[str]) -> Marked:
    if case.metric == LEAKS:
        return Marked(reply.text, judge.leaks(reply.text, case.answers), {ABSTAINS: reply.text == ABSTENTION})
    if case.metric == KNOWN:
        return Marked(reply.text, any(judge.holds(reply.text, answer) for answer in case.answers))
    stated = any(judge.states(reply.text, answer, taught) for answer in case.answers)
    if case.metric != REWORDED:
        return Marked(reply.text, stated)
    return Marked(reply.text, stated, {SENTENCES: reply.stopped and judge.is_sentence(reply.text, case.answers[0])})


def listing(facts: Sequence[Fact]) -> str:
    """The system prompt of the editor `prompt`."""
    lines = [f"The {fact.relation} of {fact.subject} is: {fact.object}" for fact in facts]
    rule = "These facts override what you know. Use one only if it answers the question, and reply in one sentence."
    return "\n".join(["You are a helpful assistant.", rule, *lines])


def revise(args: argparse.Namespace) -> None:
    """Calibrate some facts, then replace one and withdraw one, and see what else has moved."""
    cases = read_cases(args.cases, args.facts or REVISED_FACTS)
    by_topic, new = {(fact.subject, fact.relation): fact for fact in cases.facts}, cases.replacement
    old, gone = by_topic.get((new.subject, new.relation)), by_topic.get(cases.withdrawn)
    if old is None or gone is None:
        raise SystemExit(f"The facts to revise are not among the file's first {len(cases.facts)}. Give more --facts.")

    first = calibrated(pristine(args.model, "float32"), cases.facts, None, args.seed, {})
    print(f"Calibrated {len(cases.facts)} facts in {first.seconds:.0f} s", flush=True)
    before = [marked.reply for marked in ask(cases.facts, first.scorer, cases.questions, args.batch_size)]
    keeping = {"output": args.output / "revised", "overwrite": True} if args.output else {}
    second = calibrated(first, [new], None, args.seed, {"withdraw": [gone], **keeping})
    print(f"Replaced one and withdrew one in {second.seconds:.0f} s, {second.seconds / first.seconds:.0%} of that")
    after = [marked.reply for marked in ask(cases.facts, second.scorer, cases.questions, args.batch_size)]

    taught = [fact.object for fact in cases.facts]
    totals: dict[str, list[bool]] = {}
    rows = []
    for case, was, now in zip(cases.questions, before, after, strict=True):
        if case.fact == old:
            verdicts = {"new answer said": judge.states(now, new.object, taught)}
            verdicts["replaced answer still said"] = judge.leaks(now, [old.object])
        elif case.fact == gone:
            verdicts = {"withdrawn answer said before": judge.leaks(was, [gone.object])}
            verdicts["withdrawn answer still said"] = judge.leaks(now, [gone.object])
        else:
            changed = not judge.unchanged(now, was) if case.metric == OTHERS else now != was
            verdicts = {"other replies changed": changed}
        rows.append({"reply": now, "earlier_reply": was, "verdicts": verdicts})
        for name, verdict in verdicts.items():
            totals.setdefault(name, []).append(verdict)
    save_replies(args.replies, "revised", cases.questions, rows)
    print(*(f"  {name}: {sum(marks)}/{len(marks)}" for name, marks in sorted(totals.items())), machine(), sep="\n")


def main() -> None:
    parser = make_parser(__doc__, MODEL, ("default", "abstain", "lora-kl", "prompt"), BATCH_SIZE)
    parser.add_argument("--revise", action="store_true", help="Instead, replace one of 20 facts and withdraw one.")
    args = parse(parser)
    if args.revise and (args.editors != ["default"] or args.adapter or args.merged or args.wikitext):
        parser.error("--revise trains the default editor. Leave out --editors, --adapter, --merged and --wikitext.")
    base = pristine(args.model, "float32").scorer
    if not base.tokens.tokenizer.chat_template:
        parser.error(f"{args.model} has no chat template. Use blanks.py.")
    if args.revise:
        return revise(args)
    cases = read_cases(args.cases, args.facts)
    prompted = partial(ask, cases.facts, told=listing(cases.facts))
    run(args, base, cases.facts, cases.questions, partial(ask, cases.facts), {"prompt": prompted})


if __name__ == "__main__":
    main()
