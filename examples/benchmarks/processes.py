"""Time `calinet calibrate` in one process and in two, each on one thread, and set their checks side by side.

    python examples/benchmarks/processes.py PARAREL

PARAREL holds facts/P*.jsonl, as for pararel.py. A run of one fact for each relation first fills the cache, which one
process must do alone. The machine needs two idle cores.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from comparison import existing, positive
from speed import draw

from calinet_peft import Fact
from calinet_peft.storage import REPORT

ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "ACCELERATE_USE_CPU": "true"}
LAUNCHER = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1"]


def calibrated(model: str, facts: Sequence[Fact], launcher: Sequence[str]) -> tuple[float, str]:
    """The seconds of the whole command, and what its checks found."""
    with TemporaryDirectory() as folder:
        table, output = Path(folder, "facts.jsonl"), Path(folder, "adapter")
        table.write_text("".join(f"{json.dumps(fact.to_dict())}\n" for fact in facts), "utf-8")
        command = [sys.executable, *launcher, "-m", "calinet_peft", "calibrate", model, str(table), "-o", str(output)]
        start = time.perf_counter()
        done = subprocess.run(command, env=os.environ | ONE_THREAD, capture_output=True, text=True, check=False)
        seconds = time.perf_counter() - start
        if not (output / REPORT).exists():
            raise SystemExit(done.stderr)
        report = json.loads((output / REPORT).read_text("utf-8"))
    changed, asked = zip(*((len(each["changes"]), each["count"]) for each in report["side_effects"]), strict=True)
    found = f"{report['after']['exact_match']:.1%} of unseen wordings, {sum(changed)} of {sum(asked)} others changed"
    return seconds, f"{report['settings']['processes']} at work: {seconds:.0f} s, {found}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=existing, metavar="PARAREL")
    parser.add_argument("--model", default="google-t5/t5-small", help="Default: %(default)s.")
    parser.add_argument("--facts", type=positive, default=1000, help="Default: %(default)s.")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()

    facts = draw(args.data, args.facts, args.seed)
    calibrated(args.model, list({fact.relation: fact for fact in facts}.values()), [])
    (one, alone), (two, together) = (calibrated(args.model, facts, launcher) for launcher in ([], LAUNCHER))
    print(alone, together, f"Two are {one / two:.2f} times as fast. {args.model}, {args.facts} facts", sep="\n")


if __name__ == "__main__":
    main()
