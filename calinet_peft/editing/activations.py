"""Run part of a frozen model: read its states on the way up, and run the upper layers again without the lower ones."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from calinet_peft.facts.template import Prompt
from calinet_peft.runtime.hardware import fast_precision, replacing_forward
from calinet_peft.runtime.memory import Parked
from calinet_peft.runtime.processes import gathered, own_share
from calinet_peft.runtime.progress import progress_bar
from calinet_peft.scoring.base import Example, Scorer, batches_by_length, stopping_at
from calinet_peft.tuner.ffn import FFN

Places = Sequence[Sequence[int]]  # some positions of each example

TOKENS_PER_BATCH = 1024  # on a CPU
CACHED_PER_TOKEN = 16  # so many cached tokens count as one, since each row holds its own copy of them

_calls: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()


class Batch:
    """Examples that can run many times.

    Args:
        cached: How many leading tokens of each example no pass changes or reads. They run once, if the model allows.
        highest: A module that no pass will run, nor any above it.
    """

    def __init__(
        self,
        scorer: Scorer,
        examples: Sequence[Example],
        cached: Sequence[int] | None = None,
        highest: nn.Module | None = None,
    ) -> None:
        self.scorer, self.examples = scorer, examples
        with fast_precision(scorer.model):
            self._logits, self._offsets = scorer.prefill(examples, cached or [e.context for e in examples], highest)
        self._outputs: dict[nn.Module, Any] = {}

    def index(self, places: Places) -> tuple[Tensor, Tensor]:
        """The rows and the columns of these positions, in the states of a pass."""
        pairs = [(row, place - self._offsets[row]) for row, some in enumerate(places) for place in some]
        rows, columns = torch.tensor(pairs, dtype=torch.long).view(-1, 2).T
        return rows, columns

    def mask(self, places: Places, like: Tensor) -> Tensor:
        """1 at these positions and 0 elsewhere, (rows, positions), for states like these."""
        mask = like.new_zeros(like.shape[:2])
        mask[self.index(places)] = 1
        return mask

    def adding(self, ffn: FFN, vectors: Tensor, places: Places) -> AbstractContextManager[Any]:
        """In the next pass, add each example's vector to the FFN's last output at these places."""
        index = self.index(places)
        return self.adding_at(ffn, vectors[index[0]], index)

    def adding_at(self, ffn: FFN, vectors: Tensor, index: tuple[Tensor, Tensor]) -> AbstractContextManager[Any]:
        """The same with a vector for each position of an `index`."""
        calls = iter(range(calls_of(self.scorer, ffn) - 1, -1, -1))

        def add(_: object, args: object, output: Tensor) -> Tensor:
            if next(calls):
                return output
            states = output.view(len(self.examples), -1, ffn.width)
            return states.index_put(index, vectors.to(states), accumulate=True).view_as(output)

        return ffn.down.register_forward_hook(add)

    @contextmanager
    def adding_each(self, added: Sequence[tuple[FFN, Tensor, Places]]) -> Iterator[None]:
        """The same for several FFNs, vectors and places."""
        for ffn, *_ in added:
            calls_of(self.scorer, ffn)  # which may take a pass of its own, and no hook must see that
        with ExitStack() as stack:
            for each in added:
                stack.enter_context(self.adding(*each))
            yield

    def run(self, until: nn.Module | None = None) -> Tensor:
        """The labels' logits. With `until`, the pass ends after that module, and returns none."""
        return self._run(stopping_at(until))

    def reach(self, ffn: FFN, call: int = 1) -> None:
        """Run as far as the input of this call of an FFN."""
        self._run(stopping_at(ffn.up, call, before=True))

    def _run(self, stopping: AbstractContextManager[None]) -> Tensor:
        with ExitStack() as stack, fast_precision(self.scorer.model), stopping:
            for module, output in self._outputs.items():
                stack.enter_context(replacing_forward(module, partial(_copied, output)))
            return self._logits()
        return torch.empty(0)

    def logits_of(self, chosen: Tensor) -> Tensor:
        """Those of some labels, which are counted through all the examples. The head runs on these alone."""
        head = self.scorer.model.get_output_embeddings()
        with latest_inputs([head]) as ran, head.register_forward_pre_hook(lambda _, args: args[0][:, chosen]):
            logits = self.run()
        return logits if ran else logits[chosen]  # MobileBERT, for one, only borrows its head's weights

    @torch.no_grad()
    def freeze(self, ffn: FFN) -> "Batch":
        """Record every module that ends before this FFN does. Later passes take its output, and do not run it."""
        if calls_of(self.scorer, ffn) > 1:
            return self
        model = self.scorer.model
        path = next(name for name, module in model.named_modules() if module is ffn.down).split(".")
        parents = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
        calls: Counter[nn.Module] = Counter()
        outputs: dict[nn.Module, Any] = {}

        def note(module: nn.Module, _: object, output: Any) -> None:
            calls[module] += 1
            outputs[module] = output

        with ExitStack() as stack:
            for module in (child for parent in parents for child in parent.children()):
                hides_slots = module is not ffn.up and ffn.up in module.modules()  # which read that one's input
                if next(module.parameters(), None) is not None and not hides_slots:
                    stack.enter_context(module.register_forward_hook(note, prepend=True))
            self.run(until=ffn.down)
        # An embedding may serve the decoder too, and a module that ran twice has no one output.
        kept = {m: _parked(out) for m, out in outputs.items() if calls[m] == 1 and not isinstance(m, nn.Embedding)}
        for layers in (parent for parent in parents if isinstance(parent, nn.ModuleList)):
            done = [layer for layer in layers if layer in kept]
            kept |= {layer: kept[done[-1]] for layer in done if type(layer) is type(done[-1])}  # only the last is read
        self._outputs = kept
        return self


