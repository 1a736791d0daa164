"""Ask the chat benchmark of an adapter's GGUF files in llama-server, each beside its base model in the same type.

    python examples/benchmarks/served.py examples/benchmarks/chat/test.json ADAPTER --types f16 q8_0 q4_k_m

ADAPTER is a folder that chat.py kept with --output. llama.cpp's programs must be on the PATH, llama-bench too.

A quantised export keeps some layers more precise than its type, and other rounding alone changes a model's words. The
control shows how much: it is the unedited model with the export's tensor types, scored against the same base.
"""

import argparse
import json
import subprocess
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

import chat
from cases import Case, read_cases
from common import machine
from examination import Examination, Marked
from replies import MOST_TOKENS, Reply

from calinet_peft import Fact, merge
from calinet_peft.adapters.previous import held_by
from calinet_peft.export.base_files import carry_files
from calinet_peft.export.llama_cpp import TYPES, LlamaCpp
from calinet_peft.export.precision import precision_of
from calinet_peft.facts.template import Prompt
from calinet_peft.models.hub import Source
from calinet_peft.models.loading import adapter_config, load
from calinet_peft.scoring.base import Scorer
from calinet_peft.scoring.server import Server
from calinet_peft.tuner.identity import commit_of

UNQUANTISED = {kind: dtype for dtype, kind in TYPES.items()}
OPENING_TOKENS = 20  # of a reply whose first characters alone are compared
TIMED_TURNS = 3


def ask(facts: Sequence[Fact], server: Server, cases: Sequence[Case], batch_size: int) -> list[Marked]:
    """The marked replies. A server is asked one at a time, whatever the batch size."""
    marked = []
    for case in cases:
        conversation = chat.conversation(case, "")
        *earlier, (_, asked) = ((message["role"], message["content"]) for message in conversation.messages)
        prompt = Prompt(asked, question=True, earlier=tuple(earlier))
        (answer,) = server.reply([prompt], OPENING_TOKENS if conversation.characters else MOST_TOKENS)
        reply = Reply(answer.text.strip(), stopped=not answer.cut_off)
        marked.append(chat.mark(case, reply, [fact.object for fact in facts]))
    return marked


def print_costs(files: Mapping[str, Path]) -> None:
    """Each file's size, and its best rate of generation on one thread. The files take turns."""
    models = [word for file in [*files.values()] * TIMED_TURNS for word in ("--model", str(file))]
    command = ["llama-bench", *models, "--threads", "1", "--n-prompt", "0", "--n-gen", "32", "--repetitions", "2"]
    runs = json.loads(subprocess.run([*command, "--output", "json"], capture_output=True, check=True).stdout)
    for name, file in files.items():
        rate = max(rate for run in runs if run["model_filename"] == str(file) for rate in run["samples_ts"])
        print(f"  {name}: {file.stat().st_size / 1e6:.0f} MB, {rate:.1f} tokens a second", flush=True)


def finer_types(adapter: Path) -> list[str]:
    """The options with which an export of this adapter is quantised."""
    loaded = load(adapter)
    return precision_of(loaded.base, held_by(loaded).groups).options()


def convert_base(adapter: Path, programs: LlamaCpp, file: Path) -> None:
    if (config := adapter_config(Source.of(str(adapter)))) is None:
        raise SystemExit(f"{adapter} holds no adapter.")
    loaded, folder = load(config["base_model_name_or_path"]), file.with_suffix("")
    loaded.base.save_pretrained(folder)
    loaded.tokenizer.save_pretrained(folder)
    carry_files(loaded.base.name_or_path, commit_of(loaded.base), folder, None)
    programs.convert(folder, file, "bfloat16", "base")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path)
    parser.add_argument("adapter", type=Path)
    parser.add_argument("--types", nargs="+", default=["f16", "q8_0", "q4_k_m"])
    parser.add_argument("--facts", type=int, metavar="N", help="The adapter has only the file's first N facts.")
    parser.add_argument("--replies", type=Path, metavar="FILE", help="Add each reply to this file, as JSON Lines.")
    parser.set_defaults(model="The base", batch_size=1, wikitext=None, no_noise=True)
    args, programs = parser.parse_args(), LlamaCpp.find(quantising=True)
    cases, finer = read_cases(args.cases, args.facts), finer_types(args.adapter)
    with TemporaryDirectory() as folder:
        convert_base(args.adapter, programs, whole := Path(folder, "whole.gguf"))
        base, edited, control = (Path(folder, f"{name}.gguf") for name in ("base", "edited", "control"))
        for kind in args.types:
            options = {"dtype": UNQUANTISED[kind]} if kind in UNQUANTISED else {"quantize": kind}
            print(merge(args.adapter, edited, overwrite=True, progress=False, **options), flush=True)
            programs.quantise(whole, base, kind)
            # An examination only hands its models on to `ask`, so a server can stand in for a scorer.
            with programs.serving(base, chats=True) as before, programs.serving(edited, chats=True) as after:
                exam = Examination(args, cast(Scorer, before), cases.questions, partial(ask, cases.facts), kind)
                exam.score(kind, cast(Scorer, after))
            if kind not in UNQUANTISED:
                programs.quantise(whole, control, kind, finer)
                exam.cases = [case for case in exam.cases if case in exam.before]
                with programs.serving(control, chats=True) as unedited:
                    exam.score(f"{kind}, the control", cast(Scorer, unedited))
            print_costs({"base": base, "edited": edited})
    print(machine())


if __name__ == "__main__":
    main()
