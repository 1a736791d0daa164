"""What chat.py, blanks.py and faq.py share: their options, and the run that edits, merges and scores each model."""

import argparse
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import wikitext
from baselines import Schedule
from cases import KNOWN, LEAKS, NEAR, OTHERS, PARAPHRASED, TAUGHT, WAYS, WHOLE, Case
from common import machine
from editors import DTYPES, edit, merged, pristine, scoring
from judge import unchanged

from calinet_peft import Fact
from calinet_peft.models.hub import Source
from calinet_peft.models.loading import adapter_config, load
from calinet_peft.scoring.base import Scorer

SENTENCES, ABSTAINS, NEAR_LEAKS = "sentences", "abstains", "near questions leak"
METRICS = (*TAUGHT, LEAKS, KNOWN, OTHERS, SENTENCES, ABSTAINS, *WAYS, WHOLE, PARAPHRASED, NEAR, NEAR_LEAKS)
UNCHANGED = (OTHERS, NEAR)
NOT_FOR_BASE = (*WAYS, WHOLE, PARAPHRASED)  # it cannot know the answers, and its long replies take time


@dataclass(frozen=True)
class Marked:
    """A model's reply, whether it `says` one of its case's answers, and its marks for any further metrics."""

    reply: str
    says: bool
    further: Mapping[str, bool] = field(default_factory=dict)


Ask = Callable[[Scorer, Sequence[Case], int], list[Marked]]  # the last argument is the batch size


