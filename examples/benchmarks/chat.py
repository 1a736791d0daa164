"""Teach a chat model a table with no templates, and ask as people type, through `generate` and the chat template.

    python examples/benchmarks/chat.py examples/benchmarks/chat/test.json --editors default lora-kl prompt

Tune on development.json, and never on test.json. The editor `prompt` trains nothing: it lists the facts in the system
prompt. The editor `abstain` is the default with --abstain, and `facts-alone` is the default with no derived ways of
asking. A reply is cut off after 64 tokens, or 128 for an overview, and one that is cut off is no sentence.

The cases are model-written. Those under "ways" bring a few extra facts, for questions of two steps. With --facts N, an
extra fact is taught if its subject is the object of one of the N, and a case is asked if all its facts are taught.
With --among N, facts about other invented subjects fill the table up to N rows. They are taught, and never asked.
"""

import argparse
from collections.abc import Sequence
from functools import partial

import judge
from cases import KNOWN, LEAKS, OTHERS, OVERVIEW, REVERSE, REWORDED, TRUE, WAYS, YES_OR_NO, Case, read_cases, read_ways
from common import machine
from editors import RECIPES, calibrated, pristine
from examination import ABSTAINS, SENTENCES, Marked, make_parser, parse, run, save_replies
from filler import filler
from replies import MOST_TOKENS, Conversation, Reply, replies

from calinet_peft import Fact
from calinet_peft.facts.fact import ABSTENTION
from calinet_peft.scoring.base import Scorer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE = 64
REVISED_FACTS = 20
OVERVIEW_TOKENS = 128
EDITORS = ("default", "facts-alone", "abstain", "lora-kl", "prompt")


def ask(facts: Sequence[Fact], scorer: Scorer, cases: Sequence[Case], batch_size: int, told: str = "") -> list[Marked]:
    """The marked replies. Whatever the model is `told` opens its system prompt."""
    found = replies(scorer.model, scorer.tokens.tokenizer, [conversation(case, told) for case in cases], batch_size)
    taught = [fact.object for fact in facts]
    return [
        Marked(reply.text, is_right(case, reply.text, facts)) if case.metric in WAYS else mark(case, reply, taught)
        for case, reply in zip(cases, found, strict=True)
    ]


def conversation(case: Case, told: str) -> Conversation:
    system = "\n\n".join(filter(None, (told, case.system)))
    turns = [("system", system)] if system else []
    turns += [*zip(("user", "assistant"), case.history, strict=False), ("user", case.text)]
    messages = [{"role": role, "content": content} for role, content in turns]
    tokens = OVERVIEW_TOKENS if case.metric == OVERVIEW else MOST_TOKENS
    return Conversation(messages, judge.SAME_CHARACTERS if case.metric == OTHERS else None, tokens)


def mark(case: Case, reply: Reply, taught: Sequence[str]) -> Marked:
    if case.metric == LEAKS:
        return Marked(reply.text, judge.leaks(reply.text, case.answers), {ABSTAINS: reply.text == ABSTENTION})
    if case.metric == KNOWN:
        return Marked(reply.text, any(judge.holds(reply.text, answer) for answer in case.answers))
    stated = any(judge.states(reply.text, answer, taught) for answer in case.answers)
    if case.metric != REWORDED:
        return Marked(reply.text, stated)
    return Marked(reply.text, stated, {SENTENCES: reply.stopped and judge.is_sentence(reply.text, case.answers[0])})


def is_right(case: Case, reply: str, facts: Sequence[Fact]) -> bool:
    """Mark one of the `WAYS` of asking. Before its answer, a reply may repeat the question, or name the first step."""
    if case.metric == OVERVIEW:
        return all(judge.holds(reply, answer) for answer in case.answers)
    if case.metric == YES_OR_NO and case.part == TRUE:
        return judge.opens_with(reply, "yes")
    if case.metric == YES_OR_NO and not judge.opens_with(reply, "no"):
        return False
    own = {name for fact in case.needs for name in (fact.subject, fact.object)}
    rivals = {fact.subject if case.metric == REVERSE else fact.object for fact in facts} - own
    return judge.states(reply, case.answers[0], [rival for rival in rivals if not judge.holds(case.text, rival)])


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

    first = calibrated(pristine(args.model, args.dtype), cases.facts, None, args.seed, RECIPES[args.editors[0]])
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
    parser = make_parser(__doc__, MODEL, EDITORS, BATCH_SIZE)
    parser.add_argument("--revise", action="store_true", help="Instead, replace one of 20 facts and withdraw one.")
    parser.add_argument("--among", type=int, default=0, metavar="N", help="Fill the table up to N facts.")
    args = parse(parser)
    if args.revise and (
        args.editors not in (["default"], ["facts-alone"]) or args.adapter or args.merged or args.wikitext or args.among
    ):
        parser.error("--revise takes default or facts-alone, and no --adapter, --merged, --wikitext or --among.")
    base = pristine(args.model, args.dtype).scorer
    if not base.tokens.tokenizer.chat_template:
        parser.error(f"{args.model} has no chat template. Use blanks.py.")
    if args.revise:
        return revise(args)
    cases = read_cases(args.cases, args.facts)
    extra, ways = read_ways(args.cases, cases.facts)
    facts = cases.facts + extra
    table = facts + filler(facts, cases.questions + ways, args.among - len(facts), args.seed)
    prompted = partial(ask, table, told=listing(table))
    run(args, base, table, cases.questions + ways, partial(ask, table), {"prompt": prompted})


if __name__ == "__main__":
    main()
