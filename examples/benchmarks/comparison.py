"""Run each editor on one task, and print a row for each."""

import argparse
import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import wikitext
from baselines import Schedule
from common import TUNING_SEED, machine
from editors import DTYPES, EDITORS, RECIPES, State, Templates, edit, merged, pristine
from floor import Floor
from marking import Marks

from calinet_peft import Fact
from calinet_peft.runtime.hardware import bf16_is_fast
from calinet_peft.runtime.processes import is_main, process_count, together
from calinet_peft.scoring.base import Scorer

WIKITEXT, SECONDS, FLOORS = "WikiText ratio", "Seconds", "Floors"
_FORMATS = {WIKITEXT: ".4f", SECONDS: ".0f", FLOORS: ".1f"}


@dataclass(frozen=True)
class Task:
    """What the editors are given, and how a model is marked.

    Attributes:
        base: The unedited model's marks.
        details: A longer report on one of our adapters, to print under its row.
        revision: Facts that replace some of the others, in a second run on one of our adapters.
    """

    facts: Sequence[Fact]
    templates: Templates
    score: Callable[[Scorer], Marks]
    base: Marks
    details: Callable[[State], object] | None = None
    revision: Sequence[Fact] = ()


class Table:
    """Prints each row as soon as it is known. A column is a rate unless it is a cost."""

    def __init__(self, rates: Sequence[str]) -> None:
        self.columns = [*rates, *_FORMATS]
        self._print("Editor", self.columns, "")

    def row(self, name: str, figures: Mapping[str, float], note: str = "") -> None:
        cells = [format(figures[c], _FORMATS.get(c, ".1%")) if c in figures else "-" for c in self.columns]
        self._print(name, cells, note)

    def _print(self, name: str, cells: Sequence[str], note: str) -> None:
        padded = (cell.rjust(max(6, len(column))) for cell, column in zip(cells, self.columns, strict=True))
        show("  ".join([name.ljust(12), *padded, note]).rstrip())


def show(text: str) -> None:
    if is_main():
        print(text, flush=True)


def argument_parser(description: str | None, data: str, model: str, facts: int) -> argparse.ArgumentParser:
    """The options of every editing benchmark, with this one's name for its data and its defaults."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=existing, metavar=data)
    parser.add_argument("--wikitext", type=existing, required=True, metavar="FILE", help="WikiText-2's wiki.test.raw.")
    parser.add_argument("--wikitext-tokens", type=positive, default=wikitext.TOKENS, metavar="N")
    parser.add_argument("--model", default=model, help="Default: %(default)s.")
    parser.add_argument("--dtype", help="Load the model in this dtype, as for `calinet calibrate`.")
    parser.add_argument("--facts", type=positive, default=facts, help="Default: %(default)s.")
    parser.add_argument("--seed", type=int, default=1, help=f"The defaults were tuned on seed {TUNING_SEED}.")
    parser.add_argument("--editors", nargs="+", choices=EDITORS, default=["default"])
    parser.add_argument("--lora-rate", type=float, default=Schedule.lora_rate, help="Default: %(default)s.")
    parser.add_argument("--full-rate", type=float, default=Schedule.full_rate, help="Default: %(default)s.")
    parser.add_argument("--epochs", type=positive, default=Schedule.epochs, help="The baselines' cap: %(default)s.")
    return parser


def with_merging(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add the options that `compare` alone reads."""
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="Keep each trained adapter, in FOLDER/EDITOR.")
    parser.add_argument("--merged", nargs="+", choices=DTYPES, default=[], help="Also score each merged adapter.")
    return parser


def schedule_of(args: argparse.Namespace) -> Schedule:
    return Schedule(args.lora_rate, args.full_rate, args.epochs)


@together()
def compare(args: argparse.Namespace, prepare: Callable[[Scorer], Task], every_epoch: bool = False) -> None:
    """Print the table for the task that `prepare` makes with the base model.

    The processes of `accelerate launch` share the work of our editors and of marking. Each times the floor alone.

    Args:
        every_epoch: Give a baseline a row for each epoch, which shows when it was at its best.
    """
    if process_count() > 1 and (args.merged or not set(args.editors) <= set(RECIPES)):
        raise SystemExit("The baselines and --merged take one process. Run them without `accelerate launch`.")
    state = pristine(args.model, args.dtype)
    task = prepare(state.scorer)
    passages = wikitext.draw(args.wikitext, state.scorer, args.wikitext_tokens)
    perplexity = wikitext.perplexity(state.scorer, passages)
    floor = Floor(state, task.facts, task.templates)

    unedited = task.base.against(task.base)
    table = Table(list(unedited))
    table.row("unedited", unedited | {WIKITEXT: 1.0}, f"perplexity {perplexity:.2f}")

    if "bfloat16" in args.merged:  # rounding alone changes some answers
        table.row("  bfloat16", task.score(pristine(args.model, "bfloat16").scorer).against(task.base), "unedited")

    def mark(editor: str, scorer: Scorer, seconds: float, note: str) -> None:
        ratio = wikitext.perplexity(scorer, passages) / perplexity
        costs = {WIKITEXT: ratio, SECONDS: seconds, FLOORS: seconds / floor.seconds}
        table.row(editor, task.score(scorer).against(task.base) | costs, note)

    def schedule_for(editor: str, scorer: Scorer) -> Schedule:
        return replace(schedule_of(args), watcher=partial(mark, editor, scorer) if every_epoch else None)

    for number, editor in enumerate(args.editors):
        if number:
            del state
            state = reloaded(args.model, args.dtype)
        schedule, output = schedule_for(editor, state.scorer), args.output and args.output / editor
        state = edit(editor, state, task.facts, task.templates, args.seed, schedule, output)
        floor.time(state)
        mark(editor, state.scorer, state.seconds, state.note)
        if task.details and editor in RECIPES:
            show(f"\n{task.details(state)}\n")
        if task.revision and editor in RECIPES:
            first, state = state.seconds, edit(editor, state, task.revision, task.templates, args.seed)
            mark("  revised", state.scorer, state.seconds, f"{state.seconds / first:.1%} of the first run's time")
        for dtype, scorer in merged(state.model, state.scorer, args.merged if editor != "full" else ()):
            table.row(f"  {dtype}", task.score(scorer).against(task.base), "merged")
    show(footer(args, state, floor))


def reloaded(model: str, dtype: str | None) -> State:
    """A pristine model, loaded only once the last one is freed, so that peak memory is that of one."""
    gc.collect()
    return pristine(model, dtype)


def footer(args: argparse.Namespace, state: State, floor: Floor) -> str:
    """What was run, and on what."""
    model = state.scorer.model
    dtype = str(model.dtype).removeprefix("torch.") + (", trained in bfloat16" if bf16_is_fast(model.device) else "")
    processes = f" in each of {process_count()} processes" * (process_count() > 1)
    return f"\n{args.model}, {args.facts} facts, seed {args.seed}, {floor}\n{dtype}, {machine()}{processes}"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("give 1 or more")
    return int(text)


def existing(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"there is no {text}")
    return Path(text)
