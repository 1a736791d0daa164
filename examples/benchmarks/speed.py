"""The CPU time of `assess`, of decoding, of generating with slots, and of the commands that load no model.

    python examples/benchmarks/speed.py PARAREL

PARAREL holds facts/P*.jsonl, as for pararel.py. Things that are compared take turns, and each keeps its best time.
"""

import argparse
import random
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from common import first, machine, read_lines
from comparison import positive
from editors import State, pristine
from floor import forward
from peft import get_peft_model
from replies import GREEDY

from calinet_peft import CaliNetConfig, Fact, assess
from calinet_peft.editing.config import DEFAULT
from calinet_peft.editing.data import Sampler
from calinet_peft.editing.linear.whitening import Whitening
from calinet_peft.editing.profiling.background import candidate_layers
from calinet_peft.editing.profiling.ordinary import ordinary_states
from calinet_peft.editing.slots import SLOTS_PER_STEP
from calinet_peft.editing.values.repeaters import repeater_ffns
from calinet_peft.evaluation.cka import answer_tokens
from calinet_peft.facts.library import find_relation
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.scoring.base import BATCH_TOKENS
from calinet_peft.scoring.causal import CausalScorer
from calinet_peft.storage import ADAPTER_WEIGHTS
from calinet_peft.tuner.ffn import find_ffns

SINGLY, PROMPTS, NEW_TOKENS = 20, 16, 32
SILENT_SCORE = -300


def cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def best_times(jobs: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(repeats):
        for name, job in jobs.items():
            start = cpu_seconds()
            job()
            times[name].append(cpu_seconds() - start)
    return {name: min(each) for name, each in times.items()}


def draw(folder: Path, count: int, seed: int) -> list[Fact]:
    files = [path for path in sorted((folder / "facts").glob("*.jsonl")) if find_relation(path.stem)]
    facts = {r["sub_label"]: Fact(r["sub_label"], f.stem, r["obj_label"]) for f in files for r in read_lines(f)}
    return first(count, random.Random(seed).sample(list(facts.values()), len(facts)))


def assessing(state: State, facts: Sequence[Fact], repeats: int) -> str:
    """The floor is one pass over the statements that CKA compares. `assess` also decodes each fact's answer."""
    scorer = state.scorer
    book = Phrasebook({}, scorer.supports)
    statements = [
        [scorer.encode(t.about(fact.subject), fact.object) for t in (book.of(fact).own[0], *book.of(fact).negatives)]
        for fact in facts
    ]
    sample, longest = list(zip(facts, statements, strict=True))[:SINGLY], answer_tokens(scorer, facts)

    bare = [example.bare() for examples in statements for example in examples]

    def singly() -> None:
        for fact, examples in sample:
            for example in examples:
                scorer.score([example])
            scorer.answer([book.first_prompt(fact)], longest)

    jobs = {
        "floor": lambda: forward(scorer, bare, scorer.batches(bare, budget=BATCH_TOKENS // 2)),
        "assess": lambda: assess(state.model, facts, tokenizer=scorer.tokens.tokenizer, progress=False),
        "singly": singly,
    }
    floor, ours, slow = best_times(jobs, repeats).values()
    return (
        f"assess, {len(facts):,} facts: {ours:.1f} s, {ours / floor:.2f} floors, and "
        f"{slow * len(facts) / len(sample) / ours:.1f} times as fast as one prompt at a time"
    )


def generating(state: State, facts: Sequence[Fact], subjects: int, repeats: int) -> str:
    """The slots are untrained and silent, as all but a few are on any token. Their number and place set their cost."""
    tokenizer, ffns = state.scorer.tokens.tokenizer, find_ffns(state.model)
    if not (layers := candidate_layers(ffns)) or not state.model.can_generate():
        return "This model does not generate with fact slots."
    keys, forms = 1 if state.scorer.reads_ahead else 2, len(Sampler(state.scorer).forms)
    pairs = (keys, 1 + 2 * forms)  # then the erasers and the facts. A table's few gates are left out
    counts = {ffn.name: SLOTS_PER_STEP * n * subjects for ffn, n in zip(ffns[layers[0] :], pairs, strict=False)}
    counts |= {ffn.name: SLOTS_PER_STEP * forms * subjects for ffn in repeater_ffns(ffns, ffns[layers[0] + 2])}
    book = Phrasebook({}, state.scorer.supports)
    prompts = [tokenizer(book.first_prompt(f).before, return_tensors="pt") for f in facts[:PROMPTS]]
    config = CaliNetConfig(target_modules=list(counts), slot_pattern=counts)
    holding = [ffn for ffn in ffns if ffn.name in counts]
    states = ordinary_states(Sampler(state.scorer), holding, DEFAULT)
    model = get_peft_model(state.model, config).eval().requires_grad_(False)
    for ffn, ordinary in zip(holding, states, strict=True):
        key = state.model.get_submodule(ffn.name).calinet_key["default"]
        silent = SILENT_SCORE * Whitening.fit(ordinary, ffn.biased).one
        key.weight[:] = silent[:-1]
        if ffn.biased:
            key.bias[:] = silent[-1]

    def generate(adapted: bool) -> None:
        with torch.no_grad(), nullcontext() if adapted else model.disable_adapter():
            for prompt in prompts:
                model.generate(**prompt, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False)

    without, adapted = best_times({"base": lambda: generate(False), "slots": lambda: generate(True)}, repeats).values()
    with TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        size = Path(folder, ADAPTER_WEIGHTS).stat().st_size
    costs = f"{adapted / without - 1:+.1%} time, {size / 1e6:.1f} MB"
    return f"Generating with slots for {subjects:,} subjects, one fact each: {costs}"


def decoding(state: State, facts: Sequence[Fact], repeats: int) -> str:
    """A chat model's replies from the scorer's own loop, and from `generate` in one padded batch."""
    scorer, tokenizer = state.scorer, state.scorer.tokens.tokenizer
    if not (isinstance(scorer, CausalScorer) and scorer.chats):
        return "This model does not chat."
    book = Phrasebook({}, scorer.supports)
    asked = [t.about(f.subject) for f in facts for t in book.of(f).taught if t.question][: 4 * PROMPTS]
    turns = [[{"role": "user", "content": prompt.before.strip()}] for prompt in asked]
    tokenizer.padding_side = "left"
    inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, padding=True, return_tensors="pt")
    jobs = {
        "own": lambda: scorer.reply(asked, NEW_TOKENS),
        "generate": lambda: state.model.generate(**inputs, max_new_tokens=NEW_TOKENS, **GREEDY),
    }
    own, theirs = best_times(jobs, repeats).values()
    return f"{len(asked)} chat replies: {own:.1f} s, and {theirs:.1f} s through `generate`"


def starting(repeats: int) -> str:
    def command(*arguments: str) -> Callable[[], object]:
        return lambda: subprocess.run(
            [sys.executable, "-m", "calinet_peft", *arguments], check=True, capture_output=True
        )

    table = str(Path(__file__).parents[1] / "facts.csv")
    times = best_times({"--help": command("--help"), "facts": command("facts", table)}, repeats)
    return ", ".join(f"calinet {name}: {seconds:.2f} s" for name, seconds in times.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="PARAREL")
    parser.add_argument("--model", default="google-t5/t5-base", help="Default: %(default)s.")
    parser.add_argument("--facts", type=positive, default=300, help="To assess. Default: %(default)s.")
    parser.add_argument("--subjects", type=positive, default=1000, help="To have slots for. Default: %(default)s.")
    parser.add_argument("--repeats", type=positive, default=2, help="Default: %(default)s.")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()

    facts, state = draw(args.data, args.facts, args.seed), pristine(args.model)
    print(starting(args.repeats), flush=True)
    print(assessing(state, facts, args.repeats), flush=True)
    print(decoding(state, facts, args.repeats), flush=True)
    print(generating(state, facts, args.subjects, args.repeats))
    print(f"{args.model}, {machine()}")


if __name__ == "__main__":
    main()
