"""Base models that bitsandbytes holds in 8 or 4 bits. Slots stay in float32 beside them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig
from transformers.utils import is_bitsandbytes_available

from calinet_peft.errors import CaliNetError, install_hint

BYTES_PER_WEIGHT = {"int8": 1.0, "nf4": 0.5 + 4 / 64}  # 64 weights in NF4 share a scale in float32
_REPACKS = "support_avx512bf16_for_cpu"


def check_installed(kind: str) -> None:
    if not is_bitsandbytes_available():
        raise CaliNetError(f"Weights in {kind} need bitsandbytes. {install_hint('bitsandbytes')}")


def quantisation_config(kind: str, dtype: torch.dtype) -> BitsAndBytesConfig:
    """For a key of `BYTES_PER_WEIGHT`. The layers compute in `dtype`."""
    if kind == "int8":
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_compute_dtype=dtype)


def quantisation_of(config: Any) -> str | None:
    """From a model's config: "int8", "nf4" or "fp4" for bitsandbytes, the method's name for any other, or None."""
    if not (given := getattr(config, "quantization_config", None)):
        return None
    fields = given if isinstance(given, dict) else given.to_dict()
    if fields.get("load_in_8bit") or fields.get("load_in_4bit"):
        return "int8" if fields.get("load_in_8bit") else fields.get("bnb_4bit_quant_type", "fp4")
    method = fields.get("quant_method", "an unknown type")
    return str(getattr(method, "value", method))


def is_quantised_layer(module: nn.Module) -> bool:
    """Whether it is one of bitsandbytes' layers, whose weight means nothing without the scales kept beside it."""
    return any(kind.__module__.startswith("bitsandbytes.") for kind in type(module).__mro__)


def stored_tensors(layer: nn.Module) -> list[Tensor]:
    """A quantised layer's weights and scales. They are the same before and after it has run."""
    return list(layer.state_dict().values())


def stop_repacking(model: nn.Module) -> list[nn.Module]:
    """Keep 4-bit layers as they were quantised. Returns those that would have repacked themselves.

    On a CPU with AVX-512 BF16, such a layer does so on its first pass in evaluation mode, for a faster kernel. That
    kernel has no gradient, the scales are rounded to bfloat16 for good, and most widths that 64 does not divide crash.
    """
    layers = [module for module in model.modules() if vars(module).get(_REPACKS)]
    for layer in layers:
        layer.state_dict()  # which unpacks a layer that has run already
        setattr(layer, _REPACKS, False)
    return layers


@contextmanager
def without_repacking(model: nn.Module) -> Iterator[None]:
    """`stop_repacking` for the length of the block, for a model that may be somebody else's."""
    layers = stop_repacking(model)
    try:
        yield
    finally:
        for layer in layers:
            setattr(layer, _REPACKS, True)
