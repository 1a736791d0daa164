"""Find a model's FFNs.

Layouts are recognised by the names of their parts or by what they compute, never by the model's name.
"""

import json
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from calinet_peft.errors import CaliNetError
from calinet_peft.tuner.architectures import (
    Form,
    Layout,
    Projection,
    is_evident,
    is_expert,
    joined,
    match,
    match_named,
    part,
    sizes,
)
from calinet_peft.tuner.config import CaliNetConfig
from calinet_peft.tuner.discovery import activation_of, discover
from calinet_peft.tuner.tracing import ProbeError, has_two_stacks, same

# What a probe found stays on the model as text: a copy needs no second probe, and a pickle does not need this package.
_RECORD = "_calinet_layouts"


@dataclass(frozen=True)
class FFN:
    """One feed-forward network of a model.

    Attributes:
        name: The module that the slots wrap.
        names: Every module name by which a user may choose this FFN.
        stack: "encoder" or "decoder" in a seq2seq model, and empty in any other.
        up: The projection whose output is activated. Its input is what keys read.
        down: The projection back. Its output is what values add to.
        activation_name: The attribute of the parent module that holds `activation`. Empty if none does.
        linear: In a gated FFN, the projection that multiplies the activated one. None if the two are fused in
            `up`, whose first half is then the activated one.
        parent: The module that holds all the parts.
        down_name: The path of `down` within it.
    """

    name: str
    names: tuple[str, ...]
    stack: str
    form: Form
    up: Projection
    down: Projection
    activation: Callable[[Tensor], Tensor]
    activation_name: str
    gated: bool
    linear: Projection | None = None
    parent: nn.Module | None = field(default=None, repr=False)
    down_name: str = ""

    @property
    def width(self) -> int:
        """The size of the hidden states that go in and come out."""
        return sizes(self.down)[1]

    @property
    def block(self) -> str:
        """The name of its transformer layer, whose input is the residual stream."""
        return re.sub(r"(?<=\.)(\d+(\.\d+)*)\..*", r"\1", self.name)

    @property
    def biased(self) -> bool:
        """Whether its neurons have a bias."""
        return getattr(self.up, "bias", None) is not None


def find_ffns(model: nn.Module) -> list[FFN]:
    """Every FFN that text passes through, first to last, whether or not it has slots already."""
    return [_ffn(model, layout) for layout in _layouts(model) if not layout.idle]


def name_ffns(model: nn.Module, names: dict[str, str]) -> None:
    """From now on, this model's FFNs are those with the parts that an `ffn_layout` names."""
    suggested = match_named(model, names)
    if names == _record(model)[0]:
        return
    if any(hasattr(module, "calinet_key") for module in model.modules()):
        raise CaliNetError("This model has an adapter with another `ffn_layout`. Give all its adapters the same one.")
    try:
        layouts = discover(model, suggested, search=False)
    except ProbeError:
        layouts = [layout for layout in suggested if is_evident(model, layout)]
    layouts = [layout for layout in layouts if _can_attach(model, layout)]
    if all(layout.idle for layout in layouts):
        raise CaliNetError(
            f"`ffn_layout` fits {suggested[0].parent or type(model).__name__}, but slots cannot attach there. One "
            "module must take the FFN's input and return its output, or else nothing but the activation may come "
            "between the projections. Check which is 'up', and the 'activation'."
        )
    _keep(model, names, layouts)


def choose_ffns(model: nn.Module, config: CaliNetConfig) -> list[FFN]:
    """The FFNs that a config asks for, first to last."""
    if config.ffn_layout is not None:
        name_ffns(model, config.ffn_layout)
    else:
        config.ffn_layout = _record(model)[0]  # without it, the saved adapter would not find its FFNs in a fresh model
    if config.target_modules is not None:
        return _by_name([_ffn(model, layout) for layout in _layouts(model)], config.target_modules)
    ffns = find_ffns(model)
    if not config.inference_mode and (experts := _experts(model)):  # a stored adapter still loads
        raise CaliNetError(
            f"{_mixture(model, experts)} Its other FFNs, such as {ffns[-1].name}, take slots if `target_modules` "
            "names them."
        )
    stack = [ffn for ffn in ffns if ffn.stack in ("", config.stack or "decoder")]
    layers = config.layers if isinstance(config.layers, list) else [-1 if config.layers is None else config.layers]
    for layer in layers:
        if not -len(stack) <= layer < len(stack):
            raise CaliNetError(
                f"There is no layer {layer} in the {config.stack or 'model'}, which has {len(stack)}. "
                f"Choose from 0 to {len(stack) - 1}, or count from the end with -1."
            )
    return [stack[index] for index in sorted({layer % len(stack) for layer in layers})]


