"""The ways to teach facts that the paper's results compare."""

import argparse
from collections.abc import Sequence
from typing import Any

from baselines import fit
from comparison import reloaded
from editors import State, Templates, calibrated

from calinet_peft import Fact
from calinet_peft.editing.paper.examples import make_examples
from calinet_peft.facts.readers.template_files import read_templates
from calinet_peft.facts.wordings import Phrasebook

UNEDITED, PLAIN, CONTINUED, DEFAULT = "unedited", "plain", "continued", "default"
NAMES = {
    UNEDITED: "Unedited",
    PLAIN: "Plain recipe",
    CONTINUED: "Continued pretraining",
    DEFAULT: "Default",
}
_RECIPES: dict[str, dict[str, Any]] = {
    PLAIN: {"recipe": "paper", "select": "failing", "mask_subject": True},
    DEFAULT: {},
}


def options_of(method: str, args: argparse.Namespace, **shape: int | None) -> dict[str, Any]:
    """All that sets a method's training, but its facts and seed. `shape` holds further arguments of `calibrate`."""
    if method == CONTINUED:
        return {"rate": args.full_rate, "epochs": args.epochs}
    return _RECIPES.get(method, {}) | {name: value for name, value in shape.items() if value is not None}


def teach(
    method: str, options: dict[str, Any], args: argparse.Namespace, facts: Sequence[Fact], templates: Templates
) -> State:
    """A freshly loaded model that has been taught the facts."""
    state = reloaded(args.model, args.dtype)
    if method == UNEDITED:
        return state
    if method != CONTINUED:
        return calibrated(state, facts, templates, args.seed, options)
    book = Phrasebook(read_templates(templates or {}), state.scorer.supports)
    examples = make_examples(state.scorer, {fact: book.of(fact) for fact in facts}, mask_subject=True)
    return State(state.model, state.scorer, *fit(state.scorer, examples, seed=args.seed, **options))


def weights_trained(method: str, state: State) -> int:
    """How many parameters the method added, or else changed."""
    return sum(p.numel() for name, p in state.model.named_parameters() if method == CONTINUED or "calinet_" in name)
