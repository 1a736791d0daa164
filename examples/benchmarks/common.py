"""What the benchmarks share."""

import json
import platform
import resource
import sys
from pathlib import Path
from typing import Any

import torch


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The rows of a JSON Lines file."""
    return [json.loads(line) for line in path.read_text("utf-8").splitlines() if line.strip()]


def machine() -> str:
    """The hardware, and this process's peak memory so far."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
    return f"{platform.machine()}, {torch.get_num_threads()} threads, peak memory {peak:.2f} GB"
