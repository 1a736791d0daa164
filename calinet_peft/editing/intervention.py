"""Try vectors out in the three FFNs, to see what slots that write them will do to the stream."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from calinet_peft.editing.activations import Batch, Places, block_of, on_stream, watching
from calinet_peft.scoring.base import Example, Scorer
from calinet_peft.tuner.ffn import FFN


class Intervention:
    """Examples that run again and again through the fact FFN's layer. Tensors are (rows, positions, ...), on the CPU.

    Args:
        forms: The number of each example's form. Those of one form open alike, and so share a batch.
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
        self._ffns, self._parts, longest = ffns, list[tuple[list[int], Batch, int]](), 0
        for form in sorted(set(forms)):
            rows = [row for row, own in enumerate(forms) if own == form]
            cached = [min(examples[row].context, firsts[row]) for row in rows]
            batch = Batch(scorer, [examples[row] for row in rows], cached, ffns[-1].up)
            batch.freeze(ffns[0])
            with watching(ffns[:1], len(rows)) as states:
                batch.run(until=ffns[0].up)
            length = states[0].shape[1]  # a model may pad its input further
            self._parts.append((rows, batch, length))
            longest = max(longest, length)
        self._nothing = torch.zeros(len(examples), longest, ffns[0].width)

    @torch.no_grad()
    def run(self, place: int, *additions: Tensor) -> tuple[Tensor, Tensor]:
        """The input of the FFN in this place and the stream after it, with these added to the FFNs' outputs."""
        ffns, found = self._ffns, torch.stack([self._nothing] * 2)
        for rows, batch, length in self._parts:
            block, streams = block_of(batch.scorer, ffns[place]), list[Tensor]()
            with watching([ffns[place]], len(rows)) as states, on_stream(block, streams.append), ExitStack() as stack:
                for ffn, added in zip(ffns, additions, strict=False):
                    stack.enter_context(ffn.down.register_forward_hook(_adder(added[rows, :length])))
                batch.run(until=block)
            found[:, rows, :length] = torch.stack([states[0].cpu(), streams[0].cpu()])
        return found[0], found[1]

    def mask(self, places: Places) -> Tensor:
        """1 at these positions of each example, and 0 elsewhere."""
        found = torch.zeros(self._nothing.shape[:2])
        for rows, batch, _ in self._parts:
            found[rows] = batch.mask([places[row] for row in rows], found[rows])
        return found

    def gain(self, place: int, where: Tensor, size: float) -> Tensor:
        """How much of an output of this size reaches the stream at these positions. A norm may come between them."""
        signs = torch.randn(self._nothing.shape, generator=torch.Generator().manual_seed(0)).sign()
        nudge = signs * size / 8
        change = self.run(place, *[self._nothing] * place, nudge)[1] - self.run(place)[1]
        found = (change / nudge)[where > 0].median(0).values
        return found.where(found.abs() > 0.2 * found.abs().median(), torch.inf)


def _adder(added: Tensor) -> Callable[..., Tensor]:
    return lambda _, args, output: output + added.view_as(output).to(output)
