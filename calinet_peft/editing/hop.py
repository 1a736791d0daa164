"""A batch that runs again and again from one FFN, which writes a signal, to the next, which reads it."""

import torch
from torch import Tensor

from calinet_peft.editing.activations import Batch, block_of, on_stream, watching
from calinet_peft.memory import Parked
from calinet_peft.tuner.ffn import FFN


class Hop:
    """Tensors are (rows, positions, width).

    Attributes:
        below, states: The stream after the writer, and the reader's input.
    """

    @torch.no_grad()
    def __init__(self, batch: Batch, writer: FFN, reader: FFN) -> None:
        self._batch, self._writer, self._reader = batch.freeze(writer), writer, reader
        self._block, below = block_of(batch.scorer, reader), list[Tensor]()
        with on_stream(block_of(batch.scorer, writer), below.append):
            self._batch.run(until=reader.up)
        self.below = Parked(below[0])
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
            self._batch.run(until=self._block if whole else self._reader.up)
        return [*states, *streams]
