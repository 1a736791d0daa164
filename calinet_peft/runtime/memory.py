"""How much memory is free, how much some work takes, and where states wait that would crowd an accelerator."""

import ctypes
import mmap
import os
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

import psutil
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from calinet_peft.errors import CaliNetError

CPU = torch.device("cpu")
CGROUP = Path("/sys/fs/cgroup")
# A container's limit, its use, and the part of that use which is cached files, in versions 2 and 1 of control groups.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", ""),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_"),
)
_MADV_PAGEOUT = 21  # Linux's number for it, which Python's mmap lacks
SCALES = (8, 4, 2)
ROOM_PER_SCALE = 24  # free bytes for each of a model's weights, for each multiple of a CPU's batch
SMALLER = "Load the model in fewer bits with --dtype int8 or --dtype nf4, or spread it with --device auto."


def free_memory(device: torch.device) -> int | None:
    """The bytes that this process can still take on a device, without swapping. None if that is unknown."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    if device.type not in ("cpu", "mps"):  # Apple's GPUs use the system's memory
        return None
    free = psutil.virtual_memory().available
    for limit, used, statistics, prefix in _CGROUP_FILES:
        with suppress(OSError, ValueError, KeyError):  # there is no such group, or its limit is "max"
            room = int((CGROUP / limit).read_text()) - int((CGROUP / used).read_text())
            counts = dict(line.split() for line in (CGROUP / statistics).read_text().splitlines())
            free = min(free, room + sum(int(counts[f"{prefix}{age}_file"]) for age in ("active", "inactive")))
    return free


def _own_share(size: int) -> int:
    """Of some memory on a card, which several of the launcher's processes may use."""
    return size // -(-int(os.environ.get("LOCAL_WORLD_SIZE", 1)) // torch.cuda.device_count())


def batch_scale(weights: int, device: torch.device) -> int:
    """By how much batches are larger than a CPU's, for a model with so many weights.

    A model that is small for its card leaves it idle between kernels, and has room to spare. A large one does neither.
    There are few scales, so that a run which is resumed is likely to get the same again.
    """
    free = _own_share(free_memory(device) or 0) if device.type == "cuda" else 0
    return next((scale for scale in SCALES if scale * ROOM_PER_SCALE * weights <= free), 1)


def check_room(needed: Mapping[torch.device, float], purpose: str, remedy: str) -> None:
    """Stop if a device lacks the bytes that are `needed` there."""
    for device, size in needed.items():
        if (free := free_memory(device)) is not None and size > free:
            raise CaliNetError(
                f"{purpose} needs about {in_bytes(size)} on {device}, and {in_bytes(free)} is free. {remedy} To try "
                "anyway, pass --no-check-memory (check_memory=False in Python)."
            )


@contextmanager
def naming_exhaustion() -> Iterator[None]:
    """Give a remedy if torch runs out of memory all the same."""
    try:
        yield
    except RuntimeError as error:
        if not is_exhaustion(error):
            raise
        raise CaliNetError(f"The run ran out of memory. {SMALLER}") from error


def is_exhaustion(error: BaseException) -> bool:
    """The allocators of the CPU and of MPS raise a plain RuntimeError."""
    phrases = ("can't allocate memory", "not enough memory", "backend out of memory")
    return isinstance(error, torch.OutOfMemoryError) or any(each in str(error) for each in phrases)


def in_bytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{max(size, 0) / 1e6:.{0 if size >= 1e7 else 1}f} MB"


def page_out(tensor: Tensor) -> None:
    """Let a weight that is mapped from its checkpoint leave memory. It stays valid, and is read again if it is used.

    A checkpoint is mapped whole, so a weight that is dropped would stay resident for as long as any other lives.
    """
    storage = tensor.untyped_storage()
    if sys.platform == "linux" and storage.device == CPU and not storage.resizable():  # torch did not allocate it
        start = storage.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        size = storage.data_ptr() + storage.nbytes() - start
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_PAGEOUT)  # a hint may fail


def spare_memory(device: torch.device) -> int:
    """The bytes that may wait on a card. Half of it stays free for passes, so one that is fuller than that has none."""
    if device.type != "cuda":
        return 0
    return _own_share(max(0, (free_memory(device) or 0) - torch.cuda.get_device_properties(device).total_memory // 2))


def when_parked(sizes: Counter[torch.device]) -> Counter[torch.device]:
    """Where so many bytes from each device would wait."""
    staying = Counter({device: min(size, spare_memory(device)) for device, size in sizes.items()})
    return staying + Counter({CPU: sizes.total() - staying.total()})


class Parked:
    """A tensor between the passes that need it. It waits in the CPU's memory, unless its card has some to spare."""

    _staying: ClassVar = Counter[torch.device]()
    _room: ClassVar = Counter[torch.device]()

    def __init__(self, tensor: Tensor) -> None:
        self._device, size = tensor.device, tensor.nbytes
        if not self._staying[self._device]:  # asking a card takes longer than a copy does
            self._room[self._device] = spare_memory(self._device)
        stays = self._staying[self._device] + size <= self._room[self._device]
        self._tensor = tensor.clone() if stays else tensor.to(CPU)  # a view would hold on to all that it is cut from
        if stays:
            self._staying[self._device] += size
            weakref.finalize(self, self._staying.subtract, {self._device: size})

    def fetch(self, copy: bool = False) -> Tensor:
        """On the device that it came from."""
        return self._tensor.to(self._device, copy=copy)


class Allocations(TorchDispatchMode):
    """Counts the bytes of the tensors that are made inside the block. torch keeps no such count for a CPU.

    Attributes:
        held: Those that are still alive, on each device.
        peak: The most that were alive at once.
    """

    def __init__(self) -> None:
        super().__init__()
        self.held, self.peak = Counter[torch.device](), Counter[torch.device]()

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given = _storages((args, kwargs))  # a view, or a change in place, takes no more
        for storage in (storage for key, storage in _storages(result).items() if key not in given):
            size = {storage.device: storage.nbytes()}
            self.held.update(size)
            weakref.finalize(storage, self.held.subtract, size)
        self.peak |= self.held
        return result


def _storages(value: Any) -> dict[int, torch.UntypedStorage]:
    tensors = (each for each in tree_leaves(value) if isinstance(each, Tensor) and each.layout == torch.strided)
    return {id(storage): storage for storage in (tensor.untyped_storage() for tensor in tensors if not tensor.is_meta)}
