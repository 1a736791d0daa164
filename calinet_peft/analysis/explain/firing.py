"""Run prompts to see which values they fire, and what a value does to the answer."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import NamedTuple

from torch import Tensor, nn

from calinet_peft.analysis.explain.banks import Bank
from calinet_peft.analysis.explain.findings import Token
from calinet_peft.analysis.explain.readout import Readout
from calinet_peft.scoring.base import BATCH_TOKENS, Example, Scorer
from calinet_peft.tuner.ffn import FFN

LEAST_STRENGTH = 0.01
PEAKS_KEPT = 5
LEAST_GAIN = 0.01


class Peak(NamedTuple):
    """Where one example fires a value most: at a token that the model is `writing`, or else reading."""

    example: int
    token: int
    writing: bool
    strength: float


@dataclass
class Fired:
    """The examples that fire a value, and the strongest of them."""

    examples: list[int] = field(default_factory=list)
    peaks: list[Peak] = field(default_factory=list)


def find_firing(
    scorer: Scorer, banks: Sequence[Bank], last: FFN, examples: Sequence[Example], label: str
) -> list[list[Fired]]:
    """For each value of each bank. An example fires one that adds `LEAST_STRENGTH` of the stream at some position.

    In the `last` FFN only the answer's positions count, since nothing reads what it adds elsewhere.
    """
    found = [[Fired() for _ in bank.columns] for bank in banks]
    streams: dict[int, Tensor] = {}
    strengths: dict[int, list[Tensor]] = {}  # ALBERT runs one layer many times

    def note_stream(i: int, _: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        streams[i] = (args[0] if args else kwargs["hidden_states"]).float().norm(dim=-1, keepdim=True).cpu()

    def note_strengths(i: int, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        amounts = banks[i].amounts(args[0]).cpu().reshape(*streams[i].shape[:2], -1)
        strengths.setdefault(i, []).append(amounts * banks[i].vectors.norm(dim=1) / streams[i].clamp(min=1e-12))

    with ExitStack() as hooks:
        for i, bank in enumerate(banks):
            block = scorer.model.get_submodule(bank.ffn.block)
            hooks.enter_context(block.register_forward_pre_hook(partial(note_stream, i), with_kwargs=True))
            hooks.enter_context(bank.projection.register_forward_pre_hook(partial(note_strengths, i)))
        for batch in scorer.batches(examples if banks else [], label):
            scorer.logits(chosen := [examples[n] for n in batch])
            for i, bank in enumerate(banks):
                runs = strengths.pop(i)
                if bank.ffn is last:
                    for row, example in zip(runs[-1], chosen, strict=True):
                        row[: example.start] = row[example.start + len(example.labels) :] = 0
                strongest = reduce(lambda one, other: one.where(one.abs() > other.abs(), other), runs)
                _tally(found[i], bank, {n: examples[n] for n in batch}, strongest)
    return found


def _tally(found: list[Fired], bank: Bank, batch: dict[int, Example], strengths: Tensor) -> None:
    """`strengths` is (examples, positions, values)."""
    numbers, writes = list(batch), bank.ffn.stack != "encoder"
    read = [example.decoder_ids if bank.ffn.stack == "decoder" else example.input_ids for example in batch.values()]
    for row, ids in enumerate(read):
        strengths[row, len(ids) :] = 0
    sizes, positions = strengths.abs().max(1)
    counts = (sizes >= LEAST_STRENGTH).sum(0)
    for value in counts.nonzero()[:, 0].tolist():
        fired = found[value]
        fired.examples += [numbers[row] for row in (sizes[:, value] >= LEAST_STRENGTH).nonzero()[:, 0].tolist()]
        for row in sizes[:, value].topk(min(PEAKS_KEPT, int(counts[value]))).indices.tolist():
            example, position = batch[numbers[row]], int(positions[row, value])
            writing = writes and 0 <= position - example.start < len(example.labels)
            token = example.labels[position - example.start] if writing else read[row][position]
            fired.peaks.append(Peak(numbers[row], token, writing, float(strengths[row, position, value])))
        fired.peaks = sorted(fired.peaks, key=lambda peak: (-abs(peak.strength), peak.example))[:PEAKS_KEPT]


def find_effects(
    scorer: Scorer, readout: Readout, bank: Bank, examples: dict[int, Example], count: int
) -> dict[int, list[Token]]:
    """Run each value's example with the value and without. Returns the tokens that gain most in the answer."""
    values, effects = list(examples), {}
    for batch in scorer.batches(list(examples.values()), "Switching values off", BATCH_TOKENS // 2):
        chosen = {values[i]: examples[values[i]] for i in batch}
        rows = list(chosen.values())
        gains = scorer.logits(rows).float().softmax(1)
        with bank.projection.register_forward_pre_hook(partial(_silence, [bank.columns[value] for value in chosen])):
            gains -= scorer.logits(rows).float().softmax(1)
        for (value, example), gain in zip(chosen.items(), gains.split([len(e.labels) for e in rows]), strict=True):
            gained = readout.likeliest(gain[example.answer].amax(0), count)
            effects[value] = [token for token in gained if token.probability >= LEAST_GAIN]
    return effects


def _silence(columns: list[list[int]], _: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
    inner = args[0].reshape(len(columns), -1, args[0].shape[-1]).clone()
    for row, own in enumerate(columns):
        inner[row, :, own] = 0
    return inner.view_as(args[0])
