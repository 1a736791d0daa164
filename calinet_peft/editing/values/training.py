"""Train values: each is added at given positions, and the frozen layers above turn it into the answer.

A value is trained on its own answer alone. Keeping it away from other prompts is its key's job. But a conversation that
goes on still holds the value, so it also learns to leave the next reply as it would be.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor
from torch.nn import functional

from calinet_peft.editing.activations import Batch, Places, read_states, watching
from calinet_peft.editing.config import EditingConfig
from calinet_peft.editing.linear.whitening import scores
from calinet_peft.editing.values.descent import Values, descend
from calinet_peft.runtime.hardware import centred_head, rounded_once
from calinet_peft.scoring.base import Example, Scorer
from calinet_peft.tuner.ffn import FFN

HELD = 0.55  # what a key that stands in for a bias scores where values have been added
CONTEXTS = 4  # in which the state beneath a value is read


@dataclass(frozen=True)
class Target:
    """One value's examples, and the positions of each at which it is added.

    Attributes:
        later: Conversations that go on after its answer, each with the position at which it was added.
        start: As for `descend`.
    """

    examples: Sequence[Example]
    places: Sequence[Sequence[int]]
    seed: int
    later: Sequence[tuple[Example, int]] = ()
    start: Tensor | None = None

    def at(self, turn: int) -> tuple[Example, Sequence[int]]:
        return self.examples[turn % len(self.examples)], self.places[turn % len(self.places)]


def fit_values(
    scorer: Scorer,
    ffns: Sequence[FFN],
    targets: Sequence[Target],
    config: EditingConfig,
    apart: bool = False,
    ones: Sequence[tuple[FFN, Tensor]] = (),
) -> Values:
    """A value in each of these FFNs. Answers of like length go together, since a batch takes as long as its longest.

    Args:
        apart: There is one FFN, and each of a target's positions gets a value of its own there.
        ones: Higher FFNs, each with the key that stands in for its bias. A value could push that to 0 or below,
            and every threshold in the FFN with it, so all values learn to leave it at one level.
    """
    counts = [max(map(len, target.places)) if apart else len(ffns) for target in targets]
    vectors, learned, steps = torch.zeros(len(targets), max(counts), ffns[0].width), [False] * len(targets), 0
    lengths = [len(target.examples[0].labels) for target in targets]
    left = sorted(range(len(targets)), key=lengths.__getitem__)
    while left:
        rows = [row for row in left if lengths[row] <= 1.5 * lengths[left[0]] + 4]
        count = max(counts[row] for row in rows)
        values = _fit(scorer, _Sites(ffns, count, apart, ones), [targets[row] for row in rows], config)
        vectors[rows, :count], steps, left = values.vectors, steps + values.steps, left[len(rows) :]
        for row, done in zip(rows, values.learned, strict=True):
            learned[row] = done
    return Values(vectors, learned, steps)


@torch.no_grad()
def holding(scorer: Scorer, ffn: FFN, targets: Sequence[Target], config: EditingConfig) -> list[bool]:
    """Whether each target has a `start` that gives its answer in its first few examples, at the least height."""
    starts = {row: target.start.view(1, -1) for row, target in enumerate(targets) if target.start is not None}
    rows, sites = list(starts), _Sites([ffn], 1, False, ())
    if not rows:
        return [False] * len(targets)
    with rounded_once(scorer.model), centred_head(scorer.model):
        for turn in range(config.borrowing_contexts):
            if rows:
                values = config.value_heights[0] * torch.stack([starts[row] for row in rows]).to(scorer.device)
                answers = _Answers(scorer, sites, targets, rows, turn)
                least_sure = (-answers.worst(answers.losses(values)[0])).exp()
                rows = list(compress(rows, (least_sure > config.value_confidence).tolist()))
    return [row in rows for row in range(len(targets))]


@dataclass(frozen=True)
class _Sites:
    """Where a target's `count` vectors go: one to each FFN, or with `apart` one to each of its positions."""

    ffns: Sequence[FFN]
    count: int
    apart: bool
    ones: Sequence[tuple[FFN, Tensor]]

    def logits(self, batch: Batch, values: Tensor, places: Places) -> Tensor:
        """The labels' logits, with these values (examples, count, width) in place."""
        sites = [
            (self.ffns[0], [some[site : site + 1] for some in places]) if self.apart else (self.ffns[site], places)
            for site in range(self.count)
        ]
        added = [(ffn, values[:, site], where) for site, (ffn, where) in enumerate(sites)]
        with batch.adding_each(added):
            return batch.run().float()


