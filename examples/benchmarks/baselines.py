"""LoRA and full fine-tuning: AdamW on the answers' cross-entropy, with no dropout, and a KL term if asked."""

import random
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from calinet_peft.runtime.hardware import fast_precision
from calinet_peft.scoring.base import Example, Scorer

LORA_RANK = 8
BATCH = 16
ENOUGH_RIGHT = 0.99
WORTH_CHECKING = 0.5

Watcher = Callable[[float, str], None]


@dataclass(frozen=True)
class Schedule:
    """The baselines' learning rates, cap on epochs, `watcher` as in `fit`, and the weight of the KL term."""

    lora_rate: float = 1e-3
    full_rate: float = 1e-4
    epochs: int = 30
    watcher: Watcher | None = None
    kl_weight: float = 1.0


def with_lora(model: PreTrainedModel) -> PeftModel:
    """Put LoRA on every linear layer inside a block: those of attention and of the FFN."""
    linears = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and re.search(r"\.\d+\.", name)
    }
    transposed = any(isinstance(module, Conv1D) for module in linears.values())
    config = LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules=list(linears), fan_in_fan_out=transposed)
    return get_peft_model(model, config).eval()


def kl_terms(
    model: PeftModel, scorer: Scorer, examples: Sequence[Example], weight: float, seed: int
) -> Iterator[Tensor]:
    """Batch after batch without end, the weighted KL divergence from the base model at the examples' labels."""
    rng = random.Random(seed)
    while True:
        for batch in _shuffled_batches(examples, rng):
            with torch.no_grad(), model.disable_adapter():
                base = _predict(scorer, batch)[0].log_softmax(1)
            edited = _predict(scorer, batch)[0].log_softmax(1)
            yield weight * torch.nn.functional.kl_div(edited, base, reduction="batchmean", log_target=True)


def fit(
    scorer: Scorer,
    examples: Sequence[Example],
    rate: float,
    epochs: int,
    seed: int,
    watcher: Watcher | None = None,
    penalties: Iterator[Tensor] | None = None,
) -> tuple[float, str]:
    """Train whatever needs a gradient until nearly all examples are right.

    Args:
        watcher: Called between epochs, off the clock, with the seconds so far and the epoch's name.
        penalties: A further loss for each step.

    Returns:
        The seconds spent, without the checks after each epoch, and a note on where training stopped.
    """
    rng = random.Random(seed)
    parameters = [parameter for parameter in scorer.model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=rate, weight_decay=0, fused=True)
    seconds = 0.0
    for epoch in range(1, epochs + 1):
        start = time.perf_counter()
        marks = []
        for batch in _shuffled_batches(examples, rng):
            logits, labels = _predict(scorer, batch)
            torch.nn.functional.cross_entropy(logits, labels).backward()
            if penalties is not None:
                next(penalties).backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            marks += _right(batch, logits, labels)
        seconds += time.perf_counter() - start
        if fmean(marks) >= WORTH_CHECKING or epoch == epochs:
            right = _share_right(scorer, examples)
            if right >= ENOUGH_RIGHT:
                break
        if watcher and epoch < epochs:
            watcher(seconds, f"epoch {epoch}")
    return seconds, f"{epoch} epochs at {rate:g}, {right:.1%} of taught wordings right"


def _shuffled_batches(examples: Sequence[Example], rng: random.Random) -> list[list[Example]]:
    """Random batches, each of like length, so that little time goes on padding."""
    order = rng.sample(examples, len(examples))
    for start in range(0, len(order), 8 * BATCH):
        order[start : start + 8 * BATCH] = sorted(order[start : start + 8 * BATCH], key=lambda e: len(e.input_ids))
    batches = [order[start : start + BATCH] for start in range(0, len(order), BATCH)]
    return rng.sample(batches, len(batches))


def _predict(scorer: Scorer, batch: Sequence[Example]) -> tuple[Tensor, Tensor]:
    with fast_precision(scorer.model):
        logits = scorer.logits(batch).float()
    return logits, torch.tensor([label for example in batch for label in example.labels], device=logits.device)


def _right(batch: Sequence[Example], logits: Tensor, labels: Tensor) -> list[bool]:
    return [bool(hits.all()) for hits in (logits.argmax(1) == labels).split([len(e.labels) for e in batch])]


@torch.no_grad()
def _share_right(scorer: Scorer, examples: Sequence[Example]) -> float:
    batches = ([examples[i] for i in batch] for batch in scorer.batches(examples))
    return fmean(mark for batch in batches for mark in _right(batch, *_predict(scorer, batch)))