@torch.no_grad()
def calls_of(scorer: Scorer, ffn: FFN) -> int:
    """How often an FFN runs in one pass. ALBERT, for one, runs the same layer again and again."""
    if ffn.up not in _calls:
        calls: list[object] = []
        with ffn.up.register_forward_pre_hook(lambda module, _: calls.append(module)), fast_precision(scorer.model):
            scorer.logits([scorer.opening(Prompt("The cat sat on the ", "."))])
        _calls[ffn.up] = len(calls)
    return _calls[ffn.up]


def _parked(output: Any) -> Any:
    if isinstance(output, Tensor):
        return Parked(output)
    return tuple(map(_parked, output)) if type(output) is tuple else output


def _copied(output: Any, /, *args: object, **kwargs: object) -> Any:
    """Some models add to a module's output in place, so each call gets a copy."""
    if isinstance(output, Parked):
        return output.fetch(copy=True)
    return tuple(map(_copied, output)) if type(output) is tuple else output


@contextmanager
def latest_inputs(modules: Sequence[nn.Module]) -> Iterator[dict[nn.Module, Tensor]]:
    """A dict that holds each module's input from the latest forward pass."""
    latest: dict[nn.Module, Tensor] = {}
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(lambda m, args: latest.__setitem__(m, args[0])))
        yield latest


@contextmanager
def watching(ffns: Sequence[FFN], rows: int) -> Iterator[list[Tensor]]:
    """A list with each FFN's latest input, (rows, positions, width)."""
    states = [torch.empty(0)] * len(ffns)

    def keeper(place: int) -> Callable[..., None]:
        return lambda _, args: states.__setitem__(place, args[0].view(rows, -1, args[0].shape[-1]).float())

    with ExitStack() as stack:
        for place, ffn in enumerate(ffns):
            stack.enter_context(ffn.up.register_forward_pre_hook(keeper(place)))
        yield states


def block_of(scorer: Scorer, ffn: FFN) -> nn.Module:
    """The transformer layer that holds an FFN. Its output is the residual stream."""
    return scorer.model.get_submodule(ffn.block)


