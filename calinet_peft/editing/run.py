"""One run of the editing method: its model and settings, and how its work is divided and kept."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import TypeVar

from torch import Tensor

from calinet_peft.editing.checkpoint import check_finite, checkpointed
from calinet_peft.editing.config import EditingConfig
from calinet_peft.editing.data import Sampler
from calinet_peft.editing.linear.whitening import Whitening
from calinet_peft.editing.profiling.ordinary import ordinary_states
from calinet_peft.editing.profiling.sink import Sink, silenced
from calinet_peft.editing.requests import Edit
from calinet_peft.editing.slots import Activation, Group, joined, running, select
from calinet_peft.runtime.memory import CPU
from calinet_peft.runtime.processes import moved, portion, process_count, shared
from calinet_peft.runtime.progress import progress_bar
from calinet_peft.tuner.ffn import find_ffns

T = TypeVar("T")
R = TypeVar("R")


class Run:
    """What the stages share, and the slots that they have made so far."""

    def __init__(
        self, sampler: Sampler, activation: Activation, config: EditingConfig, seed: int, inherited: list[Group]
    ) -> None:
        self.sampler, self.activation, self.config, self.seed = sampler, activation, config, seed
        self.ffns, self.inherited = find_ffns(sampler.scorer.model), inherited
        self.groups, self.steps, self.sinks = list[Group](), 0, dict[str, Sink]()

    def finished(self, groups: Sequence[Group]) -> list[Group]:
        """As an adapter stores them."""
        return [group if group.kind == "inherited" else silenced(group, self.sinks) for group in groups]

    def running(self, groups: Sequence[Group]) -> AbstractContextManager[None]:
        """Slots run as they will be stored, since a gate feels any change in the height of the relay before it."""
        return running(self.finished(groups), self.ffns, self.activation)

    def subject_slots(self, edits: Sequence[Edit]) -> list[Group]:
        """Those of these edits' subjects, and of the names within them. No others fire on prompts about these."""
        offered = (" ".join(map(str, e.question.phrases.templates)) for e in edits if e.overrules)  # objects too
        text = "\0".join({*offered, *(name for e in edits for name in (e.subject, *e.aliases))})
        groups = (group for group in self.groups if not group.edits and any(name in text for name in group.subjects))
        return select(groups, lambda kind, subject, edit: subject in text)

    @cached_property
    def ordinary(self) -> Tensor:
        """What the last FFN reads while no fact is being said. No slot of this run may be running at the first call."""
        return ordinary_states(self.sampler, self.ffns[-1:], self.config)[0]

    @cached_property
    def whitening(self) -> Whitening:
        """Of those states."""
        return Whitening.fit(self.ordinary, self.ffns[-1].biased)

    def batch_size(self, count: int, scale: int = 1) -> int:
        """For so many items, at this multiple of the usual size. It leaves no process without work."""
        return max(1, min(self.config.batch_size(self.sampler.scorer.reads_ahead) * scale, portion(count)))

    def in_batches(
        self, label: str, items: Sequence[T], teach: Callable[[Sequence[T]], tuple[list[Group], int]]
    ) -> None:
        """Add the slots that `teach` makes. They are joined only at the end of the run, since that copies them all."""
        for groups, steps in self.results(label, self.batches(items), teach):
            self.add(groups, steps)

    def add(self, groups: Sequence[Group], steps: int) -> None:
        check_finite(*(weights for group in groups for weights in group.weights.values()))
        self.groups, self.steps = [*self.groups, *joined(groups)], self.steps + steps

    def batches(self, items: Sequence[T], scale: int = 1) -> list[Sequence[T]]:
        size = self.batch_size(len(items), scale)
        return [items[start : start + size] for start in range(0, len(items), size)]

    def results(self, label: str, batches: Sequence[Sequence[T]], work: Callable[[Sequence[T]], R]) -> Iterator[R]:
        """Each process takes a batch at a time. Finished batches are kept, for a run that is interrupted."""
        count = process_count()
        # With another number of processes or another size of batch, a stage holds other items.
        stage = f"{label.split()[-1]}-of-{count}-by-{self.sampler.scorer.batch_scale}"
        with progress_bar(label, sum(map(len, batches))) as bar:
            for start in range(0, len(batches), count):
                each = partial(shared, lambda own: list(map(work, own)), batches[start : start + count], CPU)
                yield from moved(checkpointed(stage, each, Group), CPU)
                bar.update(sum(map(len, batches[start : start + count])))
