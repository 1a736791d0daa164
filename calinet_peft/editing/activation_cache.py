"""Rows of cached states. Past a size they go to a temporary file, which the system pages in as memory allows."""

import mmap
from collections.abc import Callable, Sequence
from tempfile import TemporaryFile, gettempdir

import torch
from torch import Tensor

from calinet_peft.errors import CaliNetError

MOST_IN_MEMORY = 512 * 2**20  # bytes of one table of states; a run holds several at once
ROWS_AT_ONCE = 32_768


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


def by_rows(work: Callable[..., Tensor], *tables: Tensor) -> Tensor:
    """`work(*tables)`, where it treats each row alone."""
    cache = ActivationCache()
    for parts in zip(*(table.split(ROWS_AT_ONCE) for table in tables), strict=True):
        cache.append(work(*parts))
    return cache.parts[0] if len(cache.parts) == 1 else joined(cache.parts)


def raw(tensor: Tensor) -> memoryview:
    """A tensor's bytes, whatever its dtype."""
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
