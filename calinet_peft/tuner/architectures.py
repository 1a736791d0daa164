"""How FFNs are spread over modules: the layouts that are known by the names of their parts, and a user's own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import Any, TypeAlias

from torch import nn
from transformers.activations import ACT2CLS
from transformers.pytorch_utils import Conv1D

from calinet_peft.errors import CaliNetError

Projection: TypeAlias = nn.Linear | Conv1D


class Form(StrEnum):
    """How an FFN is spread over modules, which decides how slots attach to it."""

    WHOLE = auto()  # one module maps the input to the FFN's output
    RESIDUAL = auto()  # `output(inner, h)` projects down, adds the FFN's input h, and normalises
    LOOSE = auto()  # the projections sit among other things, as in the transformer layer itself


@dataclass(frozen=True)
class Layout:
    """The paths of an FFN's parts within their parent module.

    Attributes:
        linear: The projection that multiplies the activated one, unless the two are fused.
        activation: A path too, or a name in `transformers.activations` where the model calls a bare function.
        parent: The parent's name in the model, once the layout has been found there.
        idle: Text does not pass through it, as in a vision tower.
    """

    up: str
    down: str
    gated: bool = False
    linear: str = ""
    activation: str = ""
    parent: str = ""
    form: Form = Form.WHOLE
    idle: bool = False

    def path(self, part_name: str) -> str:
        """A part's name in the model."""
        return joined(self.parent, part_name)

    @property
    def wrapped(self) -> str:
        """The name of the module that slots wrap. Stored adapters depend on it."""
        inner = {Form.WHOLE: "", Form.RESIDUAL: self.down.partition(".")[0], Form.LOOSE: self.up}
        return self.path(inner[self.form])


KNOWN = (
    Layout("wi", "wo"),  # T5
    Layout("wi_0", "wo", gated=True, linear="wi_1"),  # Flan-T5, mT5
    Layout("fc1", "fc2"),  # BART, Pegasus, Marian
    Layout("intermediate.dense", "output.dense"),  # BERT, RoBERTa, ELECTRA, DeBERTa
    Layout("ffn", "ffn_output"),  # ALBERT
    Layout("lin1", "lin2"),  # DistilBERT
    Layout("Wi", "Wo", gated=True),  # ModernBERT
    Layout("c_fc", "c_proj"),  # GPT-2
    Layout("dense_h_to_4h", "dense_4h_to_h"),  # GPT-NeoX
    Layout("gate_proj", "down_proj", gated=True, linear="up_proj"),  # Llama, Qwen2, Gemma
    Layout("gate_up_proj", "down_proj", gated=True),  # Phi-3
)
_ACTIVATIONS = ("act", "act_fn", "activation", "activation_fn", "intermediate.intermediate_act_fn")
_KEYS = ("up", "down", "linear", "activation")


def match(model: nn.Module, layouts: Sequence[Layout] = KNOWN) -> list[Layout]:
    """Every place where the model has the parts of one of these layouts, with the form that their names suggest."""
    return [
        replace(layout, parent=name, activation=activation, form=_form(parent, layout))
        for name, parent in own_modules(model)
        for layout in layouts
        if isinstance(part(parent, layout.up), Projection) and isinstance(part(parent, layout.down), Projection)
        if (activation := layout.activation or next((a for a in _ACTIVATIONS if callable(part(parent, a))), ""))
    ]


def is_evident(model: nn.Module, layout: Layout) -> bool:
    """Whether names alone show how slots attach. A parent with further weights may do anything with them."""
    if layout.form is not Form.WHOLE:
        return not layout.gated
    parts = {path.partition(".")[0] for path in (layout.up, layout.down, layout.linear, layout.activation)}
    return all(name.partition(".")[0] in parts for name, _ in part(model, layout.parent).named_parameters())


def match_named(model: nn.Module, names: Any) -> list[Layout]:
    """The places that a config's `ffn_layout` describes."""
    texts = isinstance(names, dict) and all(isinstance(path, str) and path for path in names.values())
    if not texts or not {"up", "down"} <= set(names) <= set(_KEYS):
        raise CaliNetError(
            f"`ffn_layout` is {names!r}. Give the names of 'up' and 'down', and if need be of 'linear' and "
            "'activation', such as {'up': 'fc1', 'down': 'fc2', 'activation': 'gelu'}."
        )
    found = match(model, [Layout(**names)])
    if not found:
        raise CaliNetError(
            f"No module of {type(model).__name__} has the linear layers {names['up']!r} and {names['down']!r} and an "
            "activation. In `ffn_layout`, give their names within the module that holds both, as print(model) shows "
            "them, and name the 'activation'."
        )
    return [_checked(part(model, layout.parent), layout) for layout in found]


def _checked(parent: nn.Module, layout: Layout) -> Layout:
    def refuse(problem: str) -> CaliNetError:
        return CaliNetError(f"`ffn_layout` does not fit {layout.parent or type(parent).__name__}: {problem}.")

    if not callable(part(parent, layout.activation)) and layout.activation not in ACT2CLS:
        raise refuse(f"{layout.activation!r} is neither one of its attributes nor a name in transformers.activations")
    up, (inner, width) = sizes(part(parent, layout.up)), sizes(part(parent, layout.down))
    if layout.linear and not isinstance(part(parent, layout.linear), Projection):
        raise refuse(f"it has no linear layer {layout.linear!r}")
    fused = not layout.linear and up == (width, 2 * inner)
    if not fused and any(sizes(part(parent, path)) != (width, inner) for path in (layout.up, layout.linear) if path):
        raise refuse(f"{layout.down!r} maps {inner} features to {width}, so the others must map {width} to {inner}")
    layout = replace(layout, gated=fused or bool(layout.linear))
    return (
        layout if is_evident(parent, replace(layout, parent="")) or layout.gated else replace(layout, form=Form.LOOSE)
    )


def _form(parent: nn.Module, layout: Layout) -> Form:
    if "." in layout.down:  # without that norm, the FFN reads a normalised state and `output` is given the raw one
        return Form.RESIDUAL if layout.down == "output.dense" and part(parent, "output.LayerNorm") else Form.LOOSE
    return Form.LOOSE if hasattr(parent, "self_attn") or hasattr(parent, "attention") else Form.WHOLE


def own_modules(module: nn.Module, name: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, nn.Module]]:
    """The modules by the names that they have without adapters, each in its wrapper. Experts are left out."""
    seen = set() if seen is None else seen
    seen.add(id(module))
    yield name, module
    inner = unwrapped(module)
    for child_name, child in inner.named_children() if isinstance(inner, nn.Module) else ():
        if id(child) not in seen and not is_expert(child_name, child):
            yield from own_modules(child, joined(name, child_name), seen)


def is_expert(name: str, module: nn.Module) -> bool:
    return "expert" in name or type(module).__name__.endswith("Experts")


def sizes(projection: Projection) -> tuple[int, int]:
    """The features that go in, and those that come out."""
    if isinstance(projection, Conv1D):
        return projection.weight.shape[0], projection.nf
    return projection.in_features, projection.out_features


def joined(*names: str) -> str:
    return ".".join(filter(None, names))


def part(module: Any, path: str) -> Any:
    """The part at a dotted path, seen through any adapter's wrappers, or None."""
    for attribute in filter(None, path.split(".")):
        module = getattr(unwrapped(module), attribute, None)
    return unwrapped(module)


def unwrapped(module: Any) -> Any:
    while hasattr(module, "base_layer"):
        module = module.base_layer
    return module
