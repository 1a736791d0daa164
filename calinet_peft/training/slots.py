"""The answer slots of one FFN while they are trained, and their export to the tuner's weights."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from calinet_peft.training.groups import Group, slot_weights
from calinet_peft.training.whitening import Whitening
from calinet_peft.tuner.ffn import FFN

START_THRESHOLD = 0.5
# Keys score about 1 on their own fact. Scaled up this much, a GELU or SiLU is as silent below zero as a ReLU.
SHARPNESS = 64.0


class Slots(nn.Module):
    """Keys in whitened space, and values in units of the residual stream's size.

    Args:
        centres: The whitened state that each slot should first fire on, (slots, width + 1).
        values: Their first values, (slots, width).
        scale: The size of the residual stream.
    """

    def __init__(
        self,
        whitening: Whitening,
        centres: Tensor,
        values: Tensor,
        scale: float,
        activation: Callable[[Tensor], Tensor],
        gated: bool,
    ) -> None:
        super().__init__()
        centres = centres[:, :-1]
        self.keys = nn.Parameter(centres / centres.square().sum(1, keepdim=True).clamp(min=0.01))
        self.thresholds = nn.Parameter(centres.new_full((len(centres),), START_THRESHOLD))
        self.values = nn.Parameter(values)
        self.whitening = whitening
        self.scale = scale
        self.activation = activation
        self.gated = gated
        self.peak = float(activation(torch.tensor(SHARPNESS)))

    def firing(self, whitened: Tensor, margin: float = 0.0) -> Tensor:
        """Each slot's activation, (..., slots), were its threshold lower by `margin`."""
        scores = whitened @ self._keys_with_thresholds(margin).T
        firing = self.activation(scores * SHARPNESS) / self.peak
        return firing * whitened[..., -1:] if self.gated else firing

    def delta(self, firing: Tensor) -> Tensor:
        """What the slots add to the FFN's output, (..., width)."""
        return firing @ self.values * self.scale

    def disturbance(self, whitened: Tensor, margin: float = 0.0) -> Tensor:
        """A bound on the size of `delta` for each state, as a share of the stream. It needs no output head."""
        return self.firing(whitened, margin).abs() @ self.values.norm(dim=1).add(1e-8)

    @torch.no_grad()
    def export(self, ffn: FFN) -> Group:
        """The slots as the tuner's layer stores them."""
        keys, values = self._keys_with_thresholds(0.0) * SHARPNESS, self.values * self.scale / self.peak
        return Group(ffn.name, "answer", slot_weights(ffn, self.whitening, keys, values))

    def _keys_with_thresholds(self, margin: float) -> Tensor:
        return torch.cat([self.keys, (margin - self.thresholds)[:, None]], dim=1)
