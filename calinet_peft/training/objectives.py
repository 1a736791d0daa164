"""The loss on the facts: from cached states for slots in the last FFN, and through the model for any others."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from calinet_peft.hardware import fast_precision
from calinet_peft.processes import portion, shared
from calinet_peft.scoring.base import Example, Scorer
from calinet_peft.training.frozen import RIVALS, Frozen
from calinet_peft.training.groups import adding
from calinet_peft.training.shelves import by_rows
from calinet_peft.training.slots import Slots
from calinet_peft.training.tail import Tail
from calinet_peft.tuner.ffn import FFN

STATE_NOISE = 0.8  # of a whitened state's norm
SLOT_DROPOUT = 0.1
MOST_URGENCY = 64
WEAKEST_FIRING = 0.2  # slots fire more faintly on a new wording, so they practise at this strength and up


class Stateful(Protocol):
    """Something that changes as training goes, and that a resumed run needs back."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> object: ...


class Objective(Stateful, Protocol):
    """A random batch's loss, for slots that the objective was built with, and how many batches they need.

    Each of several processes draws a portion of the batch.
    """

    @property
    def steps(self) -> int: ...

    def loss(self, generator: torch.Generator) -> Tensor: ...

    def review(self, thorough: bool) -> None:
        """Called now and then between steps, and a few times with leave to take longer."""


def jittered(whitened: Tensor, amount: float, generator: torch.Generator) -> Tensor:
    """States moved in a random direction, as another wording would move them."""
    states = whitened[:, :-1]
    noise = (torch.rand(states.shape, generator=generator).to(states.device) - 0.5) * (12 / states.shape[1]) ** 0.5
    return torch.cat([states + noise * amount * states.norm(dim=1, keepdim=True), whitened[:, -1:]], dim=1)


def random_rows(count: int, batch_size: int, generator: torch.Generator) -> Tensor:
    """This process's portion of a batch, without repeats."""
    return torch.randperm(count, generator=generator)[: portion(min(count, batch_size))]


def _weakened(firing: Tensor, generator: torch.Generator) -> Tensor:
    kept = torch.rand(firing.shape[0], firing.shape[-1], generator=generator) >= SLOT_DROPOUT
    strength = torch.rand(len(firing), 1, generator=generator) * (1 - WEAKEST_FIRING) + WEAKEST_FIRING
    factor = (kept * strength / (1 - SLOT_DROPOUT)).to(firing.device)
    return firing * (factor if firing.dim() == 2 else factor[:, None])


class CachedObjective:
    """Nothing before the last FFN depends on its slots, so only the tail is run, over a shortlist of tokens."""

    batch_size, epochs, fewest_steps = 256, 35, 300

    def __init__(self, slots: Slots, tail: Tail, frozen: Frozen, stream: Tensor) -> None:
        self.slots, self.tail = slots, tail
        self.whitened, self.stream, self.labels = by_rows(slots.whitening, frozen.states[0]), stream, frozen.labels
        self.steps = max(self.fewest_steps, self.epochs * len(self.labels) // self.batch_size)
        self.contested = torch.isin(frozen.targets, frozen.unsure_targets()).nonzero()[:, 0]
        self.urgency = torch.ones(len(self.labels))
        self.shortlist = frozen.labels
        self._extend_shortlist(frozen.rivals)

    def loss(self, generator: torch.Generator) -> Tensor:
        rows = torch.multinomial(self.urgency, portion(self.batch_size), replacement=True, generator=generator)
        rows = rows.to(self.labels.device)
        firing = _weakened(self.slots.firing(jittered(self.whitened[rows], STATE_NOISE, generator)), generator)
        return functional.cross_entropy(self._logits(rows, firing), self.targets[rows]) * self.urgency.mean().item()

    @torch.no_grad()
    def review(self, thorough: bool) -> None:
        """Give more weight to the rows that still fail, so that a fact wins where anchors pull against it.

        A thorough review first shortlists the tokens that now lead over the whole vocabulary.
        """
        device = self.labels.device
        if thorough:
            self._extend_shortlist(torch.cat(shared(self._leaders, self.contested.split(512), device)))
        failing = shared(self._failing, torch.arange(len(self.labels), device=device).split(2048), device)
        self.urgency[torch.cat(failing).cpu()] *= 2
        self.urgency.clamp_(max=MOST_URGENCY)

    def state_dict(self) -> dict[str, Any]:
        return {"urgency": self.urgency, "shortlist": self.shortlist}

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        self.urgency = state["urgency"].cpu()
        self._extend_shortlist(state["shortlist"])

    def _leaders(self, batches: Sequence[Tensor]) -> list[Tensor]:
        streams = (self.stream[rows] + self.slots.delta(self.slots.firing(self.whitened[rows])) for rows in batches)
        return [self.tail.logits(stream).topk(RIVALS).indices for stream in streams]

    def _failing(self, batches: Sequence[Tensor]) -> list[Tensor]:
        return [
            self._logits(rows, self.slots.firing(self.whitened[rows])).argmax(1) != self.targets[rows]
            for rows in batches
        ]

    def _logits(self, rows: Tensor, firing: Tensor) -> Tensor:
        features = self.tail.features(self.stream[rows] + self.slots.delta(firing))
        return functional.linear(features, self.weight, self.bias)

    def _extend_shortlist(self, tokens: Tensor) -> None:
        self.shortlist = torch.cat([self.shortlist, tokens.flatten()]).unique()
        self.targets = torch.searchsorted(self.shortlist, self.labels)
        self.weight, self.bias = self.tail.weight[self.shortlist].float(), self.tail.bias[self.shortlist]


@dataclass
class ThroughModelObjective:
    """Runs the whole model at every step. Slower, and good for slots in any layers."""

    scorer: Scorer
    slots: Sequence[tuple[FFN, Slots]]
    examples: Sequence[Example]
    batch_size, epochs, fewest_steps = 16, 8, 150

    @property
    def steps(self) -> int:
        return max(self.fewest_steps, self.epochs * len(self.examples) // self.batch_size)

    def loss(self, generator: torch.Generator) -> Tensor:
        rows = random_rows(len(self.examples), self.batch_size, generator)
        batch = [self.examples[row] for row in rows.tolist()]
        with self._attached(generator), fast_precision(self.scorer.model):
            logits = self.scorer.logits(batch).float()
        return functional.cross_entropy(logits, torch.tensor([t for e in batch for t in e.labels]).to(logits.device))

    def review(self, thorough: bool) -> None:
        """The loss covers the whole vocabulary already."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        """It does not change."""

    @contextmanager
    def _attached(self, generator: torch.Generator) -> Iterator[None]:
        def delta(slots: Slots, states: Tensor) -> Tensor:
            return slots.delta(_weakened(slots.firing(slots.whitening(states)), generator))

        with ExitStack() as stack:
            for ffn, slots in self.slots:
                stack.enter_context(adding(ffn, partial(delta, slots)))
            yield