def _fit(scorer: Scorer, sites: _Sites, targets: Sequence[Target], config: EditingConfig) -> Values:
    contexts, turns = dict[int, _Answers](), max(len(target.examples) for target in targets)

    def trial(step: int, training: list[int], vectors: Tensor) -> tuple[Tensor, Tensor]:
        if (turn := step % turns) not in contexts or 3 * len(training) <= len(contexts[turn].rows):
            contexts[turn] = _Answers(scorer, sites, targets, training, turn)
        rows = contexts[turn].rows
        losses, drift = contexts[turn].losses(vectors[rows])
        gradient = torch.autograd.grad(losses.sum() + config.held_weight * drift, vectors)[0]
        visit, rest = divmod(step + 1, config.later_interval)
        if going_on := [row for row in training if targets[row].later and not rest]:
            later = [targets[row].later[visit % len(targets[row].later)] for row in going_on]
            divergence = _divergence(scorer, sites, later, vectors[going_on])
            gradient += config.later_weight * torch.autograd.grad(divergence, vectors)[0]
        return gradient, contexts[turn].worst(losses)[list(map(rows.index, training))]

    rate = (config.mask_rate if sites.apart else config.value_rate) / len(sites.ffns)
    ffns = [*sites.ffns] * (sites.count if sites.apart else 1)
    with rounded_once(scorer.model):
        return descend(
            scorer, ffns, [target.seed for target in targets], trial, rate, config, [t.start for t in targets]
        )


def mean_states(scorer: Scorer, ffn: FFN, targets: Sequence[Target]) -> Tensor:
    """The FFN's mean input where each target's value is added, (targets, width)."""
    examples, places = zip(*(target.at(turn) for target in targets for turn in range(CONTEXTS)), strict=True)
    states = read_states(scorer, [ffn], examples, places)[0].float()
    counts = torch.tensor(list(map(len, places))).view(-1, CONTEXTS).sum(1)
    return torch.stack([own.mean(0) for own in states.split(counts.tolist())])


class _Answers:
    """One example of each of the targets in `rows`. Only what follows the value, and lies above it, runs again."""

    def __init__(self, scorer: Scorer, sites: _Sites, targets: Sequence[Target], rows: list[int], turn: int) -> None:
        self.rows, self.sites = rows, sites
        self.examples, self.places = zip(*(targets[row].at(turn) for row in rows), strict=True)
        self.batch = Batch(scorer, self.examples, list(map(min, self.places))).freeze(sites.ffns[0])
        self.labels = torch.tensor([label for e in self.examples for label in e.labels], device=scorer.device)

    def losses(self, values: Tensor) -> tuple[Tensor, Tensor | float]:
        """The loss of each label, example after example. And how far the `ones` are from their level."""
        with watching([ffn for ffn, _ in self.sites.ones], len(values)) as states:
            logits = self.sites.logits(self.batch, values, self.places)
        index = self.batch.index(self.places)
        levels = (scores(one, some[index]) for (_, one), some in zip(self.sites.ones, states, strict=True))
        losses = functional.cross_entropy(logits, self.labels, reduction="none")
        drift = sum((level - HELD).square().sum().to(logits.device) for level in levels)
        return losses, drift

    def worst(self, losses: Tensor) -> Tensor:
        """Each target's highest, on the CPU."""
        lengths = torch.tensor([len(example.labels) for example in self.examples])
        return torch.segment_reduce(losses.detach().cpu(), "max", lengths=lengths)


def _divergence(scorer: Scorer, sites: _Sites, later: Sequence[tuple[Example, int]], values: Tensor) -> Tensor:
    """The cross-entropy of later replies with these values in place, against the same replies without them."""
    examples, places = [example for example, _ in later], [[place] for _, place in later]
    with torch.no_grad():
        batch = Batch(scorer, examples, list(map(min, places))).freeze(sites.ffns[0])
        wanted = sites.logits(batch, 0 * values, places).softmax(1)
    return functional.cross_entropy(sites.logits(batch, values, places), wanted, reduction="sum")
