"""Add ParaRel facts to one adapter in ten rounds, and follow the accuracy of the first round's.

    python examples/benchmarks/rounds.py PARAREL --wikitext wiki.test.raw

PARAREL is as for pararel.py. --facts counts those of all rounds together. Each round is given only its own facts, and
the baselines too carry on from their last round.
"""

import argparse
from collections.abc import Iterator
from statistics import fmean

import wikitext
from baselines import Schedule
from comparison import FLOORS, SECONDS, WIKITEXT, Table, footer, positive, reloaded, schedule_of
from editors import State, Templates, edit, pristine
from floor import Floor
from pararel import KEPT, held_out_marks, kept, pararel_parser, split_of, without_leaks
from pararel_split import Split

from calinet_peft import Fact
from calinet_peft.scoring.base import Scorer

FIRST, ALL = "First round", "All rounds"


def rounds_of(split: Split, rounds: int) -> list[list[Fact]]:
    """The facts of each round."""
    count = len(split.facts)
    return [split.facts[i * count // rounds : (i + 1) * count // rounds] for i in range(rounds)]


def play(
    editor: str,
    state: State,
    rounds: list[list[Fact]],
    templates: Templates,
    seed: int,
    schedule: Schedule | None = None,
) -> Iterator[State]:
    """Yield the model after each round. It is edited in place, so score each state before taking the next."""
    for facts in rounds:
        state = edit(editor, state, facts, templates, seed, schedule)
        yield state


def score(scorer: Scorer, split: Split, rounds: list[list[Fact]], unedited: bool = False) -> dict[str, float]:
    """Held-out accuracy of the first round and of all of them, and known facts kept."""
    marks, _ = held_out_marks(scorer, split, split.facts, unedited)
    first_marks = marks[: sum(len(split.held_out[fact.relation]) for fact in rounds[0])]
    return {FIRST: fmean(first_marks), ALL: fmean(marks), KEPT: 1.0 if unedited else kept(scorer, split.known)}


def _arguments() -> argparse.Namespace:
    parser = pararel_parser(__doc__, facts=500)
    parser.add_argument("--rounds", type=positive, default=10, help="Default: %(default)s.")
    args = parser.parse_args()
    if args.facts < args.rounds:
        parser.error("--facts counts the facts of all rounds, so it must be at least --rounds")
    return args


def main() -> None:
    args = _arguments()
    state = pristine(args.model, args.dtype)
    split = split_of(args, state.scorer)
    templates = without_leaks(split, state.scorer)
    rounds = rounds_of(split, args.rounds)
    passages = wikitext.draw(args.wikitext, state.scorer, args.wikitext_tokens)
    perplexity = wikitext.perplexity(state.scorer, passages)
    floor = Floor(state, split.facts, templates)

    table = Table([FIRST, ALL, KEPT])
    unedited = score(state.scorer, split, rounds, unedited=True)
    table.row("unedited", unedited | {WIKITEXT: 1.0}, f"perplexity {perplexity:.2f}")
    for number, editor in enumerate(args.editors):
        if number:
            del state
            state = reloaded(args.model, args.dtype)
        total = 0.0
        states = play(editor, state, rounds, templates, args.seed, schedule_of(args))
        for done, state in enumerate(states, 1):
            total += state.seconds
            if done < len(rounds):
                figures = {FIRST: fmean(held_out_marks(state.scorer, split, rounds[0])[0])}
            else:
                figures = score(state.scorer, split, rounds)
                figures[WIKITEXT] = wikitext.perplexity(state.scorer, passages) / perplexity
            table.row(f"{editor} {done}", figures | {SECONDS: state.seconds}, state.note)
        floor.time(state)
        table.row(f"{editor} all", {SECONDS: total, FLOORS: total / floor.seconds})
    print(footer(args, state, floor))


if __name__ == "__main__":
    main()
