"""The part of a model that follows its last FFN, as a function of the residual stream.

It is found by watching a forward pass, and trusted only if it reproduces the model's own logits.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from calinet_peft.runtime.quantisation import is_quantised_layer
from calinet_peft.scoring.base import Example, Scorer
from calinet_peft.tuner.ffn import FFN


@dataclass(frozen=True)
class Unembed:
    """Residual stream to logits.

    Attributes:
        entry: The first module after the FFN. Its input is the stream, to which slots add.
        steps: From the stream to the input of the output head.
        weight: The head's weights, (vocabulary, width).
        bias: All that is added to the head's product, (vocabulary,).
    """

    entry: nn.Module
    steps: tuple[Callable[[Tensor], Tensor], ...]
    weight: Tensor
    bias: Tensor

    def features(self, stream: Tensor) -> Tensor:
        """What the head reads, (positions, width)."""
        stream = stream.to(self.weight.dtype)
        for step in self.steps:
            stream = step(stream)
        return stream.float()

    def logits(self, stream: Tensor) -> Tensor:
        """(positions, vocabulary)."""
        return (self.features(stream).to(self.weight.dtype) @ self.weight.T).float() + self.bias


@torch.no_grad()
def find_unembed(scorer: Scorer, ffn: FFN, example: Example) -> Unembed | None:
    """The unembed after this FFN, or None when more than a chain of position-wise modules follows it."""
    head = scorer.model.get_output_embeddings()
    calls, logits = _calls_after(scorer, ffn, example, nudge=0.0)
    if len(calls) < 2 or calls[-1][0] is not head or not isinstance(head, nn.Linear) or is_quantised_layer(head):
        return None
    steps: list[Callable[[Tensor], Tensor]] = []
    for (module, _, output), (_, next_input, _) in pairwise(calls):
        if (between := _between(output, next_input)) is None:
            return None
        steps += [module, between]
    product = nn.functional.linear(calls[-1][1], head.weight)
    unembed = Unembed(calls[0][0], tuple(steps), head.weight.detach(), (logits.float() - product.float()).mean(0))

    stream = calls[0][1]
    nudge = torch.randn(ffn.width, generator=torch.Generator().manual_seed(0)).to(stream) * stream.std()
    _, nudged_logits = _calls_after(scorer, ffn, example, nudge)
    return unembed if _close(unembed.logits(stream + nudge), nudged_logits) else None


def _calls_after(
    scorer: Scorer, ffn: FFN, example: Example, nudge: Tensor | float
) -> tuple[list[tuple[nn.Module, Tensor, Tensor]], Tensor]:
    """Add `nudge` to the FFN's output. Returns the logits, and each later module with its input and output."""
    calls: list[tuple[nn.Module, Tensor, Tensor]] = []
    blanks = slice(example.start, example.start + len(example.labels))

    def at_blanks(states: Tensor) -> Tensor:
        states = states.reshape(-1, states.shape[-1])
        return states if len(states) == len(example.labels) else states[blanks]

    def note(module: nn.Module, args: tuple, output: object) -> None:
        if module is ffn.down:
            calls.clear()
        elif args and isinstance(args[0], Tensor) and isinstance(output, Tensor) and args[0].is_floating_point():
            calls.append((module, args[0], output))

    with ExitStack() as stack:
        stack.enter_context(ffn.down.register_forward_hook(lambda _, args, output: output + nudge))
        for module in scorer.model.modules():
            if not any(module.children()) and not isinstance(module, nn.Dropout):
                stack.enter_context(module.register_forward_hook(note))
        logits = scorer.logits([example])
    return [(module, at_blanks(given), at_blanks(made)) for module, given, made in calls], logits


def _between(output: Tensor, next_input: Tensor) -> Callable[[Tensor], Tensor] | None:
    """What happens outside any module between two of them: T5 rescales, and RoBERTa applies a GELU."""
    if output.shape != next_input.shape:
        return None
    rescale = partial(torch.mul, other=(next_input.float().norm() / output.float().norm()).item())
    return next((step for step in (rescale, nn.functional.gelu) if _close(step(output), next_input)), None)


def _close(found: Tensor, expected: Tensor) -> bool:
    tolerance = 1e-3 if expected.dtype == torch.float32 else 3e-2
    return bool((found.float() - expected.float()).norm() <= tolerance * expected.float().norm())
