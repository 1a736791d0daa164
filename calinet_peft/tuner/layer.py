"""The slots of one FFN.

Nothing is kept between calls, so threads, compilation and gradient checkpointing are safe.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.activations import ACT2FN

from calinet_peft.errors import CaliNetError
from calinet_peft.tuner.config import CaliNetConfig
from calinet_peft.tuner.exactness import check_slots, refusal
from calinet_peft.tuner.ffn import FFN
from calinet_peft.tuner.neurons import count_neurons, resize
from calinet_peft.tuner.sparsity import is_bare, slot_output


def slot_activation(ffn: FFN, config: CaliNetConfig) -> Callable[[Tensor], Tensor]:
    """The activation that slots beside this FFN use."""
    return ACT2FN[config.activation] if config.activation else copy.deepcopy(ffn.activation)


class CaliNetLayer(nn.Module, BaseTunerLayer):
    """Holds each adapter's slots for one FFN, and wraps an FFN that is a single module.

    Slots mirror their FFN's neurons: they have a bias only if those do, and a gate only if those do. Merged, they
    are its last neurons.
    """

    adapter_layer_names = ("calinet_key", "calinet_gate", "calinet_value")
    other_param_names = ("calinet_dropout", "activations", "activation_names", "configs")
    set_adapter: Callable[..., None]  # from BaseTunerLayer, like the next
    active_adapters: list[str]
    ffn: FFN

    def __init__(self, base_layer: nn.Module) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.calinet_key = nn.ModuleDict()
        self.calinet_gate = nn.ModuleDict()
        self.calinet_value = nn.ModuleDict()
        self.calinet_dropout = nn.ModuleDict()
        self.activations: dict[str, Callable[[Tensor], Tensor]] = {}
        self.activation_names: dict[str, str | None] = {}
        self.configs: dict[str, CaliNetConfig] = {}
        self.merged_adapters: list[str] = []
        self._merged_neurons = 0

    def update_layer(self, adapter_name: str, config: CaliNetConfig, ffn: FFN, num_slots: int) -> None:
        """Add an adapter's slots. Their values start at zero, so they change nothing."""
        self.ffn, weight = ffn, ffn.up.weight
        # Never the host's half precision: transformers' `load_adapter` would round the saved slots to it.
        like_host = {"device": weight.device, "dtype": weight.dtype if weight.dtype == torch.float64 else torch.float32}
        self.calinet_key[adapter_name] = nn.Linear(ffn.width, num_slots, bias=ffn.biased, **like_host)
        if ffn.gated:
            self.calinet_gate[adapter_name] = nn.Linear(ffn.width, num_slots, bias=ffn.biased, **like_host)
        value = nn.Linear(num_slots, ffn.width, bias=False, **like_host)
        nn.init.zeros_(value.weight)
        self.calinet_value[adapter_name] = value
        self.calinet_dropout[adapter_name] = nn.Dropout(config.dropout)
        self.activations[adapter_name] = slot_activation(ffn, config)
        self.activation_names[adapter_name] = config.activation
        self.configs[adapter_name] = config
        self.set_adapter(self.active_adapters, inference_mode=config.inference_mode)

    def _move_adapter_to_device_of_base_layer(self, adapter_name: str, device: torch.device | None = None) -> None:
        """For `low_cpu_mem_usage`. peft's own finds no device in a whole FFN, and rounds slots to the host's dtype."""
        device = device or self.ffn.up.weight.device
        for modules in (self.calinet_key, self.calinet_gate, self.calinet_value):
            if adapter_name in modules and not (
                device.type == "meta" or next(modules[adapter_name].parameters()).is_meta
            ):
                modules[adapter_name].to(device)

    def delta(self, hidden: Tensor) -> Tensor | None:
        """What the active slots add to the FFN's output, (..., width), or None when there are none."""
        total = None
        for name in [] if self.disable_adapters else self.active_adapters:
            if name not in self.calinet_key or name in self.merged_adapters:
                continue
            added = self._output(name, hidden.to(next(self.calinet_key[name].parameters()).dtype))
            total = added if total is None else total + added
        return total

    def _output(self, name: str, states: Tensor) -> Tensor:
        gate: Any = self.calinet_gate[name] if name in self.calinet_gate else None  # noqa: SIM401  (it has no `get`)
        value: Any = self.calinet_value[name]
        scores, dropout = self.calinet_key[name](states), self.calinet_dropout[name]
        if not (torch.is_grad_enabled() or dropout.training) and is_bare(value) and (gate is None or is_bare(gate)):
            weight, bias = (None, None) if gate is None else (gate.weight, gate.bias)
            return slot_output(states, scores, self.activations[name], weight, bias, value.weight)
        firing = self.activations[name](scores)
        return value(dropout(firing if gate is None else firing * gate(states)))

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        output, delta = self.base_layer(hidden, *args, **kwargs), self.delta(hidden)
        return output if delta is None else output + delta.to(output.dtype)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """Make the named or the active slots neurons of the FFN. They are checked whatever `safe_merge` says."""
        if self.disable_adapters:
            raise refusal("it is disabled", "Enable it first.")
        wanted = dict.fromkeys(self.active_adapters if adapter_names is None else adapter_names)
        names = [name for name in wanted if name in self.calinet_key and name not in self.merged_adapters]
        for name in names:
            check_slots(self.ffn, self.activation_names[name], self._as_neurons(name))
        self.set_merged([*self.merged_adapters, *names])

    def unmerge(self) -> None:
        """Give the FFN its own weights back, bit for bit."""
        self.set_merged([])

    def set_merged(self, names: list[str]) -> None:
        """Have exactly these adapters merged, unchecked. While adapters are disabled they stay out of the FFN."""
        slots = [self._as_neurons(name) for name in names if not self.disable_adapters]
        added = sum(len(each["key.weight"]) for each in slots)
        if added or self._merged_neurons:
            joined = {part: torch.cat([each[part] for each in slots]) for part in slots[0]} if slots else {}
            resize(self.ffn, count_neurons(self.ffn) - self._merged_neurons, added, joined)
        self.merged_adapters, self._merged_neurons = names, added

    def enable_adapters(self, enabled: bool) -> None:
        super().enable_adapters(enabled)
        self.set_merged(self.merged_adapters)

    def unload_and_optionally_merge_module(self, **options: Any) -> nn.Module:
        """Called by the tuners of other methods alone, which would take this layer for one of their own."""
        raise CaliNetError("This model also has a CaliNet adapter. Merge or unload that one first.")

    def _as_neurons(self, name: str) -> dict[str, Tensor]:
        slots = {"value.weight": self.calinet_value[name].get_parameter("weight").detach().T}
        for part, modules in (("key", self.calinet_key), ("gate", self.calinet_gate)):
            if name in modules:
                slots |= {f"{part}.{kind}": tensor.detach() for kind, tensor in modules[name].named_parameters()}
        return slots
