"""Share work among the processes of `accelerate launch`.

Inside `together`, every process runs the same code and makes the same calls here, in the same order. Anywhere else a
process is alone, and each function does the whole job itself.
"""

import atexit
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, fields, is_dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env
from torch import Tensor, distributed

from calinet_peft.errors import CaliNetError

T = TypeVar("T")
R = TypeVar("R")

TIME_TO_JOIN = timedelta(minutes=10)
TIME_TO_ANSWER = timedelta(hours=24)  # a process may work long between two calls, and one that dies is noticed at once
BYTES_AT_ONCE = 2**24


@dataclass
class _Team:
    """`over` is set once every process knows of a failure, or can no longer be told."""

    group: Any = None
    rank: int = 0
    count: int = 1
    over: bool = False

    def exchange(self, purpose: str, value: Any = None) -> list[Any]:
        """Each process's value. All talk starts here, so news of a failure reaches the others whatever they await."""
        if self.count == 1:
            return [value]
        messages: list[Any] = [None] * self.count
        with self.talking():
            distributed.all_gather_object(messages, (purpose, value), self.group)
        if failures := [text for said, text in messages if said == "fail"]:
            self.over = True
            raise CaliNetError(failures[0])
        if any(said != purpose for said, _ in messages):
            self.over = True
            raise CaliNetError("The processes fell out of step. Make the same calls, with the same arguments, in each.")
        return [value for _, value in messages]

    @contextmanager
    def talking(self) -> Iterator[None]:
        self.over = True
        try:
            yield
        except RuntimeError as error:
            raise CaliNetError(f"Another process has stopped. Run the same command again. ({error})") from None
        self.over = False


_ALONE = _Team()
_team = ContextVar("team", default=_ALONE)


@contextmanager
def together(wanted: bool = True) -> Iterator[None]:
    """Work with the launcher's other processes, if `wanted`. The block ends well in all of them, or fails in all."""
    joining = wanted and _team.get() is _ALONE
    team = _join() if joining else _team.get()
    token = _team.set(team)
    try:
        yield
        team.exchange("end")
    except Exception as error:
        if not team.over:
            cause = error if isinstance(error, CaliNetError) else repr(error)
            with suppress(CaliNetError):
                team.exchange("fail", f"Process {team.rank} failed: {cause}")
        raise
    finally:
        _team.reset(token)
        if joining and team is not _ALONE:
            distributed.destroy_process_group(team.group)
            team.group = None  # which closes its sockets, so that nobody waits for a process that was interrupted


def _join() -> _Team:
    """Results travel by gloo whatever the devices, and in a group of their own, apart from the caller's traffic."""
    if not distributed.is_available():
        return _ALONE
    try:
        if not distributed.is_initialized():
            PartialState(
                parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.cuda.is_available(), timeout=TIME_TO_JOIN
            )
            atexit.register(_leave)
        if not distributed.is_initialized() or distributed.get_world_size() == 1:
            return _ALONE
        group = distributed.new_group(backend="gloo", timeout=TIME_TO_ANSWER)
    except (RuntimeError, ValueError) as error:
        raise CaliNetError(f"The processes could not meet. Start them with `accelerate launch`. ({error})") from None
    return _Team(group, distributed.get_rank(), distributed.get_world_size())


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


@contextmanager
def alone() -> Iterator[None]:
    """For work that the other processes take no part in."""
    token = _team.set(_ALONE)
    try:
        yield
    finally:
        _team.reset(token)


def process_count() -> int:
    return _team.get().count


def is_main() -> bool:
    """Whether this is the process that writes and prints."""
    return _team.get().rank == 0


def check_same_job(fingerprint: str) -> None:
    if len(set(gathered(fingerprint))) > 1:
        raise CaliNetError("The processes were given different facts, models or options. Give each of them the same.")


def own_share(items: Sequence[T]) -> Sequence[T]:
    """The items that fall to this process when they are dealt round."""
    return items[_team.get().rank :: process_count()]


def portion(size: int) -> int:
    """How much of a random batch each process draws."""
    return -(-size // process_count())


def own_generator(common: torch.Generator) -> torch.Generator:
    """A generator for draws that differ between processes. `common` stays the same in all of them."""
    if process_count() == 1:
        return common
    seeds = torch.randint(2**32, (process_count(),), generator=common)
    return torch.Generator().manual_seed(int(seeds[_team.get().rank]))


def gathered(value: T, device: torch.device | None = None) -> list[T]:
    """Each process's value, in their order. Any tensors in it need a `device` to arrive on."""
    if process_count() == 1:
        return [value]
    return moved(_team.get().exchange("gather", moved(value, device and "cpu")), device)


def shared(
    work: Callable[[Sequence[T]], Sequence[R]], items: Sequence[T], device: torch.device | None = None
) -> list[R]:
    """`work(items)`, where work has one result for each item. Each process does its share."""
    share = own_share(items)
    with alone():
        results = work(share) if share else []
    parts = gathered(results, device)
    return [parts[place % len(parts)][place // len(parts)] for place in range(len(items))]


def by_main(compute: Callable[[], T], device: torch.device | None = None) -> T:
    """What the main process computes, where all must agree to the last bit or only one can know."""
    team = _team.get()
    with alone():
        found: list[Any] = [compute() if team.rank == 0 else None]
    if team.count > 1:
        team.exchange("broadcast")
        found = moved(found, device and "cpu")
        with team.talking():
            distributed.broadcast_object_list(found, 0, team.group)
    return moved(found[0], device)


def copy_from_main(path: Path) -> None:
    """Write the main process's file at each other's own `path`. It travels in pieces, since it may be large."""
    if process_count() > 1:
        with path.open("rb" if is_main() else "wb") as file:
            while piece := by_main(lambda: file.read(BYTES_AT_ONCE)):
                if not is_main():
                    file.write(piece)


def add_up(*tensors: Tensor) -> None:
    """Replace each tensor by its sum over the processes."""
    team = _team.get()
    if team.count == 1:
        return
    total = torch.cat([tensor.flatten().cpu() for tensor in tensors])
    team.exchange(f"add {len(total)}")
    with team.talking():
        distributed.all_reduce(total, group=team.group)
    for tensor, part in zip(tensors, total.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))


def moved(value: Any, device: torch.device | str | None) -> Any:
    """The value with all its tensors on a device. None leaves them where they are."""
    if device is None:
        return value
    if isinstance(value, Tensor):
        return value.to(device)
    if isinstance(value, list | tuple):
        return type(value)(moved(item, device) for item in value)
    if isinstance(value, dict):
        return {key: moved(item, device) for key, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{field.name: moved(getattr(value, field.name), device) for field in fields(value)})
    return value
