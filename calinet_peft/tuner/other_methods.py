"""Adapters of other methods, such as a LoRA, in a model that has slots.

Slots wrap a module, so peft no longer looks inside it, and the modules inside it get longer names. `_plugin.py` puts
the three wrappers of this file around methods of peft's `BaseTuner`. They act only on a model that has slots.
"""

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from typing import Any

from torch import Tensor, nn

from calinet_peft.errors import CaliNetError
from calinet_peft.tuner.attaching import wrappers_in
from calinet_peft.tuner.config import CaliNetConfig
from calinet_peft.tuner.layer import CaliNetLayer
from calinet_peft.tuner.model import name_taken


def checking_targets(inject_adapter: Callable[..., None]) -> Callable[..., None]:
    @wraps(inject_adapter)
    def checked(tuner: Any, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        if not isinstance(tuner.peft_config[adapter_name], CaliNetConfig) and (wrappers := wrappers_in(model)):
            _make_way(tuner, model, adapter_name, wrappers)
        inject_adapter(tuner, model, adapter_name, *args, **kwargs)

    return checked


def _make_way(tuner: Any, model: nn.Module, name: str, wrappers: Mapping[str, Any]) -> None:
    """peft has entered the new config already, so a refusal takes it out again."""
    layers = (layer for layer in wrappers.values() if isinstance(layer, CaliNetLayer))
    ours = {adapter: config for layer in layers for adapter, config in layer.configs.items()}
    if not ours:  # `delete_adapter` leaves the wrappers of the last slots behind
        for path, wrapper in reversed(list(wrappers.items())):
            model.set_submodule(path, wrapper.base_layer)
    elif name in ours:
        tuner.peft_config[name] = ours[name]
        raise name_taken(name)
    elif hidden := next(_targets_within(tuner, model, name, wrappers), None):
        del tuner.peft_config[name]
        raise CaliNetError(
            f"The adapter {name!r} acts on {hidden}, which peft cannot reach now that its FFN has slots. Load this "
            "adapter onto the base model first, and the CaliNet adapter after it."
        )


def _targets_within(tuner: Any, model: nn.Module, name: str, wrappers: Mapping[str, Any]) -> Iterator[str]:
    """The wrapped modules and parameters that an adapter asks for, by the names that they would have without slots."""
    config = tuner._prepare_adapter_config(copy.deepcopy(tuner.peft_config[name]), tuner.get_model_config(model))
    all_linear = str(config.target_modules).lower() == "all-linear"
    endings = [*(getattr(config, "modules_to_save", None) or ()), *(getattr(config, "target_parameters", None) or ())]
    for path, wrapper in wrappers.items():
        if list(wrapper.base_layer.parameters()):
            for key, _ in wrapper.base_layer.named_modules(prefix=path):
                if all_linear or tuner._check_target_module_exists(config, key) or key.endswith(tuple(endings)):
                    yield key
            yield from (key for key, _ in wrapper.base_layer.named_parameters(path) if key.endswith(tuple(endings)))


def saving_past_slots(get_state_dict: Callable[..., dict[str, Tensor]]) -> Callable[..., dict[str, Tensor]]:
    @wraps(get_state_dict)
    def saving(cls: type, model: nn.Module, config: Any, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        tensors = get_state_dict(cls, model, config, *args, **kwargs)
        return tensors if isinstance(config, CaliNetConfig) else _renamed(tensors, model, "base_layer.", "")

    return saving


def loading_past_slots(remap: Callable[..., dict[str, Tensor]]) -> Callable[..., dict[str, Tensor]]:
    @wraps(remap)
    def loading(
        cls: type, model: nn.Module, config: Any, adapter_name: str, state_dict: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        tensors = state_dict if isinstance(config, CaliNetConfig) else _renamed(state_dict, model, "", "base_layer.")
        return remap(cls, model, config, adapter_name, tensors)

    return loading


def _renamed(tensors: dict[str, Tensor], model: nn.Module, old: str, new: str) -> dict[str, Tensor]:
    """Replace what follows the name of each wrapper."""
    if not (paths := "|".join(map(re.escape, wrappers_in(model)))):
        return tensors
    pattern = re.compile(rf"((?:^|\.)(?:{paths})\.){re.escape(old)}")
    return {pattern.sub(rf"\g<1>{new}", key, count=1): tensor for key, tensor in tensors.items()}
