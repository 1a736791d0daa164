"""Iterated Reset, as we read it: now and then during training, prune, and let the pruned weights grow again."""

from typing import Any

import torch
from transformers import TrainerCallback

from calinet_peft.analysis.pruning.amounts import checked_amount
from calinet_peft.analysis.pruning.layers import Layers, fully_connected
from calinet_peft.analysis.pruning.magnitudes import smallest
from calinet_peft.errors import CaliNetError

# Adam's second moment stays. It holds no direction, and without it the next steps would be several times too long.
_MOMENTA = ("exp_avg", "momentum_buffer")


class IteratedReset(TrainerCallback):
    """Periodically set the smallest weights of the fully connected layers, and their momentum, to zero.

    Sreedhar and Srinath name Iterated Reset as a way to delay the memorising of facts, and do not define it. This
    reading is ours: it repeats the pruning that they found to remove facts. Give it to `Trainer` as a callback, or
    call `before_step` in a loop of your own.

    It keeps no state and draws no random number. So a resumed run resets as an unbroken one does, and processes
    that hold the same weights still do afterwards.

    Args:
        every: The optimiser steps between resets.
        amount: The share of the trained weights to reset.
        until: The last step that a reset may follow. By default they go on to the end.
        per_layer: As in `prune`.
    """

    def __init__(self, every: int, amount: float = 0.2, *, until: int | None = None, per_layer: bool = False) -> None:
        if not isinstance(every, int) or every < 1:
            raise CaliNetError(f"`every` is {every!r}. Give a whole number of optimiser steps, 1 or more.")
        if until is not None and (not isinstance(until, int) or until < every):
            raise CaliNetError(f"`until` is {until!r}. Give the number of a step, {every} or later, or leave it out.")
        self._every: int = every
        self._until: int | None = until
        self._amount, self._per_layer = checked_amount(amount), per_layer

    def before_step(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer, steps_done: int) -> bool:
        """Reset if it is due, and say whether it was. Call this in every process, before a step's forward pass."""
        if steps_done == 0:
            _trained(model, optimizer)  # so that a run which cannot be reset fails at once
        if steps_done == 0 or steps_done % self._every or (self._until is not None and steps_done > self._until):
            return False
        for weight, mask in smallest(_trained(model, optimizer), self._amount, self._per_layer):
            weight.detach().masked_fill_(mask, 0)
            for name, state in optimizer.state.get(weight, {}).items():
                if name in _MOMENTA and type(state) is torch.Tensor and state.shape == mask.shape:
                    state.masked_fill_(mask.to(state.device), 0)
        return True

    def on_step_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        """At a step's start, so that no checkpoint, evaluation or final model is one that has just been reset."""
        self.before_step(objects["model"], objects["optimizer"], state.global_step)


def _trained(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Layers:
    """A weight that is not trained could not grow again."""
    held = {id(weight) for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad}
    layers = {name: [w for w in layer if id(w) in held] for name, layer in fully_connected(model).items()}
    if not any(layers.values()):
        raise CaliNetError(
            "IteratedReset found no fully connected layer that the optimiser trains. Unfreeze some, and give it the "
            "model's own optimiser; those of DeepSpeed and FSDP hold copies or shards, and are not supported."
        )
    return {name: layer for name, layer in layers.items() if layer}
