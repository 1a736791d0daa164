"""Nested values in a safetensors file. Reading one builds plain data, tensors and the listed dataclasses alone."""

import json
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from calinet_peft.editing.activation_cache import copied, raw

_TREE = "tree"


def save_nested(path: Path, value: Any, stamp: Mapping[str, str], classes: Iterable[type]) -> None:
    """`stamp` says what the value is good for."""
    tensors: dict[str, Tensor] = {}
    known = set(classes)

    def encoded(item: Any) -> Any:
        if isinstance(item, Tensor):
            name = str(len(tensors))
            tensors[name] = item.detach().to(
                "cpu", memory_format=torch.contiguous_format, copy=True
            )  # none may be shared
            return ["tensor", name]
        if isinstance(item, list | tuple):
            return [type(item).__name__, list(map(encoded, item))]
        if isinstance(item, dict):
            return ["dict", list(map(encoded, item.items()))]
        if type(item) in known:
            return [type(item).__name__, [encoded(getattr(item, field.name)) for field in fields(item)]]
        return item

    tensors[_TREE] = torch.frombuffer(bytearray(json.dumps(encoded(value)), "ascii"), dtype=torch.uint8)
    try:
        save_file(tensors, path, {**stamp, "checksum": _checksum(tensors)})
    except SafetensorError as error:
        raise OSError(str(error)) from None


def load_nested(path: Path, stamp: Mapping[str, str], classes: Iterable[type]) -> Any:
    """The value, on the CPU; or None if the file is missing, damaged, or has another stamp."""
    known = {kind.__name__: kind for kind in classes}

    def decoded(item: Any) -> Any:
        if not isinstance(item, list):
            return item
        kind, content = item
        if kind == "tensor":
            return tensors[content]
        parts = map(decoded, content)
        return known[kind](*parts) if kind in known else {"list": list, "tuple": tuple, "dict": dict}[kind](parts)

    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if not stamp.items() <= metadata.items():
                return None
            tensors = {name: copied(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118  (not a dict)
        return decoded(json.loads(bytes(raw(tensors[_TREE])))) if metadata["checksum"] == _checksum(tensors) else None
    except (OSError, SafetensorError, ValueError, KeyError, TypeError):
        return None


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    total = 0
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(raw(tensor), zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), total))
    return str(total)
