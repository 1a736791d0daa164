"""Find the config under which transformers builds a model with wider FFNs.

No field is known by name. Each candidate is changed, the model is built without weights, and its shapes are compared.
"""

import copy
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from calinet_peft.tuner.exactness import refusal
from calinet_peft.tuner.ffn import FFN
from calinet_peft.tuner.neurons import count_neurons, resize, widened_shapes

ALIGNMENT = 256  # llama.cpp's k-quants have blocks of this size, and tensor parallelism needs round widths too

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Widening:
    """How a model has to change for a config to describe it.

    Attributes:
        neurons: The FFNs that share a width with one that has grown, and that width.
        before, after: The model without weights, under its own config and under the new one.
    """

    neurons: list[tuple[FFN, int]]
    before: nn.Module
    after: nn.Module

    def pad(self) -> None:
        """Fill the FFNs up with neurons that add nothing."""
        for ffn, neurons in self.neurons:
            resize(ffn, count_neurons(ffn), neurons - count_neurons(ffn))

    def describe(self, model: nn.Module) -> None:
        """Bring the configs of a model that has no slots left up to date, and the sizes that its modules noted."""
        copies: dict[int, Any] = {}  # the configs may be another model's too
        before, after = dict(self.before.named_modules()), dict(self.after.named_modules())
        for name, module in model.named_modules():
            for attribute, value in list(vars(module).items()):
                if isinstance(value, PreTrainedConfig):
                    vars(module)[attribute] = copy.deepcopy(value, copies)
            if name in before:
                _follow(module, before[name], after[name])


def plan_widening(model: nn.Module, ffns: Sequence[FFN]) -> Widening:
    """Find widths with room for every neuron that `ffns`, all the model's, have now."""
    config = getattr(model, "config", None)
    before = _build(model, config.to_dict()) if isinstance(config, PreTrainedConfig) else None
    if config is None or before is None:
        raise refusal(
            f"{type(model).__name__} is not built from a transformers config, which has to record the new width",
            "Use `merge_adapter`, or keep the adapter attached.",
        )
    names = {module: name.replace(".base_layer", "") for name, module in model.named_modules()}

    def shapes_of(ffn: FFN, neurons: int) -> Shapes:
        return {f"{names[part]}.{name}": shape for (part, name), shape in widened_shapes(ffn, neurons).items()}

    def fits(ffn: FFN, neurons: int, shapes: Shapes) -> bool:
        return shapes_of(ffn, neurons).items() <= shapes.items()

    fields, after, shapes = config.to_dict(), before, _shapes(before)
    widths: dict[str, tuple[FFN, int]] = {}
    for ffn in sorted(ffns, key=count_neurons, reverse=True):
        if ffn.name in widths or fits(ffn, count_neurons(ffn), shapes):
            continue
        old = next((n for n in shapes.get(f"{names[ffn.down]}.weight", ()) if fits(ffn, n, shapes)), None)
        if old is None or old > count_neurons(ffn):
            raise refusal(f"the model's config does not describe {ffn.name} as it is")
        step = math.gcd(old, ALIGNMENT)
        new = math.ceil(count_neurons(ffn) / step) * step
        for changed in _candidates(fields, old, new):
            built = _build(model, changed)
            found = {} if built is None else _shapes(built)
            alike = [other for other in ffns if fits(other, old, shapes) and fits(other, new, found)]
            expected = shapes | {name: shape for other in alike for name, shape in shapes_of(other, new).items()}
            if built is not None and fits(ffn, new, found) and found == expected:
                (fields, after), shapes = _with_twins(model, changed, built, old, new), found
                widths |= {other.name: (other, new) for other in alike}
                break
        else:
            raise refusal(
                f"no field of {type(config).__name__} widens {ffn.name} and leaves all but the FFNs alone, so "
                "transformers could not load the result",
                "Use `merge_adapter`, or keep the adapter attached.",
            )
    return Widening(list(widths.values()), before, after)


def _with_twins(
    model: nn.Module, fields: dict[str, Any], built: nn.Module, old: int, new: int
) -> tuple[dict[str, Any], nn.Module]:
    """The new width also where the config repeats the old one to no effect. Other tools may read it there."""
    for name in [name for name, value in fields.items() if str(name).endswith("intermediate_size") and value == old]:
        if (other := _build(model, fields | {name: new})) is not None and _shapes(other) == _shapes(built):
            fields, built = fields | {name: new}, other
    return fields, built


def _candidates(fields: dict[str, Any], old: int, new: int) -> Iterator[dict[str, Any]]:
    """The config with one field changed that may hold the width, or twice it, or leave it to a default.

    Last come those that also turn off a switch by which the width is derived from the field, as in LFM2.
    """
    likely = [name for name in fields if re.search("ff|inter|inner|mlp", str(name))]
    for name in sorted(fields, key=lambda name: name not in likely):
        value = fields[name]
        if isinstance(value, dict):
            yield from (fields | {name: inner} for inner in _candidates(value, old, new))
        elif type(value) is int and value in (old, 2 * old):
            yield fields | {name: new * value // old}
        elif value is None and not str(name).endswith("_id"):
            yield fields | {name: new}
    for switch in (name for name in likely if fields[name] is True):
        yield from (fields | {name: new, switch: False} for name in likely if type(fields[name]) is int)


def _build(model: Any, fields: dict[str, Any]) -> nn.Module | None:
    try:
        with torch.device("meta"):
            return type(model)(type(model.config).from_dict(copy.deepcopy(fields)))
    except Exception:  # a wrong field can fail in any way
        return None


def _shapes(model: nn.Module) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in (*model.named_parameters(), *model.named_buffers())}


def _follow(target: Any, before: Any, after: Any) -> None:
    for name, value in vars(after).items():
        earlier = vars(before).get(name)
        if isinstance(value, PreTrainedConfig) and name in vars(target):
            _follow(vars(target)[name], earlier, value)
        elif type(value) in (int, bool) and value != earlier:
            setattr(target, name, value)
