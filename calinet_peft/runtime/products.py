"""Give linear layers a faster kernel, on processors where torch's own choice is slow."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from calinet_peft.runtime.hardware import cpu_capabilities, device_of, is_emulated

_WEIGHTS_AT_ONCE = 2**20  # that are widened to float32
_FEWEST_WEIGHTS = 2**17  # of a layer that repays oneDNN's work of building a kernel for each shape


def quick_half(model: torch.nn.Module) -> AbstractContextManager[Any]:
    """Run a half-precision model at nearly the speed of float32 where it would be emulated, with no copy of it."""
    return _Float32Products() if is_emulated(model) else nullcontext()


class _Float32Products(TorchFunctionMode):
    """Linear layers sum in float32 and round their output, as hardware for half precision does."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.nn.functional.linear or kwargs or args[0].dtype == torch.float32:
            return func(*args, **kwargs or {})
        states, weight, bias = args[0].float(), args[1], (*args, None)[2]
        output, step = args[0].new_empty(*states.shape[:-1], len(weight)), max(1, _WEIGHTS_AT_ONCE // weight.shape[1])
        for rows in (slice(start, start + step) for start in range(0, len(weight), step)):
            output[..., rows] = func(states, weight[rows].float(), None if bias is None else bias[rows].float())
        return output


def quick_float32(model: torch.nn.Module) -> AbstractContextManager[Any]:
    """For passes that need no gradient, and are not rounded.

    Torch leaves float32 products to MKL, which runs at half the speed of oneDNN on an AMD processor with AVX-512.
    """
    capabilities = cpu_capabilities()
    is_slow = (
        capabilities.get("avx512_f") and "AMD" in capabilities["cpu_name"] and torch.backends.mkldnn.is_available()
    )
    is_plain = device_of(model).type == "cpu" and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    return _OneDNNProducts() if is_slow and is_plain else nullcontext()


class _OneDNNProducts(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and not kwargs and _suits_onednn(*args[:2]):
            return func(args[0].to_mkldnn(), *args[1:]).to_dense()
        if func is torch.addmm and not kwargs and args[0].dim() == 1 and _suits_onednn(*args[1:]):  # GPT-2's Conv1D
            return torch.nn.functional.linear(args[1].to_mkldnn(), args[2].T, args[0]).to_dense()
        return func(*args, **kwargs or {})


def _suits_onednn(states: torch.Tensor, weight: torch.Tensor) -> bool:
    is_plain = all(each.dtype == torch.float32 and each.is_cpu for each in (states, weight))
    return is_plain and states.numel() > 0 and weight.numel() >= _FEWEST_WEIGHTS
