"""Gradient descent on many values at once. Each follows its own gradient and stops alone, whatever the others do."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from calinet_peft.editing.activations import Batch, block_of, on_stream, output_scale, spread_of
from calinet_peft.editing.checkpoint import check_finite
from calinet_peft.editing.config import EditingConfig
from calinet_peft.facts.phrasing import short_sentences
from calinet_peft.runtime.hardware import centred_head
from calinet_peft.scoring.base import Scorer
from calinet_peft.tuner.ffn import FFN

MOMENTUM, SQUARE_MOMENTUM = 0.6, 0.95
AVERAGING = 0.25

Trial = Callable[[int, list[int], Tensor], tuple[Tensor, Tensor]]
"""From a step's number, the targets still in training and all vectors, to the gradient and each one's worst loss."""


@dataclass(frozen=True)
class Values:
    """The vectors, (targets, sites, width), whether each target has learned its answer, and the steps taken."""

    vectors: Tensor
    learned: list[bool]
    steps: int


def descend(
    scorer: Scorer,
    ffns: Sequence[FFN],
    seeds: Sequence[int],
    trial: Trial,
    rate: float,
    config: EditingConfig,
    starts: Sequence[Tensor | None] = (),
) -> Values:
    """Adam on normalised gradients, for a vector in each of these FFNs for each target. An FFN may be listed again.

    A target stops after a streak of steps on which it is sure of its answer. Half of a streak counts as learned, and
    the rest makes the value hold in contexts that it has not met. One example makes a noisy step, so the result is a
    mean of the last few.

    Args:
        starts: For some targets, the vectors to begin with. The others' begin at 0.
    """
    device, units = scorer.device, {ffn.name: unit_of(scorer, ffn) for ffn in {f.name: f for f in ffns}.values()}
    scale = torch.tensor([units[ffn.name] for ffn in ffns], device=device)[:, None]
    values, mean, square, result = torch.zeros(4, len(seeds), len(ffns), ffns[0].width, device=device)
    streaks, step, rngs = torch.zeros(len(seeds), dtype=torch.long, device=device), 0, list(map(random.Random, seeds))
    longest = streaks.clone()
    for row, start in enumerate(starts):
        if start is not None:
            values[row] = start.to(device) / scale
    with centred_head(scorer.model):
        while step < config.value_steps and (training := (streaks < config.value_streak).nonzero()[:, 0].tolist()):
            heights = torch.tensor([rng.uniform(*config.value_heights) for rng in rngs], device=device)
            with torch.enable_grad():
                gradient, worst = trial(step, training, (values * heights[:, None, None] * scale).requires_grad_())
            check_finite(gradient := functional.normalize(gradient, dim=2))
            moving = (streaks < config.value_streak)[:, None, None]
            streaks[training] = (streaks[training] + 1) * ((-worst).exp() > config.value_confidence).to(device)
            step, longest = step + 1, longest.maximum(streaks)
            mean, square = mean.lerp(gradient, 1 - MOMENTUM), square.lerp(gradient**2, 1 - SQUARE_MOMENTUM)
            direction = mean / (1 - MOMENTUM**step) / ((square / (1 - SQUARE_MOMENTUM**step)).sqrt() + 1e-8)
            values = values - rate / (1 + step / 30) * direction * moving
            result = result.lerp(values, max(AVERAGING, 1 / step) * moving.float())
    check_finite(result)
    return Values((result * scale).cpu(), (2 * longest >= config.value_streak).tolist(), step)


@torch.no_grad()
def unit_of(scorer: Scorer, ffn: FFN) -> float:
    """The typical size of one coordinate of the stream after this FFN, in the units of its output."""
    text = scorer.tokens.of(" ".join(short_sentences()[:6]))[: scorer.max_length // 2]
    streams: list[Tensor] = []
    with on_stream(block := block_of(scorer, ffn), streams.append):
        Batch(scorer, [scorer.passage(text, random.Random(0))]).run(until=block)
    return spread_of(streams[-1].flatten(0, -2)) / ffn.width**0.5 / output_scale(scorer, ffn)
