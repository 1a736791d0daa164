"""The loss on the facts: from cached states for slots in the last FFN, and through the model for any others."""

from collections.abc import Sequence
from contextlib import ExitStack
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


def _urge(urgency: Tensor, failing: Tensor) -> None:
    """Give more weight to the rows that still fail, so that a fact wins where anchors pull against it."""
    urgency[failing] = (2 * urgency[failing]).clamp(max=MOST_URGENCY)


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
        """A thorough review first shortlists the tokens that now lead over the whole vocabulary."""
        device = self.labels.device
        if thorough:
            self._extend_shortlist(torch.cat(shared(self._leaders, self.contested.split(512), device)))
        failing = shared(self._failing, torch.arange(len(self.labels), device=device).split(2048), device)
        _urge(self.urgency, torch.cat(failing).cpu())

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


class ThroughModelObjective:
    """Runs the whole model at every step. Slower, and good for slots in any layers."""

    batch_size, epochs, fewest_steps = 16, 8, 150

    def __init__(self, scorer: Scorer, slots: Sequence[tuple[FFN, Slots]], examples: Sequence[Example]) -> None:
        self.scorer, self.slots, self.examples = scorer, slots, examples
        self.steps = max(self.fewest_steps, self.epochs * len(examples) // self.batch_size)
        self.urgency = torch.ones(len(examples))

    def loss(self, generator: torch.Generator) -> Tensor:
        rows = random_rows(len(self.examples), self.batch_size, generator)
        logits, labels, owners = self._pass(rows, generator)
        weights = self.urgency[owners].to(logits.device)
        return (functional.cross_entropy(logits, labels, reduction="none") * weights).mean()

    @torch.no_grad()
    def review(self, thorough: bool) -> None:
        """A thorough review asks every example, and any other those that have failed before."""
        rows = ((self.urgency > 1) | thorough).nonzero()[:, 0]
        if len(rows):
            _urge(self.urgency, torch.cat(shared(self._failing, rows.split(self.batch_size), rows.device)))

    def state_dict(self) -> dict[str, Any]:
        return {"urgency": self.urgency}

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        self.urgency = state["urgency"].cpu()

    def _failing(self, batches: Sequence[Tensor]) -> list[Tensor]:
        passes = (self._pass(rows, None) for rows in batches)
        return [owners[(logits.argmax(1) != labels).cpu()].unique() for logits, labels, owners in passes]

    def _pass(self, rows: Tensor, weakening: torch.Generator | None) -> tuple[Tensor, Tensor, Tensor]:
        """For each label of these examples: its logits, itself, and its example's row."""

        def delta(slots: Slots, states: Tensor) -> Tensor:
            firing = slots.firing(slots.whitening(states))
            return slots.delta(firing if weakening is None else _weakened(firing, weakening))

        batch = [self.examples[row] for row in rows.tolist()]
        with ExitStack() as stack, fast_precision(self.scorer.model):
            for ffn, slots in self.slots:
                stack.enter_context(adding(ffn, partial(delta, slots)))
            logits = self.scorer.logits(batch).float()
        labels = torch.tensor([label for example in batch for label in example.labels], device=logits.device)
        return logits, labels, rows.repeat_interleave(torch.tensor([len(example.labels) for example in batch]))
