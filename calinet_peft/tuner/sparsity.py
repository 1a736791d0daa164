"""Leave out the slots that are silent. Of a large table's thousands, a few fire on any one text."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

FEWEST_SLOTS = 256  # that repay the search
MOST_FIRING = 0.25  # the share of the slots beyond which picking them out costs more than it saves
FAR_BELOW, SILENT = -8.0, 1e-10  # from such a score down, an activation that has come this near to 0 stays there


def slot_output(
    states: Tensor,
    scores: Tensor,
    activation: Callable[[Tensor], Tensor],
    gate: Tensor | None,
    gate_bias: Tensor | None,
    values: Tensor,
) -> Tensor:
    """What slots add to their FFN's output, given their keys' scores on these states and their other weights."""
    if (live := _live(scores, activation)) is not None:
        scores, values = scores[..., live], values[:, live]
        gate, gate_bias = (None if each is None else each[live] for each in (gate, gate_bias))
    firing = activation(scores)
    return functional.linear(firing if gate is None else firing * functional.linear(states, gate, gate_bias), values)


def is_bare(module: nn.Module) -> bool:
    """Whether a linear layer's weights may be used without calling it: nothing watches it, or loads them for it."""
    hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return type(module) is nn.Linear and not hooked


def _live(scores: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor | None:
    """The slots that are not silent on every state, or None for all. A graph or an accelerator needs fixed shapes."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or not scores.is_cpu or not scores.numel():
        return None
    if scores.shape[-1] < FEWEST_SLOTS:
        return None
    highest = scores.detach().reshape(-1, scores.shape[-1]).amax(0)
    silent = (highest < FAR_BELOW) & (activation(highest.clone()).abs() < SILENT)
    live = (~silent).nonzero()[:, 0]
    return live if len(live) <= MOST_FIRING * len(silent) else None
