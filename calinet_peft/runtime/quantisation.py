"""Base models that bitsandbytes holds in 8 or 4 bits. Slots stay in float32 beside them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig
from transformers.utils import is_bitsandbytes_available

from calinet_peft.errors import CaliNetError, install_hint

BYTES_PER_WEIGHT = {"int8": 1.0, "nf4": 0.5 + 4 / 64}  # 64 weights in NF4 share a scale in float32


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


@contextmanager
def differentiable(model: nn.Module) -> Iterator[None]:
    """On a CPU with AVX-512 BF16, a 4-bit layer in evaluation mode repacks itself for a kernel that has no gradient."""
    with ExitStack() as stack:
        for layer in (module for module in model.modules() if getattr(module, "support_avx512bf16_for_cpu", False)):
            layer.state_dict()  # which unpacks a layer that has run already
            vars(layer)["support_avx512bf16_for_cpu"] = False
            stack.callback(setattr, layer, "support_avx512bf16_for_cpu", True)
        yield
