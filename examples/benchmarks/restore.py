"""Prune a model, find the LAMA facts that it lost, and restore them with an adapter.

    python examples/benchmarks/restore.py DATA --prompts 300 --cats 100 --blimp 3 --longest 10

DATA has the folders lama, cats and blimp, as `calinet probe` reads them. A fact is lost if its answer ranked first
before pruning, and not after. `calibrate` gets the lost facts at its default settings, except that no built-in wording
that a probe asks in reaches training. It is told nothing of the facts that are still known.

With `--amount 0 --top-up 1000` nothing is pruned, which measures an adapter of that size on the model itself.
"""

import argparse
import random
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from math import sqrt
from pathlib import Path
from statistics import fmean, pvariance
from tempfile import TemporaryDirectory
from typing import Any

from common import first, machine
from comparison import positive
from held_out import SeenTemplates, withholding

from calinet_peft import CaliNetError, Fact, calibrate, prune
from calinet_peft.analysis.probes.items import ALL, Choice, Cloze, ProbeSet
from calinet_peft.analysis.probes.measuring import Scored, score_sets
from calinet_peft.analysis.probes.reading import drawn, read_sets
from calinet_peft.analysis.probes.rows import headlines
from calinet_peft.analysis.pruning.amounts import checked_amount
from calinet_peft.facts.library import canonical_name, find_relation
from calinet_peft.facts.template import SUBJECT
from calinet_peft.models.loading import load
from calinet_peft.report.text import paragraphs, percent, table
from calinet_peft.runtime.progress import showing_progress
from calinet_peft.storage import check_file, check_folder, write_json

STAGES = ("Before", "Pruned", "Restored")


def fact_of(cloze: Cloze) -> Fact | None:
    """None where the probe's own sentence is the only wording, as in SQuAD and ConceptNet."""
    if SUBJECT not in cloze.template or not find_relation(cloze.relation):
        return None
    return Fact(cloze.subject, canonical_name(cloze.relation), cloze.object)


def read(task: str, limit: int | None, args: argparse.Namespace) -> ProbeSet:
    """A masked model's cost grows with the square of a sentence's length, so --longest leaves the long ones out."""

    def is_short(choice: Choice) -> bool:
        return all(len(text.split()) <= args.longest for question in choice.questions for text in question.options)

    [whole] = read_sets(task, args.data)
    items = [item for item in whole.items if not (args.longest and isinstance(item, Choice)) or is_short(item)]
    if not items or (limit or 0) < 0:
        raise CaliNetError(f"No item of {task} is left. Raise --{task} or --longest.")
    return replace(whole, items=drawn(items, limit, args.seed))


def answered(scored: Scored, right: bool) -> set[int]:
    """The LAMA items whose answer ranks first, or else those that were asked and whose answer does not."""
    ranks = [outcome.value for outcome in scored.outcomes["lama"]]
    return {i for i, rank in enumerate(ranks) if rank is not None and (rank == 1) == right}


def choose(clozes: Sequence[Cloze], before: Scored, pruned: Scored, args: argparse.Namespace) -> dict[str, list[int]]:
    """The items of each group. The facts that top the adapter up were never known, and each has a new subject."""

    def shuffled(items: set[int]) -> list[int]:
        return random.Random(args.seed).sample(sorted(items), len(items))

    known, lost = answered(pruned, True), answered(before, True) & answered(pruned, False)
    restorable = {i for i in lost if fact_of(clozes[i])}
    given = shuffled(restorable)[: args.lost]
    taken = {clozes[i].subject for i in known | lost}
    unknown = shuffled(answered(before, False) & answered(pruned, False))
    fresh = {clozes[i].subject: i for i in unknown if fact_of(clozes[i]) and clozes[i].subject not in taken}
    lacking = max(0, args.top_up - len({fact_of(clozes[i]) for i in given}))
    return {
        "Lost, and given to the adapter": given,
        "Lost, and left out by --lost": sorted(restorable - set(given)),
        "Lost, with no wording to teach": sorted(lost - restorable),
        "Still known after pruning": sorted(known),
        "Never known, and given to the adapter": first(lacking, list(fresh.values())),
    }


def paired_change(pruned: Scored, restored: Scored, task: str) -> dict[str, Any]:
    """What the adapter does to the same items on the same base, with the half-width of a 95% interval."""
    pairs = zip(pruned.outcomes[task], restored.outcomes[task], strict=True)
    moves = [new.value - old.value for old, new in pairs if old.value is not None and new.value is not None]
    if not moves:
        raise SystemExit(f"No item of {task} could be scored. Check its data.")
    # If all items move alike the variance is 0, and the rule of three gives the bound.
    margin = 1.96 * sqrt(pvariance(moves) / len(moves)) or min(1, 3 / len(moves))
    counts = {"items": len(moves), "gained": moves.count(1), "lost": moves.count(-1)}
    return {"task": task, **counts, "change": fmean(moves), "margin": margin}


