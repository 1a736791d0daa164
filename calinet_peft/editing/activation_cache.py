"""Rows of cached states. Past a size they go to a temporary file, which the system pages in as memory allows."""

import mmap
from collections.abc import Sequence
from tempfile import TemporaryFile, gettempdir

import torch
from torch import Tensor

from calinet_peft.errors import CaliNetError

MOST_IN_MEMORY = 512 * 2**20  # bytes of one table of states; a run holds several at once


class ActivationCache:
    """Collects batches of rows in `parts`."""

    def __init__(self) -> None:
        self.parts: list[Tensor] = []
        self._stored = self._loose_bytes = 0

    def append(self, rows: Tensor) -> None:
        self.parts.append(rows)
        self._loose_bytes += rows.nbytes
        if self._loose_bytes > MOST_IN_MEMORY:
            self.parts[self._stored :] = [joined(self.parts[self._stored :])]
            self._stored, self._loose_bytes = len(self.parts), 0


def joined(parts: Sequence[Tensor]) -> Tensor:
    """As `torch.cat`, for rows on the CPU."""
    size = sum(part.nbytes for part in parts)
    if size <= MOST_IN_MEMORY:
        return torch.cat(list(parts))
    try:
        with TemporaryFile() as file:  # it has no name, so it goes with its map, however the run ends
            for part in parts:
                file.write(raw(part))
            file.flush()
            pages = mmap.mmap(file.fileno(), size)
    except OSError as error:
        raise CaliNetError(
            f"{size / 1e9:.1f} GB of cached states could not be written in {gettempdir()}: {error}. Free some space, "
            "or name another folder in TMPDIR."
        ) from None
    return torch.frombuffer(pages, dtype=parts[0].dtype).view(-1, *parts[0].shape[1:])


def copied(table: Tensor) -> Tensor:
    """A copy, which goes to a file if it is large."""
    return joined([table]) if table.dim() else table.clone()


def raw(tensor: Tensor) -> memoryview:
    """A tensor's bytes, whatever its dtype."""
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
