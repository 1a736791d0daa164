"""Choose the device and the precision from the hardware, and reach weights that `device_map` has offloaded."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate.utils import align_module_device, has_offloaded_params, parse_flag_from_env
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.pytorch_utils import Conv1D

from calinet_peft.errors import CaliNetError
from calinet_peft.runtime.quantisation import BYTES_PER_WEIGHT, without_repacking

logger = logging.getLogger(__name__)

AS_STORED = "auto"  # transformers' word for a checkpoint's own dtype
_ROWS_AT_ONCE = 4096  # of a head, that are centred
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_device(name: str | None = None) -> torch.device:
    """The named device, or else the best one present: CUDA, then MPS, then the CPU."""
    if name is None and parse_flag_from_env("ACCELERATE_USE_CPU"):  # as `accelerate launch --cpu` sets it
        name = "cpu"
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
        return probe.device
    except (RuntimeError, AssertionError, ImportError):  # torch raises each of these for some missing backend
        raise CaliNetError(f"There is no device {name!r} here. Leave it out, or use 'cpu'.") from None


def choose_dtype(device: torch.device, name: str | None = None) -> torch.dtype | str:
    """The dtype to load weights in: the named one, else the checkpoint's own on CUDA, else float32.

    With a quantised type, this is the dtype of the other weights, and of the states.
    """
    if name is None or name in BYTES_PER_WEIGHT:
        return AS_STORED if device.type == "cuda" else torch.float32
    if name == AS_STORED:
        return name
    if name not in _DTYPES:
        raise CaliNetError(f"The dtype {name!r} is unknown. Choose from {', '.join([*_DTYPES, *BYTES_PER_WEIGHT])}.")
    return _DTYPES[name]


def device_of(module: torch.nn.Module) -> torch.device:
    """Where a module's first weight is when it runs. Between passes, one that is offloaded is on no device."""
    weight = next(module.parameters())
    if not weight.is_meta:
        return weight.device
    if hook := next((vars(part)["_hf_hook"] for part in module.modules() if has_offloaded_params(part)), None):
        return torch.device(hook.execution_device)
    raise CaliNetError("The model has weights on the meta device, which holds no data. Load it with `from_pretrained`.")


@contextmanager
def resident(module: torch.nn.Module, recurse: bool = True) -> Iterator[None]:
    """Keep a module's offloaded weights loaded, so that they can be read, however often it runs meanwhile."""
    with ExitStack() as stack:
        for part in filter(has_offloaded_params, module.modules() if recurse else [module]):
            stack.enter_context(align_module_device(part))
            hook = vars(part)["_hf_hook"]
            hook.offload = False
            stack.callback(setattr, hook, "offload", True)
        yield


def bf16_is_fast(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 itself. Emulated, it is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and any(cpu_capabilities().get(name) for name in ("amx_bf16", "avx512_bf16"))


def cpu_capabilities() -> Mapping[str, Any]:
    """Empty with the older releases of torch, which cannot tell."""
    return torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}


def is_emulated(model: torch.nn.Module) -> bool:
    """Whether the model is in a half precision that the processor cannot multiply itself."""
    dtype, device = next(model.parameters()).dtype, device_of(model)
    return device.type == "cpu" and (dtype == torch.float16 or (dtype == torch.bfloat16 and not bf16_is_fast(device)))


def warn_if_slow(model: torch.nn.Module) -> None:
    """Emulated half precision can turn a run of minutes into one of hours."""
    if is_emulated(model):
        logger.warning(
            "The model is in %s, which this processor may run many times slower than float32. If so, leave out "
            "--dtype, or in Python pass `model.float()`.",
            str(next(model.parameters()).dtype).removeprefix("torch."),
        )


def _is_rounded(model: torch.nn.Module) -> bool:
    return next(model.parameters()).dtype == torch.float32 and bf16_is_fast(device_of(model))


@contextmanager
def fast_precision(model: torch.nn.Module) -> Iterator[None]:
    """Run a float32 model in bfloat16 where that is fast. For training only: reported scores are never rounded so."""
    device = device_of(model)
    with ExitStack() as stack:
        if _is_rounded(model):
            stack.enter_context(torch.autocast(device.type, torch.bfloat16))
        # A CPU's fused kernel is made for long texts, and is slower on short ones.
        stack.enter_context(sdpa_kernel(SDPBackend.MATH) if device.type == "cpu" else without_cudnn_attention())
        yield


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """cuDNN makes a plan for each new shape, which takes hundreds of times as long as a short text's attention."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def rounded_bytes(model: Any) -> Counter[torch.device]:
    """The memory that `rounded_once` and `centred_head` take."""
    head, needed = model.get_output_embeddings(), Counter[torch.device]()
    for weight in _weights_to_round(model):
        needed[weight.device] += 2 * weight.numel()
    return needed + Counter({device_of(head): 2 * head.weight.numel() * _is_rounded(model)})


def _weights_to_round(model: Any) -> list[torch.Tensor]:
    """Those that `fast_precision` rounds again in every pass, less the head's and any that are offloaded."""
    layers = [each for each in model.modules() if type(each) in (torch.nn.Linear, Conv1D)] * _is_rounded(model)
    weights = {each.weight for each in layers if each.weight.dtype == torch.float32 and not each.weight.is_meta}
    ends = model.get_output_embeddings().weight, model.get_input_embeddings().weight
    return list(weights - {next(model.parameters()), *ends})  # the first tells the model's dtype


@contextmanager
def rounded_once(model: Any) -> Iterator[None]:
    """For many small passes, all in `fast_precision`. Weights are rounded now, and the originals come back after."""
    with ExitStack() as stack:
        for weight in _weights_to_round(model):
            stack.callback(setattr, weight, "data", weight.data)
            weight.data = weight.data.bfloat16()
        yield


@contextmanager
def centred_head(model: Any) -> Iterator[None]:
    """Where `fast_precision` would round logits, keep what all share in float32.

    GPT-2's lie near -100, where bfloat16 steps by a half.
    """
    head = model.get_output_embeddings()
    if not (_is_rounded(model) and type(head) is torch.nn.Linear):
        yield
        return

    def forward(states: torch.Tensor) -> torch.Tensor:
        with torch.autocast(weight.device.type, enabled=False):
            states = states.to(mean)
            logits = torch.nn.functional.linear(states.bfloat16(), weight) + states @ mean[:, None]
        return logits if bias is None else logits + bias

    with resident(head), torch.no_grad():
        mean, bias = head.weight.mean(0), head.bias
        weight = torch.empty_like(head.weight, dtype=torch.bfloat16)
        for rounded, rows in zip(*(each.split(_ROWS_AT_ONCE) for each in (weight, head.weight)), strict=True):
            rounded.copy_(rows - mean)
    with replacing_forward(head, forward):
        yield


@contextmanager
def replacing_forward(module: torch.nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")  # accelerate's hooks live there
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """No dropout, and kernels that suit our passes, in the block. Afterwards each module is in the mode that it had."""
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        with without_repacking(model), without_cudnn_attention():
            yield
    finally:
        for module in training:
            module.training = True