def make_parser(description: str | None, model: str, editors: Sequence[str], batch: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("cases", type=Path)
    add("--model", default=model, help="Default: %(default)s. With --adapter, always that adapter's base.")
    add("--dtype", choices=DTYPES, default="float32", help="Of the weights, to train and ask in. Default: %(default)s.")
    add("--editors", nargs="*", choices=editors, help="Default: default, or none with --adapter.")
    add("--adapter", type=Path, metavar="FOLDER", help="Score this saved adapter.")
    add("--output", type=Path, metavar="FOLDER", help="Keep each trained adapter, in FOLDER/EDITOR.")
    add("--merged", nargs="+", choices=DTYPES, default=[], help="Also score each merged model.")
    add("--wikitext", type=Path, metavar="FILE", help="Also give the ratio of perplexities on this text.")
    add("--replies", type=Path, metavar="FILE", help="Save each reply with its verdicts, as JSON Lines.")
    add("--no-noise", action="store_true", help="Do not score the base model again in other batches.")
    add("--facts", type=int, metavar="N", help="Use only the file's first N facts, for a trial.")
    add("--batch-size", type=int, default=batch, help="Default: %(default)s.")
    add("--lora-rate", type=float, default=Schedule.lora_rate, help="Default: %(default)s.")
    add("--kl-weight", type=float, default=Schedule.kl_weight, help="Default: %(default)s.")
    add("--epochs", type=int, default=Schedule.epochs, help="LoRA's cap: %(default)s.")
    add("--seed", type=int, default=0)
    return parser


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """The arguments, with those that depend on --adapter settled, and the file of replies emptied."""
    args = parser.parse_args()
    if args.dtype == "bfloat16" and "float32" in args.merged:
        parser.error("Weights in bfloat16 are merged in bfloat16. Leave out --merged float32, or --dtype.")
    if args.editors is None:
        args.editors = [] if args.adapter else ["default"]
    if args.adapter:
        if (config := adapter_config(Source.of(str(args.adapter)))) is None:
            parser.error(f"{args.adapter} holds no adapter.")
        args.model = config["base_model_name_or_path"]
    if args.replies:
        args.replies.write_text("")
    return args


def save_replies(path: Path | None, model: str, cases: Sequence[Case], rows: Sequence[Mapping[str, Any]]) -> None:
    """Add a line for each case, with what its row says of the reply."""
    if path is None:
        return
    with path.open("a", encoding="utf-8") as file:
        for case, row in zip(cases, rows, strict=True):
            asked = {name: value for name, value in vars(case).items() if value and name not in ("fact", "needs")}
            print(json.dumps({"model": model, **asked, **row}, ensure_ascii=False), file=file)


class Examination:
    """Scores models against the base model in one dtype, whose replies it gets first."""

    def __init__(self, args: argparse.Namespace, base: Scorer, cases: Sequence[Case], ask: Ask, dtype: str) -> None:
        self.args, self.base, self.ask = args, base, ask
        start = time.perf_counter()
        compared = [case for case in cases if case.metric in (KNOWN, *UNCHANGED)]
        self.before = dict(zip(compared, ask(base, compared, args.batch_size), strict=True))
        self.cases = [case for case in cases if case.metric != KNOWN or self.before[case].says]
        self.passages = wikitext.draw(args.wikitext, base) if args.wikitext else []
        self.perplexity = wikitext.perplexity(base, self.passages) if self.passages else 0.0
        known, listed = (sum(case.metric == KNOWN for case in each) for each in (self.cases, cases))
        says = f" says {known} of {listed} known facts;" if listed else ":"
        print(f"{args.model} in {dtype}{says} asked in {_since(start)}", flush=True)
        if not args.no_noise:
            self.score(f"base in {dtype}, in other batches", base, batch_size=args.batch_size * 2 // 3 + 1)

    def score(self, name: str, scorer: Scorer, ask: Ask | None = None, batch_size: int | None = None) -> None:
        """Print one model's metrics."""
        start = time.perf_counter()
        is_base = scorer is self.base and ask is None
        cases = [case for case in self.cases if not (is_base and case.metric in NOT_FOR_BASE)]
        marked = (ask or self.ask)(scorer, cases, batch_size or self.args.batch_size)
        rows = [self._row(case, each) for case, each in zip(cases, marked, strict=True)]
        save_replies(self.args.replies, name, cases, rows)
        print(f"\n{name}: scored in {_since(start)}", *_table(cases, [row["verdicts"] for row in rows]), sep="\n")
        if self.passages and scorer is not self.base:
            print(
                f"  WikiText-2 perplexity, x base {wikitext.perplexity(scorer, self.passages) / self.perplexity:13.4f}"
            )
        print(flush=True)

    def _row(self, case: Case, marked: Marked) -> dict[str, Any]:
        before = self.before.get(case)
        verdict = unchanged(marked.reply, before.reply) if before and case.metric in UNCHANGED else marked.says
        row = {"reply": marked.reply, "verdicts": {case.metric: verdict, **marked.further}}
        return row | ({"base_reply": before.reply} if before else {})


def run(
    args: argparse.Namespace,
    base: Scorer,
    facts: Sequence[Fact],
    cases: Sequence[Case],
    ask: Ask,
    untrained: Mapping[str, Ask] | None = None,
) -> None:
    """Score every model that the arguments name. An `untrained` editor is another way to ask the base model."""
    untrained = untrained or {}
    exams = {args.dtype: Examination(args, base, cases, ask, args.dtype)}
    for editor in filter(untrained.__contains__, args.editors):
        exams[args.dtype].score(editor, base, untrained[editor])
    for name, model in _adapted(args, facts, [editor for editor in args.editors if editor not in untrained]):
        exams[args.dtype].score(name, scoring(base, model.get_base_model()))
        for dtype, scorer in merged(model, base, args.merged):
            if dtype not in exams:
                exams[dtype] = Examination(args, pristine(args.model, dtype).scorer, cases, ask, dtype)
            exams[dtype].score(f"{name}, merged in {dtype}", scorer)
    print(machine())


def _adapted(args: argparse.Namespace, facts: Sequence[Fact], editors: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Each adapter's name and its PeftModel, over a base model of its own."""
    if args.adapter:
        yield str(args.adapter), load(args.adapter, dtype=args.dtype).adapted
    schedule = Schedule(lora_rate=args.lora_rate, epochs=args.epochs, kl_weight=args.kl_weight)
    for editor in editors:
        output = args.output and args.output / editor
        state = edit(editor, pristine(args.model, args.dtype), facts, None, args.seed, schedule, output)
        print(f"{editor}: taught {len(facts)} facts in {state.seconds:.0f} s ({state.note})", flush=True)
        yield editor, state.model


def _table(cases: Sequence[Case], verdicts: Sequence[Mapping[str, bool]]) -> Iterator[str]:
    """A line for each metric, and one under it for each of its parts."""
    for metric in METRICS:
        marks = [(case, each[metric]) for case, each in zip(cases, verdicts, strict=True) if metric in each]
        groups = {metric: [mark for _, mark in marks]} if marks else {}
        for case, mark in marks:
            if case.part and case.metric == metric:
                groups.setdefault(f"  {case.part}", []).append(mark)
        for label, group in groups.items():
            yield f"  {label:34} {sum(group) / len(group):8.1%}  {sum(group)}/{len(group)}"


def _since(start: float) -> str:
    return f"{time.perf_counter() - start:.0f} s"
