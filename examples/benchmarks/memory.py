"""Give the peak memory of `merge`, and of `calibrate` if there is a table, as multiples of the checkpoint's size.

    python examples/benchmarks/memory.py ADAPTER [--facts TABLE]

Each job is a process of its own. The baselines are a process that only imports the libraries, whose memory is taken off
the others', and one that only loads the base model and saves it again. This needs Linux.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from calinet_peft.runtime.hardware import AS_STORED

IMPORTS = "import sys, calinet_peft.api.exporting, transformers.modeling_utils"
COPY = (
    f"{IMPORTS}; from calinet_peft.models.loading import load; "
    "load(sys.argv[1], dtype=sys.argv[3]).base.save_pretrained(sys.argv[2])"
)


def peak_of(*arguments: object) -> int:
    """The most bytes that were resident at once in Python with these arguments, or in any program that it started."""
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed.")
    return usage.ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("adapter", type=Path)
    parser.add_argument("--facts", type=Path, metavar="TABLE", help="Also calibrate the adapter's base on these.")
    args = parser.parse_args()
    base = json.loads((args.adapter / "adapter_config.json").read_text("utf-8"))["base_model_name_or_path"]
    with TemporaryDirectory() as name:
        copy, command = Path(name, "copy"), ("-m", "calinet_peft")
        libraries, peaks = peak_of("-c", IMPORTS), {"load and save": peak_of("-c", COPY, base, copy, AS_STORED)}
        size = sum(file.stat().st_size for file in copy.glob("*.safetensors"))
        dtype = json.loads((copy / "config.json").read_text("utf-8"))["dtype"]  # named, so that no loss stops the merge
        peaks["merge"] = peak_of(*command, "merge", args.adapter, "-o", Path(name, "merged"), "--dtype", dtype, "-q")
        if args.facts:
            peaks["calibrate"] = peak_of(*command, "calibrate", base, args.facts, "-o", Path(name, "fixed"), "-q")
    print(f"{base} takes {size / 1e6:.0f} MB, and Python with its libraries {libraries / 1e6:.0f} MB")
    for job, peak in peaks.items():
        print(f"  {job:14} {peak / 1e6:6.0f} MB in all, and {(peak - libraries) / size:.2f} times the model above that")


if __name__ == "__main__":
    main()
