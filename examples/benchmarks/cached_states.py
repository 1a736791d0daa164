"""Answer slots trained on cached states, against the same slots trained through the whole model.

    python examples/benchmarks/cached_states.py PARAREL

PARAREL is as for pararel.py. "Fit" is the training loop, and "pass" the one pass that fills the cache.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

from common import machine
from comparison import positive, reloaded
from editors import edit
from pararel import KEPT, UNSEEN, score, split_of, with_split_options, without_leaks

from calinet_peft.training import answer_slots


def timed(function: Callable[..., Any], seconds: dict[str, float]) -> Callable[..., Any]:
    """The function, adding its time to `seconds` under its name."""

    def run(*args: Any) -> Any:
        start = time.perf_counter()
        result = function(*args)
        seconds[function.__name__] += time.perf_counter() - start
        return result

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="PARAREL")
    parser.add_argument("--model", default="google-t5/t5-base", help="Default: %(default)s.")
    parser.add_argument("--facts", type=positive, default=100, help="Default: %(default)s.")
    parser.add_argument("--seed", type=int, default=1)
    args = with_split_options(parser).parse_args()
    base = reloaded(args.model, None).scorer
    split = split_of(args, base)
    templates = without_leaks(split, base)
    del base
    for name, cached in (("Cached states", True), ("Through the model", False)):
        seconds: dict[str, float] = defaultdict(float)
        with ExitStack() as stack:
            for step in (answer_slots.frozen_pass, answer_slots.fit):
                stack.enter_context(patch.object(answer_slots, step.__name__, timed(step, seconds)))
            if not cached:  # as for a model whose last FFN is followed by more than a chain of modules
                stack.enter_context(patch.object(answer_slots, "tail_after", return_value=None))
            state = edit("answer", reloaded(args.model, None), split.facts, templates, args.seed)
        rates = score(state.scorer, split).rates
        print(
            f"{name}: fit {seconds['fit']:.1f} s, pass {seconds['frozen_pass']:.1f} s, "
            f"whole call {state.seconds:.0f} s, unseen wordings {rates[UNSEEN]:.1%}, known kept {rates[KEPT]:.1%}",
            flush=True,
        )
        del state
    print(f"{args.model}, {args.facts} facts, seed {args.seed}, {machine()}")


if __name__ == "__main__":
    main()
