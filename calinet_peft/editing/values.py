"""Train values: each is added at given positions, and the frozen layers above turn it into the answer.

A value is trained on its own answer alone. Keeping it away from other prompts is its key's job.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from calinet_peft.editing.activations import Batch, block_of, on_stream, spread_of
from calinet_peft.editing.checkpoint import check_finite
from calinet_peft.editing.config import EditingConfig
from calinet_peft.facts.phrasing import short_sentences
from calinet_peft.runtime.hardware import unrounded
from calinet_peft.scoring.base import Example, Scorer
from calinet_peft.tuner.ffn import FFN

HEIGHTS = (0.7, 1.15)  # a step's height varies with the state and with rounding, so values practise at many
MOMENTUM, SQUARE_MOMENTUM = 0.6, 0.95


@dataclass(frozen=True)
class Target:
    """One value's examples, and the positions of each at which it is added."""

    examples: Sequence[Example]
    places: Sequence[Sequence[int]]
    seed: int


@dataclass(frozen=True)
class Values:
    """The vectors, (targets, width), whether each has learned its answer, and the steps that were taken."""

    vectors: Tensor
    learned: list[bool]
    steps: int


def fit_values(scorer: Scorer, ffn: FFN, targets: Sequence[Target], config: EditingConfig) -> Values:
    """Answers of like length are trained together, since a batch takes as long as its longest."""
    vectors, learned, steps = torch.zeros(len(targets), ffn.width), [False] * len(targets), 0
    lengths = [len(target.examples[0].labels) for target in targets]
    left = sorted(range(len(targets)), key=lengths.__getitem__)
    while left:
        rows = [row for row in left if lengths[row] <= 1.5 * lengths[left[0]] + 4]
        values = _fit(scorer, ffn, [targets[row] for row in rows], config)
        vectors[rows], steps, left = values.vectors, steps + values.steps, left[len(rows) :]
        for row, done in zip(rows, values.learned, strict=True):
            learned[row] = done
    return Values(vectors, learned, steps)


def _fit(scorer: Scorer, ffn: FFN, targets: Sequence[Target], config: EditingConfig) -> Values:
    """Adam on each value's own normalised gradient. Each stops by its own streak, whatever the others do.

    Half of a streak counts as learned, and the rest makes the value hold in contexts that it has not met.
    """
    device, contexts = scorer.device, dict[int, _Context]()
    scale, rngs = _unit(scorer, ffn), [random.Random(target.seed) for target in targets]
    values, mean, square = (torch.zeros(len(targets), ffn.width, device=device) for _ in range(3))
    streaks, step = torch.zeros(len(targets), dtype=torch.long, device=device), 0
    longest = streaks.clone()
    rates = values.new_tensor(
        [config.shared_value_rate if len(t.places[0]) > 1 else config.value_rate for t in targets]
    )

    while step < config.value_steps and (training := (streaks < config.value_streak).nonzero()[:, 0].tolist()):
        turn = step % max(len(target.examples) for target in targets)
        if turn not in contexts or 3 * len(training) <= len(contexts[turn].rows):
            contexts[turn] = _Context(scorer, ffn, targets, training, turn)
        rows = contexts[turn].rows
        heights = torch.tensor([rng.uniform(*HEIGHTS) for rng in rngs], device=device)
        with torch.enable_grad():
            losses = contexts[turn].losses((values.requires_grad_() * heights[:, None] * scale)[rows])
            gradient = functional.normalize(torch.autograd.grad(torch.cat([*losses]).sum(), values)[0], dim=1)
        check_finite(gradient)
        sure = torch.stack([(-loss.detach().max()).exp() > config.value_confidence for loss in losses])
        streaks[rows] = torch.where(streaks[rows] < config.value_streak, (streaks[rows] + 1) * sure, streaks[rows])
        step, longest = step + 1, longest.maximum(streaks)
        mean, square = mean.lerp(gradient, 1 - MOMENTUM), square.lerp(gradient**2, 1 - SQUARE_MOMENTUM)
        direction = mean / (1 - MOMENTUM**step) / ((square / (1 - SQUARE_MOMENTUM**step)).sqrt() + 1e-8)
        values = (
            values.detach() - rates[:, None] / (1 + step / 30) * direction * (streaks < config.value_streak)[:, None]
        )
    check_finite(values)
    return Values(values.cpu() * scale, (2 * longest >= config.value_streak).tolist(), step)


class _Context:
    """One example of each of the targets in `rows`. Only what follows the value, and lies above it, runs again."""

    def __init__(self, scorer: Scorer, ffn: FFN, targets: Sequence[Target], rows: list[int], turn: int) -> None:
        self.rows, targets = rows, [targets[row] for row in rows]
        self.ffn, self.examples = ffn, [target.examples[turn % len(target.examples)] for target in targets]
        self.places = [target.places[turn % len(target.places)] for target in targets]
        self.batch = Batch(scorer, self.examples, list(map(min, self.places))).freeze(ffn)
        self.labels = torch.tensor([label for e in self.examples for label in e.labels], device=scorer.device)

    def losses(self, values: Tensor) -> Sequence[Tensor]:
        """For each target, the loss of each of its labels."""
        with (
            self.batch.adding(self.ffn, values, self.places),
            unrounded(self.batch.scorer.model.get_output_embeddings()),
        ):
            logits = self.batch.run().float()
        return functional.cross_entropy(logits, self.labels, reduction="none").split(
            [len(e.labels) for e in self.examples]
        )


@torch.no_grad()
def _unit(scorer: Scorer, ffn: FFN) -> float:
    """The typical size of one coordinate of the stream after this FFN."""
    text = scorer.tokens.of(" ".join(short_sentences()[:6]))[: scorer.max_length // 2]
    streams: list[Tensor] = []
    with on_stream(block := block_of(scorer, ffn), streams.append):
        Batch(scorer, [scorer.passage(text, random.Random(0))]).run(until=block)
    return spread_of(streams[-1].flatten(0, -2)) / ffn.width**0.5