def output_scale(scorer: Scorer, ffn: FFN) -> float:
    """What an FFN's output is multiplied by as it joins the stream. Slots must write that much more."""
    return float(getattr(block_of(scorer, ffn), "residual_multiplier", 1))


@contextmanager
def on_stream(block: nn.Module, change: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
    """Show a function the residual stream after a layer. What it returns, if anything, takes the stream's place."""

    def hook(_: nn.Module, args: object, output: Any) -> Any:
        stream = output if isinstance(output, Tensor) else output[0]
        if (changed := change(stream.float())) is None:
            return None
        return changed.to(stream) if isinstance(output, Tensor) else (changed.to(stream), *output[1:])

    with block.register_forward_hook(hook):
        yield


def spread_of(states: Tensor) -> float:
    """How far a typical state, (n, width), lies from the centre. A few tokens have huge states, hence the medians."""
    return float((states - states.median(0).values).norm(dim=1).median())


@torch.no_grad()
def read_states(
    scorer: Scorer,
    ffns: Sequence[FFN],
    examples: Sequence[Example],
    places: Places,
    label: str = "",
    call: int = 0,
    added: Sequence[tuple[FFN, Tensor, Places]] = (),
) -> Tensor:
    """Each FFN's input at these positions, example after example: (FFNs, positions, width), on the CPU.

    They are rounded to bfloat16. That halves their size, and no key that is fitted to them can lean on finer detail.
    An FFN that runs several times is read at this `call`, or else at its last.

    Args:
        added: FFNs, each with a vector for each example and the positions at which it is added to the FFN's output.
    """
    cached = [min([example.context, *some]) for example, some in zip(examples, places, strict=True)]
    batches = _batches(examples, cached, TOKENS_PER_BATCH * scorer.batch_scale)
    read: list[tuple[list[int], Tensor]] = []  # whole batches, since a view travels with all that it is cut from
    call = call or calls_of(scorer, ffns[-1])
    highest = ffns[-1].up if call == 1 else None
    with progress_bar(label, len(own_share(batches))) as bar:
        for chosen in own_share(batches):
            batch = Batch(scorer, [examples[i] for i in chosen], [cached[i] for i in chosen], highest)
            own = [(ffn, vectors[chosen], [where[i] for i in chosen]) for ffn, vectors, where in added]
            with batch.adding_each(own), watching(ffns, len(chosen)) as states:
                batch.reach(ffns[-1], call)
            index = batch.index([places[i] for i in chosen])
            read.append((chosen, torch.stack([each[index].to("cpu", torch.bfloat16) for each in states])))
            bar.update()
    found: dict[int, Tensor] = {}
    for chosen, rows in chain(*gathered(read, torch.device("cpu"))):
        found.update(zip(chosen, rows.split([len(places[i]) for i in chosen], dim=1), strict=True))
    return torch.cat([torch.empty(len(ffns), 0, ffns[0].width).bfloat16(), *(found[i] for i in sorted(found))], dim=1)


def _batches(examples: Sequence[Example], cached: Sequence[int], budget: int) -> list[list[int]]:
    """Examples that open alike share a batch. An opening that can fill batches alone gets its own, of like lengths."""
    heads = [tuple(example.input_ids[:count]) for example, count in zip(examples, cached, strict=True)]
    lengths = [len(e.input_ids) - count + count // CACHED_PER_TOKEN for e, count in zip(examples, cached, strict=True)]
    tokens: Counter[tuple[int, ...]] = Counter()
    for head, length in zip(heads, lengths, strict=True):
        tokens[head] += length
    groups, filled = dict[tuple[int, ...], int](), 0
    for number, (head, own) in enumerate(sorted(tokens.items())):
        alone = own >= budget // 2
        groups[head], filled = (-1 - number, filled) if alone else (filled // (budget // 2), filled + own)
    return list(batches_by_length(lengths, "", [groups[head] for head in heads], budget))