def run(args: argparse.Namespace, folder: Path) -> dict[str, Any]:
    """Every figure. The pruned model and the adapter go into the folder."""

    def scored(model: str | Path, stage: str, sets: Sequence[ProbeSet]) -> Scored:
        with showing_progress(not args.quiet):
            return score_sets(load(model, device=args.device), sets, stage)

    check_folder(folder / "adapter", overwrite=False)
    limits = {"lama": args.prompts, "cats": args.cats, "blimp": args.blimp}
    lama, *others = (read(task, limit, args) for task, limit in limits.items() if limit != 0)
    clozes = [item for item in lama.items if isinstance(item, Cloze)]
    templates = SeenTemplates({}, {cloze.template for cloze in clozes if fact_of(cloze)})

    base = args.model
    if checked_amount(args.amount):
        base = prune(args.model, args.amount, folder / "pruned", overwrite=True, device=args.device).folder
    before = scored(args.model, STAGES[0], [lama, *others])
    pruned = scored(base, STAGES[1], [lama, *others]) if args.amount else before
    groups = choose(clozes, before, pruned, args)
    given = [i for name, items in groups.items() if name.endswith("given to the adapter") for i in items]
    if not (facts := list(dict.fromkeys(filter(None, (fact_of(clozes[i]) for i in given))))):
        raise SystemExit("No fact was lost. Raise --prompts or --amount, or give --top-up.")

    start = time.perf_counter()
    options = {"seed": args.seed, "device": args.device, "progress": not args.quiet}
    with withholding(templates):
        calibrate(base, facts, templates=templates or None, output=folder / "adapter", **options)
    seconds = time.perf_counter() - start
    restored = scored(folder / "adapter", STAGES[2], [lama, *others])

    stages = dict(zip(STAGES, (before, pruned, restored), strict=True))
    right = {stage: answered(each, True) for stage, each in stages.items()}
    return {
        "settings": {name: str(value) if isinstance(value, Path) else value for name, value in vars(args).items()},
        "facts": len(facts),
        "seconds": seconds,
        "groups": [
            {"group": name, "items": len(items)} | {stage: fmean(i in right[stage] for i in items) for stage in STAGES}
            for name, items in groups.items()
            if items
        ],
        "probes": {stage: [asdict(row) for row in headlines(each.rows)] for stage, each in stages.items()},
        "changes": [paired_change(pruned, restored, each.task) for each in others],
    }


def described(result: dict[str, Any]) -> str:
    groups = [[row["group"], f"{row['items']:,}", *(percent(row[s]) for s in STAGES)] for row in result["groups"]]
    probes = [
        [
            rows[0]["task" if rows[0]["subset"] == ALL else "subset"],
            f"{rows[0]['count']:,}",
            *(percent(row["value"]) for row in rows),
        ]
        for rows in zip(*result["probes"].values(), strict=True)
    ]
    changes = [
        f"On {row['items']:,} items of {row['task']}, the adapter gains {row['gained']} and loses {row['lost']}: "
        f"{row['change'] * 100:+.2f} points, give or take {row['margin'] * 100:.2f}."
        for row in result["changes"]
    ]
    return paragraphs(
        table(["Facts, in the probe's wording", "Items", *STAGES], groups, range(1, 5)),
        table(["Probe", "Items", *STAGES], probes, range(1, 5)),
        "\n".join(changes),
        f"Calibrating {result['facts']:,} facts took {result['seconds']:.0f} s ({machine()}).",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("data", type=Path, metavar="DATA")
    add("--model", default="google-bert/bert-base-cased", help="Default: %(default)s.")
    add("--amount", type=float, default=0.3, help="The share to prune. Default: %(default)s.")
    add("--prompts", type=positive, metavar="N", help="Ask at most this many in each subset of LAMA. Default: all.")
    add("--lost", type=positive, metavar="N", help="Restore at most this many lost facts. Default: all.")
    add("--top-up", type=int, default=0, metavar="N", help="Add facts that were never known, up to this many in all.")
    for task in ("cats", "blimp"):
        add(f"--{task}", type=int, metavar="N", help="At most this many items of each subset, or 0. Default: all.")
    add("--longest", type=positive, metavar="N", help="Draw those only from items with at most N words a sentence.")
    add("-o", "--output", type=Path, metavar="DIR", help="Keep both models here. An interrupted calibration resumes.")
    add("--json", type=Path, metavar="FILE", help="Also save the figures.")
    add("--seed", type=int, default=1, help="Default: %(default)s.")
    add("--device")
    add("-q", "--quiet", action="store_true")
    args = parser.parse_args()
    try:
        if args.json:
            check_file(args.json, overwrite=False)
        with TemporaryDirectory() as temporary:
            result = run(args, args.output or Path(temporary))
        print(described(result))
        if args.json:
            write_json(args.json, result)
    except CaliNetError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
