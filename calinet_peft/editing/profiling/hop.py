"""A batch that runs again and again from one FFN, which writes a signal, to the next, which reads it."""

import torch
from torch import Tensor

from calinet_peft.editing.activations import Batch, block_of, on_stream, output_scale, watching
from calinet_peft.editing.data import Sampler
from calinet_peft.facts.template import Prompt
from calinet_peft.runtime.memory import Parked
from calinet_peft.tuner.ffn import FFN

_DISTANT = Prompt("[X], as all of us have heard by now, lives in ", ".")


class Hop:
    """Tensors are (rows, positions, width).

    Attributes:
        below, states: The stream after the writer, in the units of the writer's output, and the reader's input.
    """

    @torch.no_grad()
    def __init__(self, batch: Batch, writer: FFN, reader: FFN) -> None:
        self._batch, self._writer, self._reader = batch.freeze(writer), writer, reader
        self._block, below = block_of(batch.scorer, reader), list[Tensor]()
        with on_stream(block_of(batch.scorer, writer), below.append):
            self._batch.reach(reader)
        self.below = Parked(below[0] / output_scale(batch.scorer, writer))
        self.keep_adding(torch.zeros_like(below[0]))

    @torch.no_grad()
    def keep_adding(self, added: Tensor) -> None:
        """Add this in every later run, and measure changes from what it gives."""
        self._added, self.states, self._stream = map(Parked, (added, *self._run(added, whole=True)))

    def run(self, added: Tensor, whole: bool = True) -> tuple[Tensor, Tensor]:
        """How an addition to the writer's output moves the reader's input, and with `whole` the stream after it."""
        states, *stream = self._run(self._added.fetch() + added, whole)
        return states - self.states.fetch(), stream[0] - self._stream.fetch() if whole else torch.empty(0)

    def _run(self, added: Tensor, whole: bool) -> list[Tensor]:
        streams: list[Tensor] = []
        with (
            watching([self._reader], len(added)) as states,
            self._writer.down.register_forward_hook(lambda _, args, output: output + added.view_as(output).to(output)),
            on_stream(self._block, streams.append),
        ):
            if whole:
                self._batch.run(until=self._block)
            else:
                self._batch.reach(self._reader)
        return [*states, *streams]


@torch.no_grad()
def carries(sampler: Sampler, writer: FFN, reader: FFN) -> bool:
    """Whether anything gets from a name to a distant blank. In a hybrid model, a layer may see only a few tokens."""
    mention = sampler.mention(_DISTANT, "Ann Lee")
    if mention is None or mention.place is None:
        return False
    batch = Batch(sampler.scorer, [mention.example], [0])
    hop = Hop(batch, writer, reader)
    below = hop.below.fetch()
    moved, _ = hop.run(batch.mask([[mention.place]], below)[..., None] * below.flip(2), whole=False)
    return bool(moved[batch.index([sampler.scorer.blank(mention.example)])].any())
