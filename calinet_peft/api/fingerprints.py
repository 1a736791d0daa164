"""Digests of all that a run's work depends on, so that it is shared and resumed only where it fits."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor, nn

import calinet_peft
from calinet_peft.api.earlier import Earlier
from calinet_peft.facts.fact import Fact
from calinet_peft.hardware import resident
from calinet_peft.loading import Loaded
from calinet_peft.training.shelves import raw


def job_fingerprint(loaded: Loaded, settings: Mapping[str, Any], *tables: Sequence[Fact]) -> str:
    """Of the facts and options, and of the model by name alone."""
    rows = [[fact.to_dict() for fact in table] for table in tables]
    return hashlib.sha256(json.dumps([loaded.name, settings, rows], default=str).encode()).hexdigest()


def run_fingerprint(job: str, loaded: Loaded, earlier: Earlier) -> str:
    """Of a job, and of every weight, the tokenizer and this package's own files."""
    tokenizer = loaded.tokenizer
    backend = getattr(tokenizer, "backend_tokenizer", None)
    described = [
        job,
        _package_digest(),
        loaded.base.config.to_json_string(use_diff=False),
        sorted(tokenizer.get_vocab().items()) if backend is None else backend.to_str(),
        tokenizer.special_tokens_map,
        tokenizer.chat_template,
        earlier.activation,
        [group.to_dict() for group in earlier.groups],
    ]
    digest = hashlib.sha256(json.dumps(described, default=str).encode())
    for tensor in chain(_weights(loaded.base), *(group.weights.values() for group in earlier.groups)):
        digest.update(raw(tensor))
    return digest.hexdigest()


def _weights(model: nn.Module) -> Iterator[Tensor]:
    """An offloaded model is loaded one module at a time."""
    for module in model.modules():
        with resident(module, recurse=False):
            yield from module.parameters(recurse=False)


@cache
def _package_digest() -> str:
    """A checkout changes without a new version number."""
    files = (file for kind in ("py", "json", "txt") for file in Path(calinet_peft.__path__[0]).rglob(f"*.{kind}"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()
