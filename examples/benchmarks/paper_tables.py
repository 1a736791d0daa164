"""The paper's results on ParaRel: Tables 3 and 4, and Figures 4 and 5."""

import argparse
from collections.abc import Sequence

import paper_published as published
from paper_cache import Figures
from paper_cells import Cells
from paper_methods import DEFAULT, NAMES, UNEDITED
from paper_printing import MISSING, as_published, header, percent, row

_RATES = {"em": "EM", "f1": "F1", "objects": "EM, objects", "subjects": "EM, subjects", "kept": "Known kept"}


def table3(args: argparse.Namespace) -> None:
    """False rate, perplexities, EM and F1, against continued pretraining."""
    cells = Cells(args)
    model = "t5-large" if args.model.endswith("t5-large") else "t5-base"
    for facts in args.facts:
        print(f"\n{cells.describe(facts)}")
        further = ("Validation EM", "WikiText ratio", "Time")
        header("Method", "Parameters", "False rate", "Ori", "Adv", "LM", *_RATES.values(), *further)
        base = cells.measure(UNEDITED, facts, thorough=True)
        for method in (UNEDITED, *args.methods):
            if theirs := published.CALIBRATION.get((model, facts, method)):
                weights, false, ori, adv, lm, em, f1 = theirs
                name = f"{NAMES[method]}: paper, {model}"
                row(name, weights, *as_published(false), ori, adv, lm, *as_published(em, f1), *[MISSING] * 6)
            ours = base if method == UNEDITED else cells.measure(method, facts, thorough=True)
            row(
                NAMES[method],
                f"{ours['weights'] / 1e6:.2f}M",
                *percent(ours["false"]),
                *(_perplexity(ours[name]) for name in ("ori", "adv", "lm")),
                *_rates(ours),
                *percent(ours["validation"]),
                f"{ours['wikitext'] / base['wikitext']:.3f}",
                f"{ours['seconds']:.0f} s",
            )


def table4(args: argparse.Namespace) -> None:
    """EM and F1 by the number of slots."""
    cells = Cells(args)
    for facts in args.facts:
        print(f"\n{cells.describe(facts)}")
        header("Slots", "Method", "Paper's EM", "Paper's F1", *_RATES.values())
        for slots in args.slots:
            theirs = as_published(*published.SLOTS.get((facts, slots), ())) or [MISSING] * 2
            for method in _shapeable(args.methods):
                row(slots, NAMES[method], *theirs, *_rates(cells.measure(method, facts, slots=slots)))
        if DEFAULT in args.methods:
            row("Its own", NAMES[DEFAULT], MISSING, MISSING, *_rates(cells.measure(DEFAULT, facts)))


def figure4(args: argparse.Namespace) -> None:
    """EM by the number of facts."""
    cells = Cells(args)
    header("Facts", "Method", "Paper's EM", *_RATES.values(), "Time")
    for facts in args.facts:
        for method in args.methods:
            ours = cells.measure(method, facts)
            row(facts, NAMES[method], published.SCALE.get(facts, MISSING), *_rates(ours), f"{ours['seconds']:.0f} s")
    print("", *map(cells.describe, args.facts), sep="\n")


def figure5(args: argparse.Namespace) -> None:
    """EM by the decoder layer that holds the slots. The paper's text gives no number for it."""
    cells = Cells(args)
    layers = args.layers or range(cells.layers)
    if not set(layers) <= set(range(cells.layers)):
        raise SystemExit(f"The decoder of {args.model} has layers 0 to {cells.layers - 1}. Choose among those.")
    for facts in args.facts:
        print(f"\n{cells.describe(facts)}")
        header("Layer", "Method", *_RATES.values())
        for layer in layers:
            for method in _shapeable(args.methods):
                row(layer, NAMES[method], *_rates(cells.measure(method, facts, layer=layer)))
        if DEFAULT in args.methods:
            row("Its own", NAMES[DEFAULT], *_rates(cells.measure(DEFAULT, facts)))


def _shapeable(methods: Sequence[str]) -> list[str]:
    """The default sizes and places its own slots."""
    return [method for method in methods if method != DEFAULT]


def _rates(figures: Figures) -> list[str]:
    return percent(*(figures[name] for name in _RATES))


def _perplexity(value: float | None) -> str:
    """There is none of wrong objects if all the facts have the same one."""
    return MISSING if value is None else f"{value:.2f}" if value <= 1000 else ">1000"
