"""Tell whether slots would compute the same as neurons of their FFN, and refuse a merge if not."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.activations import ACT2FN

from calinet_peft.errors import CaliNetError
from calinet_peft.tuner.ffn import FFN
from calinet_peft.tuner.neurons import projections
from calinet_peft.tuner.tracing import ProbeError, run

PLAIN_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
KEEP_ATTACHED = "Keep the adapter attached."


def refusal(reason: str, remedy: str = KEEP_ATTACHED) -> CaliNetError:
    return CaliNetError(f"The adapter cannot be merged: {reason}. {remedy}")


def check_slots(ffn: FFN, activation: str | None, slots: Mapping[str, Tensor]) -> None:
    """The slots use the FFN's activation, and its weights can hold theirs."""
    check_weights(ffn)
    if activation is not None and not _is_own(activation, ffn):
        raise refusal(
            f"its slots use the activation {activation}, and the neurons of {ffn.name} use another",
            "Keep it attached, or calibrate again with the FFN's own activation, which is the default without "
            "--recipe paper.",
        )
    for projection, parts in projections(ffn).items():
        for name, tensor in slots.items():
            part, _, kind = name.partition(".")
            if part not in parts:
                continue
            host = getattr(projection, kind)
            if host is None:
                raise refusal(f"its slots have a {part} {kind}, for which {ffn.name} has no place")
            if tensor.is_meta or not tensor.isfinite().all():
                raise refusal(f"its slots beside {ffn.name} are not finite, or not loaded", "Load or train it again.")
            if not tensor.to(host.dtype).isfinite().all():
                raise refusal(f"its slots beside {ffn.name} overflow {host.dtype}", "Merge in float32 or bfloat16.")


def check_weights(ffn: FFN) -> None:
    """The FFN's weights are ordinary tensors, in memory."""
    for projection in projections(ffn):
        weight = getattr(projection, "weight", None)
        if type(weight) is not nn.Parameter or weight.dtype not in PLAIN_DTYPES:
            raise refusal(
                f"the weights of {ffn.name} are quantised, sharded or parametrised",
                "Merge it into the plain model, and quantise or shard the result.",
            )
        if weight.is_meta:
            raise refusal(f"the weights of {ffn.name} are offloaded", "Load the model whole, on the CPU if need be.")


def check_unshared(model: nn.Module, ffns: Sequence[FFN]) -> None:
    """The FFNs' projections are still in the model, and no other module depends on their shapes."""
    modules = set(model.modules())
    owners = Counter(id(parameter) for module in modules for parameter in module.parameters(recurse=False))
    others = (m for m in modules if isinstance(m, BaseTunerLayer) and not hasattr(m, "calinet_key"))
    adapted = {module.get_base_layer() for module in others}
    for ffn in ffns:
        if adapted & projections(ffn).keys():
            raise refusal(
                f"{ffn.name} has to be widened, and carries an adapter of another method",
                "Merge one of them into the plain model, and then load the other.",
            )
        if not modules >= projections(ffn).keys():
            raise refusal(f"the projections of {ffn.name} were replaced after it was attached", "Load it again.")
        if any(owners[id(projection.weight)] > 1 for projection in projections(ffn)):
            raise refusal(f"{ffn.name} shares its weights with another module")


def check_wiring(model: nn.Module, ffns: Sequence[FFN]) -> None:
    """Each neuron is independent of the others, with nothing but the activation between the projections.

    The model runs on a few tokens. Hooks put made-up numbers into each FFN's neurons and read what comes out of them.
    """
    faulty: list[str] = []
    with ExitStack() as stack:
        for ffn in ffns:
            stack.enter_context(_tapped(ffn, faulty))
        try:
            run(model)
        except ProbeError as error:
            raise refusal(f"the model does not run with wider FFNs, which may hold a norm ({error})") from error
    if faulty:
        raise refusal(f"{faulty[0]} does more than activate its neurons, such as norm, scale or clamp them")


@contextmanager
def _tapped(ffn: FFN, faulty: list[str]) -> Iterator[None]:
    fed: dict[str, Tensor] = {}
    generator = torch.Generator().manual_seed(0)

    def feed(projection: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        sizes, signs = torch.rand(2, *output.shape, generator=generator, device="cpu")
        made_up = (10 ** (3 * sizes - 1) * (signs - 0.5).sign()).to(output)  # up to 100, as trained slots reach
        parts = projections(ffn)[projection]
        fed.update(zip(parts, made_up.chunk(len(parts), dim=-1), strict=True))
        return made_up.clone()

    def read(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        expected = (ffn.activation(fed["key"]) * fed.get("gate", 1)).flatten()
        found, slack = args[0].flatten().to(expected), max(1e-5, 4 * torch.finfo(expected.dtype).eps)
        if found.shape != expected.shape or not torch.allclose(found, expected, rtol=slack, atol=slack):
            faulty.append(ffn.name)
        return (torch.zeros_like(args[0]), *args[1:])

    with ExitStack() as hooks:
        for projection in projections(ffn):
            is_down = projection is ffn.down
            hooks.enter_context(
                projection.register_forward_pre_hook(read) if is_down else projection.register_forward_hook(feed)
            )
        yield


def _is_own(activation: str, ffn: FFN) -> bool:
    if isinstance(ffn.activation, nn.Module) and list(ffn.activation.parameters()):
        return False
    points = torch.linspace(-20, 20, 801)
    return torch.allclose(ACT2FN[activation](points.clone()), ffn.activation(points), rtol=1e-6, atol=1e-6)