def count_slots(ffns: list[FFN], config: CaliNetConfig) -> dict[str, int]:
    """How many slots each chosen FFN gets."""
    counts = {ffn.name: config.num_slots for ffn in ffns}
    for name, count in (config.slot_pattern or {}).items():
        counts |= {ffn.name: count for ffn in _by_name(ffns, [name])}
    return counts


def _by_name(ffns: list[FFN], targets: str | list[str]) -> list[FFN]:
    patterns = {targets: targets} if isinstance(targets, str) else {name: re.escape(name) for name in targets}
    chosen: set[str] = set()
    for target, pattern in patterns.items():
        hits = {ffn.name for ffn in ffns if any(re.fullmatch(rf"(.*\.)?(?:{pattern})", name) for name in ffn.names)}
        if not hits:
            raise CaliNetError(f"No FFN is called {target!r}. They run from {ffns[0].name!r} to {ffns[-1].name!r}.")
        chosen |= hits
    return [ffn for ffn in ffns if ffn.name in chosen]


def _layouts(model: nn.Module) -> list[Layout]:
    if layouts := _record(model)[1]:
        return layouts
    layouts = match(model)
    composite = getattr(getattr(model, "config", None), "sub_configs", None)  # some of its parts may not read text
    if layouts and not composite and all(is_evident(model, layout) for layout in layouts):
        return layouts
    reason = "none of its linear layers feed one another through an activation in a way that slots can join"
    try:
        layouts = discover(model, layouts, search=True)
    except ProbeError as error:
        reason = f"no layout is known by name, and it did not run on a few tokens ({error})"
    layouts = [layout for layout in layouts if _can_attach(model, layout)]
    if not all(layout.idle for layout in layouts):
        _keep(model, None, layouts)
        return layouts
    if experts := _experts(model):
        raise CaliNetError(f"{_mixture(model, experts)} Use a dense model.")
    raise CaliNetError(
        f"{type(model).__name__} has no feed-forward network that could be found: {reason}. If it has one made of "
        "linear layers, name them with `ffn_layout`, such as {'up': 'fc1', 'down': 'fc2', 'activation': 'gelu'}."
    )


def _can_attach(model: nn.Module, layout: Layout) -> bool:
    """The slots' sum passes an activation module untouched, and a bare function only if f(x) - f(-x) = x."""
    parent = part(model, layout.parent)
    if layout.form is not Form.LOOSE or isinstance(part(parent, layout.activation), nn.Module):
        return bool(layout.wrapped)
    activation, points = activation_of(parent, layout), torch.linspace(-4, 4, 8)
    return same(activation(points.clone()) - activation(-points), points)


def _record(model: nn.Module) -> tuple[dict[str, str] | None, list[Layout]]:
    """The user's `ffn_layout` and the FFNs that were found, in this model or in one that it wraps."""
    for prefix, module in model.named_modules():
        if _RECORD in vars(module):
            names, rows = json.loads(vars(module)[_RECORD])
            layouts = [Layout(**row | {"form": Form(row["form"])}) for row in rows]
            layouts = [replace(layout, parent=joined(prefix, layout.parent)) for layout in layouts]
            return names, [layout for layout in layouts if part(model, layout.path(layout.down)) is not None]
        if prefix.count(".") > 1:  # peft's wrappers go two deep
            break
    return None, []


def _keep(model: nn.Module, names: dict[str, str] | None, layouts: list[Layout]) -> None:
    setattr(model, _RECORD, json.dumps([names, list(map(asdict, layouts))]))


def _ffn(model: nn.Module, layout: Layout) -> FFN:
    parent: Any = part(model, layout.parent)
    stack = re.search("(en|de)coder", layout.parent)  # the first: a decoder may be a BERT, with its own `encoder`
    return FFN(
        name=layout.wrapped,
        names=(layout.wrapped, layout.parent, layout.path(layout.up), layout.path(layout.down)),
        stack=(stack[0] if stack else "decoder") if has_two_stacks(model) else "",
        form=layout.form,
        up=part(parent, layout.up),
        down=part(parent, layout.down),
        activation=activation_of(parent, layout),
        activation_name=layout.activation if callable(part(parent, layout.activation)) else "",
        gated=layout.gated,
        linear=part(parent, layout.linear) if layout.linear else None,
        parent=parent,
        down_name=layout.down,
    )


def _experts(model: nn.Module) -> str:
    return next((name for name, module in model.named_modules() if is_expert(name, module)), "")


def _mixture(model: nn.Module, experts: str) -> str:
    return (
        f"{type(model).__name__} is a mixture of experts ({experts}). Each token passes through only some of them, so "
        "those layers have no one FFN for slots to widen."
    )
