"""What the benchmarks share."""

import json
import platform
import random
import resource
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import torch

T = TypeVar("T")

TUNING_SEED = 0


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The rows of a JSON Lines file."""
    return [json.loads(line) for line in path.read_text("utf-8").splitlines() if line.strip()]


def share_of(records: Iterable[T], subject: Callable[[T], str], seed: int) -> list[T]:
    """One record a subject, shuffled. The tuning seed has half of the subjects, and all other seeds the other half."""
    shuffled = list(records)
    random.Random(TUNING_SEED).shuffle(shuffled)
    distinct = list({subject(record).casefold(): record for record in shuffled}.values())
    half = distinct[int(seed != TUNING_SEED) :: 2]
    random.Random(seed).shuffle(half)
    return half


def first(count: int, records: list[T]) -> list[T]:
    """The first `count` records. A run never goes ahead with fewer than it was asked for."""
    if len(records) < count:
        raise SystemExit(f"The data has {len(records)} suitable records for this seed, not {count}. Ask for fewer.")
    return records[:count]


def machine() -> str:
    """The hardware, and this process's peak memory so far."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
    described = f"{platform.machine()}, {torch.get_num_threads()} threads, peak memory {peak:.2f} GB"
    if torch.cuda.is_initialized():
        described += f", and {torch.cuda.max_memory_allocated() / 1e9:.2f} GB on {torch.cuda.get_device_name()}"
    return described
