"""Find the FFNs of a family that names alone do not settle: candidates by shape, confirmed by running the model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from calinet_peft.tuner.architectures import Form, Layout, Projection, own_modules, part, sizes, unwrapped
from calinet_peft.tuner.tracing import Call, ProbeError, difference, run, same, trace

_FUNCTIONS = ("relu", "gelu", "gelu_new", "silu", "quick_gelu", "relu2")
_SPARE_COLUMNS = 4

Calls = Mapping[str, Call]


def discover(model: nn.Module, suggested: Sequence[Layout], search: bool) -> list[Layout]:
    """The suggested FFNs that slots can attach to, in the order in which they run.

    Args:
        search: Also look for others.

    Raises:
        ProbeError: The model does not run.
    """
    calls = trace(model)
    idle = [replace(layout, idle=True) for layout in suggested if layout.path(layout.down) not in calls]
    found = {layout.path(layout.down): layout for layout in suggested}
    names = [name for name, module in own_modules(model) if isinstance(unwrapped(module), Projection)]
    order = sorted(filter(calls.__contains__, names), key={name: i for i, name in enumerate(calls)}.__getitem__)

    layouts = []
    for i, down in enumerate(order):
        layout = found.get(down) or (_by_shape(model, calls, order[max(0, i - 2) : i], down) if search else None)
        if layout is not None and (form := _form(layout, calls)) is not None:
            layouts.append(replace(layout, form=form))
    if not _carry_columns(model, [layout for layout in layouts if layout.form is Form.LOOSE]):
        layouts = [layout for layout in layouts if layout.form is not Form.LOOSE]
    return layouts + idle


def activation_of(parent: nn.Module, layout: Layout) -> Callable[[Tensor], Tensor]:
    own = part(parent, layout.activation)
    return own if callable(own) else ACT2FN[layout.activation]


def _by_shape(model: nn.Module, calls: Calls, before: Sequence[str], down: str) -> Layout | None:
    """The FFN that ends in `down`, if what that reads is an activation of what the projections before it wrote."""
    inner, width = sizes(part(model, down))
    shapes = {name: sizes(part(model, name)) for name in before if calls[name].output is not None}
    ups = [name for name, shape in shapes.items() if shape == (width, inner)]
    candidates = [(up, "", False) for up in ups] + [(up, other, True) for up in ups for other in ups if up != other]
    candidates += [(name, "", True) for name, shape in shapes.items() if shape == (width, 2 * inner)]

    fits = []
    for up, linear, gated in candidates if inner >= width else ():  # a narrow one is an adapter or a router
        parent = _holder(up, linear or up, down)
        up_path, linear_path, down_path = (name[len(parent) :].lstrip(".") for name in (up, linear, down))
        for activation in _activations(model, calls, parent, up, down):
            layout = Layout(up_path, down_path, gated, linear_path, activation, parent)
            if same(neurons := _neurons(model, calls, layout), calls[down].first):
                fits.append((difference(neurons, calls[down].first), layout))
    return min(fits, key=lambda fit: fit[0])[1] if fits else None  # near 0, one activation is much like another


def _holder(*names: str) -> str:
    """The smallest module that holds all of these."""
    holder = names[0]
    while holder and not all(name.startswith(f"{holder}.") for name in names):
        holder = holder.rpartition(".")[0]
    return holder


def _activations(model: nn.Module, calls: Calls, parent: str, up: str, down: str) -> Iterator[str]:
    """The parent's modules that ran between the projections, and then functions that a model may call directly."""
    names = list(calls)
    for name in names[names.index(up) + 1 : names.index(down)]:
        module = part(model, name)
        holds_weights = any(True for _ in module.parameters())
        if name.startswith(f"{parent}.".lstrip(".")) and not holds_weights and not isinstance(module, nn.Dropout):
            call = calls[name]
            if call.second is None and call.first is not None and not same(call.output, call.first):
                yield name[len(parent) :].lstrip(".")
    yield from _FUNCTIONS


def _neurons(model: nn.Module, calls: Calls, layout: Layout) -> Tensor | None:
    """What the down projection would read, were the layout right."""
    activated, multiplied = (calls[layout.path(path)].output for path in (layout.up, layout.linear or layout.up))
    if activated is None or multiplied is None:
        return None
    if layout.gated and not layout.linear:
        activated, multiplied = activated.chunk(2, dim=-1)
    if layout.linear and not same(calls[layout.path(layout.linear)].first, calls[layout.path(layout.up)].first):
        return None
    try:
        neurons = activation_of(part(model, layout.parent), layout)(activated.clone())
    except (RuntimeError, TypeError, ValueError, IndexError):  # the module was no activation
        return None
    if not isinstance(neurons, Tensor) or neurons.shape != activated.shape:
        return None
    return neurons * multiplied if layout.gated else neurons


def _form(layout: Layout, calls: Calls) -> Form | None:
    """Slots must read what the up projection reads, and add to what the down projection writes."""
    nothing = Call(None, None, None)
    up, down, parent = (calls.get(layout.path(path), nothing) for path in (layout.up, layout.down, ""))
    if layout.form is Form.RESIDUAL and same(calls.get(layout.wrapped, nothing).second, up.first):
        return Form.RESIDUAL
    if layout.parent and same(parent.first, up.first) and same(parent.output, down.output):
        return Form.WHOLE
    return None if layout.gated or up.first is None else Form.LOOSE


def _carry_columns(model: nn.Module, layouts: Sequence[Layout]) -> bool:
    """Whether columns put after each up projection's reach the down projection activated, and disturb nothing."""
    if not layouts:
        return True
    modules, arrivals = dict(own_modules(model)), []
    columns = torch.linspace(-2, 3, _SPARE_COLUMNS)

    def pad(_: nn.Module, args: tuple, output: Tensor) -> Tensor:
        return torch.cat([output, columns.to(output).expand(*output.shape[:-1], -1)], dim=-1)

    def stripping(layout: Layout) -> Callable[[nn.Module, tuple], Tensor]:
        activation = activation_of(part(model, layout.parent), layout)

        def strip(_: nn.Module, args: tuple) -> Tensor:
            spare = args[0][..., -_SPARE_COLUMNS:]
            sent = columns.to(spare).expand_as(spare)
            arrivals.append(same(spare, activation(sent.clone())))
            return args[0][..., :-_SPARE_COLUMNS].contiguous()

        return strip

    expected = run(model)
    with ExitStack() as stack:
        for layout in layouts:
            stack.enter_context(modules[layout.path(layout.up)].register_forward_hook(pad))
            stack.enter_context(modules[layout.path(layout.down)].register_forward_pre_hook(stripping(layout)))
        try:
            return same(run(model), expected) and all(arrivals)
        except ProbeError:
            return False
