"""The ways in which slots attach to an FFN. Like the slots, no wrapper keeps anything between calls."""

from typing import Any

import torch
from torch import Tensor, nn

from calinet_peft.tuner.architectures import Form, part, sizes
from calinet_peft.tuner.ffn import FFN
from calinet_peft.tuner.layer import CaliNetLayer


def attach(ffn: FFN, parent: nn.Module, child_name: str) -> CaliNetLayer:
    """Wrap the module `ffn.name`, which is this child of `parent`, in a layer that has no slots yet."""
    wrappers = {Form.WHOLE: CaliNetLayer, Form.RESIDUAL: ResidualLayer, Form.LOOSE: LooseLayer}
    carriers = {ffn.activation_name: SkipColumns, ffn.down_name: AddColumns} if ffn.form is Form.LOOSE else {}
    if carriers and not (ffn.activation_name and isinstance(ffn.activation, nn.Module)):
        wrappers[Form.LOOSE], carriers = MirroredLayer, {ffn.down_name: AddDifference}
    child = getattr(parent, child_name)
    layer = wrappers[ffn.form](child).train(child.training)
    setattr(parent, child_name, layer)
    for path, carrier in carriers.items():
        holder_path, _, name = path.rpartition(".")
        holder = part(ffn.parent, holder_path)
        setattr(holder, name, carrier(getattr(holder, name), ffn))
    return layer


def wrappers_in(model: nn.Module) -> dict[str, Any]:
    """All that `attach` has put into a model, by name. Each holds what it wraps in `base_layer`."""
    return {name: module for name, module in model.named_modules() if isinstance(module, CaliNetLayer | SkipColumns)}


class ResidualLayer(CaliNetLayer):
    """Wraps BERT's `output(inner, h)`, which adds h to the FFN's result: the slots' sum rides along on h."""

    def forward(self, inner: Tensor, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        delta = self.delta(hidden)
        return self.base_layer(inner, hidden if delta is None else hidden + delta.to(hidden.dtype), *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """X-MOD looks for its language modules in `output`."""
        base_layer = vars(self).get("_modules", {}).get("base_layer")
        if base_layer is not None and name in base_layer._modules:
            return base_layer._modules[name]
        return super().__getattr__(name)


class LooseLayer(CaliNetLayer):
    """Wraps BART's `fc1`. The slots' sum travels as extra columns, past `SkipColumns` and into `AddColumns`."""

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        inner, delta = self.base_layer(hidden, *args, **kwargs), self.delta(hidden)
        return inner if delta is None else torch.cat([inner, *self.spare(delta.to(inner.dtype))], dim=-1)

    def spare(self, delta: Tensor) -> list[Tensor]:
        return [delta]


class MirroredLayer(LooseLayer):
    """For an activation that is a bare function, which no wrapper can skip. The sum travels with its negative.

    ReLU, GELU and SiLU all have f(x) - f(-x) = x, so `AddDifference` gets it back.
    """

    def spare(self, delta: Tensor) -> list[Tensor]:
        return [delta, -delta]


class SkipColumns(nn.Module):
    """Applies a module to the FFN's own columns only. peft's `unload` puts `base_layer` back."""

    def __init__(self, base_layer: nn.Module, ffn: FFN) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.ffn = ffn

    def get_base_layer(self) -> nn.Module:
        return self.base_layer

    unload_and_optionally_merge_module = CaliNetLayer.unload_and_optionally_merge_module

    def forward(self, inner: Tensor) -> Tensor:
        columns = sizes(self.ffn.down)[0]  # merging changes it
        if inner.shape[-1] == columns:
            return self.base_layer(inner)
        return self.join(self.base_layer(inner[..., :columns].contiguous()), inner[..., columns:])

    def join(self, output: Tensor, delta: Tensor) -> Tensor:
        return torch.cat([output, delta], dim=-1)


class AddColumns(SkipColumns):
    """Projects the FFN's own columns down, and adds the slots' sum."""

    def join(self, output: Tensor, delta: Tensor) -> Tensor:
        return output + delta


class AddDifference(SkipColumns):
    """Projects the FFN's own columns down, and adds the sum that a `MirroredLayer` sent."""

    def join(self, output: Tensor, delta: Tensor) -> Tensor:
        plus, minus = delta.chunk(2, dim=-1)
        return output + (plus - minus)
