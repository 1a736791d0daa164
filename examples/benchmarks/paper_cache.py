"""Keep each finished measurement, so that a stopped run resumes and results share their calibrations."""

import argparse
import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from calinet_peft.models.environment import versions
from calinet_peft.storage import write_text

Figures = dict[str, Any]


def cached_figures(args: argparse.Namespace, key: list[Any], measure: Callable[[], Figures]) -> Figures:
    """What `measure` returns. With a cache, it is called once for a model, a seed, the releases and this `key`."""
    if args.cache is None:
        return measure()
    text = json.dumps([args.model, args.dtype, args.seed, versions(), key], sort_keys=True, default=asdict)
    file = args.cache / f"{key[0]}-{hashlib.sha256(text.encode()).hexdigest()[:20]}.json"
    if not file.exists():
        write_text(file, json.dumps(measure()), overwrite=True)
    return json.loads(file.read_text("utf-8"))
