"""Run a model on a few tokens, and note what each of its modules reads and writes."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from calinet_peft.runtime.hardware import evaluating
from calinet_peft.tuner.architectures import own_modules

TOKENS = range(5, 13)  # past the usual special tokens, and within any vocabulary


class ProbeError(Exception):
    """The model does not run on token ids alone."""


@dataclass(frozen=True)
class Call:
    """A module's first two arguments and its output. Whatever is not a tensor of real numbers is None."""

    first: Tensor | None
    second: Tensor | None
    output: Tensor | None


def trace(model: nn.Module) -> dict[str, Call]:
    """The first call of each module, by its name, in the order in which they return."""
    calls: dict[str, Call] = {}

    def note(name: str, _: nn.Module, args: tuple, output: Any) -> None:
        if name not in calls:
            values = (*(*args, None, None)[:2], output)
            calls[name] = Call(
                *(v.clone() if isinstance(v, Tensor) and v.is_floating_point() else None for v in values)
            )

    with ExitStack() as stack:
        for name, module in own_modules(model):
            stack.enter_context(module.register_forward_hook(partial(note, name)))
        run(model)
    return calls


@torch.no_grad()
def run(model: nn.Module) -> Tensor:
    """The model's first output, which is its logits if it has a head. Its mode and torch's seed stay as they were."""
    device = next((parameter.device for parameter in model.parameters() if not parameter.is_meta), None)
    if device is None:
        raise ProbeError("its weights are not loaded")
    ids = torch.tensor([TOKENS], device=device)
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if has_two_stacks(model) else {})
    try:
        with evaluating(model), torch.random.fork_rng(devices=[]):
            output = model(**inputs)
        return output if isinstance(output, Tensor) else output[0]
    except Exception as error:  # any model's code may be behind this call
        raise ProbeError(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}") from error


def has_two_stacks(model: nn.Module) -> bool:
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False)


def difference(found: Tensor | None, expected: Tensor | None) -> float:
    """Relative to the size of what is expected. It is infinite when they cannot be compared."""
    if found is None or expected is None or found.numel() != expected.numel() or found.shape[-1] != expected.shape[-1]:
        return torch.inf
    gap = found.to(expected.device).float().flatten() - expected.float().flatten()
    return (gap.norm() / expected.float().norm()).nan_to_num(torch.inf, torch.inf).item() if gap.any() else 0.0


def same(found: Tensor | None, expected: Tensor | None) -> bool:
    """Equal but for rounding."""
    if found is None or expected is None:
        return False
    exact = {found.dtype, expected.dtype} <= {torch.float32, torch.float64}
    return difference(found, expected) < (1e-3 if exact else 3e-2)
