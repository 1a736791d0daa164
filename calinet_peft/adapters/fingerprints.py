"""Digests of all that a run's work depends on, so that it is shared and resumed only where it fits."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from calinet_peft.adapters.previous import PreviousAdapter
from calinet_peft.editing.activation_cache import raw
from calinet_peft.facts.fact import Fact
from calinet_peft.models.environment import environment_of
from calinet_peft.models.loading import Loaded
from calinet_peft.runtime.hardware import resident
from calinet_peft.runtime.quantisation import is_quantised_layer, stored_tensors


def job_fingerprint(loaded: Loaded, settings: Mapping[str, Any], *tables: Sequence[Fact]) -> str:
    """Of the facts and options, and of the model by name alone."""
    rows = [[fact.to_dict() for fact in table] for table in tables]
    return hashlib.sha256(json.dumps([loaded.name, settings, rows], default=str).encode()).hexdigest()


def model_fingerprint(loaded: Loaded) -> str:
    """Of every weight, the config and the tokenizer, whatever the model is called and wherever it lies."""
    tokenizer, config = loaded.tokenizer, loaded.base.config.to_dict()
    backend = getattr(tokenizer, "backend_tokenizer", None)
    described = [
        {name: value for name, value in config.items() if not name.startswith("_")},
        sorted(tokenizer.get_vocab().items()) if backend is None else backend.to_str(),
        tokenizer.special_tokens_map,
        tokenizer.chat_template,
    ]
    return _digest(described, _weights(loaded.base))


def maker_fingerprint(loaded: Loaded, model: str, settings: Mapping[str, Any]) -> str:
    """Of a model and some settings, the device and the packages that run it, and this package's own files."""
    return _digest([model, settings, environment_of(loaded), package_digest()], ())


def run_fingerprint(job: str, model: str, previous: PreviousAdapter) -> str:
    """Of a job, its model, the adapter that it adds to, and this package's own files."""
    described = [job, model, package_digest(), previous.activation, [group.to_dict() for group in previous.groups]]
    return _digest(described, chain(*(group.weights.values() for group in previous.groups)))


def _digest(described: object, tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(described, default=str).encode())
    for tensor in tensors:
        digest.update(raw(tensor))
    return digest.hexdigest()


def _weights(model: nn.Module) -> Iterator[Tensor]:
    """An offloaded model is loaded one module at a time."""
    for module in model.modules():
        with resident(module, recurse=False):
            yield from stored_tensors(module) if is_quantised_layer(module) else module.parameters(recurse=False)


@cache
def package_digest() -> str:
    """A checkout changes without a new version number."""
    files = (file for kind in ("py", "json", "txt") for file in Path(__file__).parents[1].rglob(f"*.{kind}"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()
