"""Try vectors out in the three FFNs, to see what slots that write them will do to the stream."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from calinet_peft.editing.activations import TOKENS_PER_BATCH, Batch, Places, block_of, on_stream, watching
from calinet_peft.scoring.base import Example, Scorer, batches_by_length
from calinet_peft.tuner.ffn import FFN

_Part = tuple[list[int], Batch, int]  # some rows of like length, their batch, and that length


class Intervention:
    """Examples that run again and again through the fact FFN's layer. Tensors are (rows, positions, ...), on the CPU.

    Args:
        forms: The number of each example's form. Those of one form open alike, and so share their batches.
        firsts: Each example's first position to which anything may be added.
    """

    @torch.no_grad()
    def __init__(
        self,
        scorer: Scorer,
        ffns: Sequence[FFN],
        examples: Sequence[Example],
        forms: Sequence[int],
        firsts: Sequence[int],
    ) -> None:
        self._ffns, self._parts, longest = ffns, list[_Part](), 0
        cached = [min(example.context, first) for example, first in zip(examples, firsts, strict=True)]
        lengths = [len(example.input_ids) - count for example, count in zip(examples, cached, strict=True)]
        for rows in batches_by_length(lengths, "", forms, TOKENS_PER_BATCH // 2 * scorer.batch_scale):
            batch = Batch(scorer, [examples[row] for row in rows], [cached[row] for row in rows], ffns[-1].up)
            batch.freeze(ffns[0])
            with watching(ffns[:1], len(rows)) as states:
                batch.reach(ffns[0])
            length = states[0].shape[1]  # a model may pad its input further
            self._parts.append((rows, batch, length))
            longest = max(longest, length)
        self._nothing = torch.zeros(len(examples), longest, ffns[0].width)

    def run(self, place: int, *additions: Tensor) -> tuple[Tensor, Tensor]:
        """The input of the FFN in this place and the stream after it, with these added to the FFNs' outputs."""
        states, stream = self._run(self._parts, place, additions, whole=True)
        return states, stream

    def inputs(self, place: int, *additions: Tensor) -> Tensor:
        """That input alone."""
        return self._run(self._parts, place, additions, whole=False)[0]

    @torch.no_grad()
    def _run(self, parts: Sequence[_Part], place: int, additions: Sequence[Tensor], whole: bool) -> Tensor:
        ffns, found = self._ffns, self._nothing.new_zeros(1 + whole, *self._nothing.shape)
        for rows, batch, length in parts:
            block, streams = block_of(batch.scorer, ffns[place]), list[Tensor]()
            with watching([ffns[place]], len(rows)) as states, on_stream(block, streams.append), ExitStack() as stack:
                for ffn, added in zip(ffns, additions, strict=False):
                    stack.enter_context(ffn.down.register_forward_hook(_adder(added[rows, :length])))
                if whole:
                    batch.run(until=block)
                else:
                    batch.reach(ffns[place])
            found[:, rows, :length] = torch.stack([each.cpu() for each in (*states, *streams)])
        return found

    def mask(self, places: Places) -> Tensor:
        """1 at these positions of each example, and 0 elsewhere."""
        found = torch.zeros(self._nothing.shape[:2])
        for rows, batch, _ in self._parts:
            found[rows] = batch.mask([places[row] for row in rows], found[rows])
        return found

    def gain(self, place: int, where: Tensor, size: float) -> Tensor:
        """How much of an output of this size reaches the stream at these positions. A norm may come between them."""
        parts, (rows, _, length) = self._parts[:1], self._parts[0]  # a few examples show it
        signs = torch.randn(len(rows), length, self._ffns[0].width, generator=torch.Generator().manual_seed(0)).sign()
        nudge = self._nothing.clone()
        nudge[rows, :length] = signs * size / 8
        nudged, plain = (self._run(parts, place, each, True)[1] for each in ([*[self._nothing] * place, nudge], []))
        found = ((nudged - plain)[rows] / nudge[rows])[where[rows] > 0].median(0).values
        return found.where(found.abs() > 0.2 * found.abs().median(), torch.inf)


def _adder(added: Tensor) -> Callable[..., Tensor]:
    return lambda _, args, output: output + added.view_as(output).to(output)
