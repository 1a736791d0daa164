"""Skip the positions of a forward pass that change no result.

A module that treats each position alone can be given only some of them. Which modules may is found by trying, on
the model at hand with whatever adapter it has, so nothing here knows an architecture.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from calinet_peft.errors import CaliNetError
from calinet_peft.scoring.base import Example

Run = Callable[[Sequence[Example]], Tensor]
"""A forward pass, whose result has a row for each label."""

_MOST_MISSES = 3  # counted from the end: the last layer's values, its keys, and then the layer before


def at_blanks_only(model: PreTrainedModel, run: Run, trial: Example) -> Run:
    """`run`, with the modules after the last attention at the blanks alone. For examples of one length and one label.

    A module qualifies if NaN at all its other positions does not reach the result, as it would along any path.
    """
    examples = [trial, trial]
    expected, modules = _positionwise(model, run, examples)
    needless: list[nn.Module] = []

    def poison(_: nn.Module, args: tuple, output: Tensor) -> Tensor:
        poisoned = torch.full_like(output, torch.nan)
        poisoned[:, trial.start] = output[:, trial.start]
        return poisoned

    for tried, module in enumerate(reversed(modules)):
        if tried - len(needless) == _MOST_MISSES:
            break
        with ExitStack() as stack:
            for each in (*needless, module):
                stack.enter_context(each.register_forward_hook(poison))
            if _gives(expected, run, examples):
                needless.append(module)

    def shortened(examples: Sequence[Example]) -> Tensor:
        width = len(examples[0].input_ids)
        kept = torch.tensor([row * width + example.start for row, example in enumerate(examples)])
        with _only(needless, kept, torch.arange(len(examples))[:, None].expand(-1, width)):
            return run(examples)

    return shortened


def sharing_beginnings(model: PreTrainedModel, run: Run, trial: Sequence[Example]) -> Run:
    """`run` for a causal model, in which padding costs little and texts that begin alike share that work."""
    expected, modules = _positionwise(model, run, trial)

    def shortened(examples: Sequence[Example]) -> Tensor:
        rows = beginnings([example.input_ids for example in examples])
        width = max(map(len, rows))
        first: dict[int, int] = {}
        for number, row in enumerate(rows):
            for position, beginning in enumerate(row):
                first.setdefault(beginning, number * width + position)
        sources = torch.tensor([row + [0] * (width - len(row)) for row in rows])
        with _only(modules, torch.tensor(list(first.values())), sources):
            return run(examples)

    return shortened if _gives(expected, shortened, trial) else run


def beginnings(rows: Sequence[Sequence[int]]) -> list[list[int]]:
    """A number for each position, counted from 0 as they come. Positions share one if their rows agree up to them."""
    numbers: dict[tuple[int, int], int] = {}
    numbered = []
    for row in rows:
        path = [-1]
        for token in row:
            path.append(numbers.setdefault((path[-1], token), len(numbers)))
        numbered.append(path[1:])
    return numbered


def _positionwise(model: PreTrainedModel, run: Run, examples: Sequence[Example]) -> tuple[Tensor, list[nn.Module]]:
    """The result, and the MLPs and other projections that ran once on (rows, positions, features), in that order."""
    shape = (len(examples), max(len(example.input_ids) for example in examples))
    head = model.get_output_embeddings()
    calls: Counter[nn.Module] = Counter()
    fitting = []

    def note(module: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        calls[module] += 1
        if len(args) == 1 and not kwargs and _has_shape(args[0], shape) and _has_shape(output, shape):
            fitting.append(module)

    with ExitStack() as stack:
        for name, module in model.named_modules():
            if module is not head and (isinstance(module, nn.Linear | Conv1D) or name.endswith(".mlp")):
                stack.enter_context(module.register_forward_hook(note, with_kwargs=True))
        result = run(examples)
    once = [module for module in fitting if calls[module] == 1]
    inner = {part for module in once for part in module.modules() if part is not module}
    return result, [module for module in once if module not in inner]


@contextmanager
def _only(modules: Sequence[nn.Module], kept: Tensor, sources: Tensor) -> Iterator[None]:
    """Run the modules at the `kept` positions of the flattened batch.

    `sources`, (rows, positions), says which of their outputs each position then gets.
    """
    narrowed: set[nn.Module] = set()

    def narrow(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        if not _has_shape(args[0], sources.shape):  # some models pad long inputs themselves
            return None
        narrowed.add(module)
        return (args[0].flatten(0, 1).index_select(0, kept.to(args[0].device))[None],)

    def widen(module: nn.Module, args: tuple, output: Tensor) -> Tensor:
        if module not in narrowed:
            return output
        narrowed.remove(module)
        return output[0].index_select(0, sources.flatten().to(output.device)).unflatten(0, sources.shape)

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(narrow))
            stack.enter_context(module.register_forward_hook(widen))
        yield


def _has_shape(value: Any, shape: Sequence[int]) -> bool:
    return isinstance(value, Tensor) and value.dim() == 3 and tuple(value.shape[:2]) == tuple(shape)


def _gives(expected: Tensor, run: Run, examples: Sequence[Example]) -> bool:
    try:
        found = run(examples)
    except CaliNetError:  # it is not finite
        return False
    tolerance = 1e-4 if expected.dtype in (torch.float32, torch.float64) else 2e-2
    return bool((found.float() - expected.float()).norm() <= tolerance * expected.float().norm())
