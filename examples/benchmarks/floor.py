"""The floor of a job: one batched forward pass over its taught wordings, to which its time is compared."""

import time
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from statistics import fmean

import torch
from editors import State, Templates, taught_examples
from peft import PeftModel

from calinet_peft import Fact
from calinet_peft.runtime.hardware import centred_head, fast_precision, rounded_once
from calinet_peft.scoring.base import BATCH_TOKENS, Example, Scorer


class Floor:
    """It is timed whole, before a job and after it, since a shared machine changes its speed."""

    def __init__(self, state: State, facts: Sequence[Fact], templates: Templates) -> None:
        self._examples = taught_examples(state.scorer, facts, templates)
        self._batches = list(state.scorer.batches(self._examples, budget=BATCH_TOKENS // 2))
        self.timings: list[float] = []
        self._seconds(state, self._batches[:1])  # a first pass reads the weights from disk
        self.time(state)

    def time(self, state: State) -> None:
        self.timings.append(self._seconds(state, self._batches))

    @property
    def seconds(self) -> float:
        """The mean of the last two timings, between which the latest job ran."""
        return fmean(self.timings[-2:])

    def __str__(self) -> str:
        return f"floor {', '.join(f'{seconds:.1f}' for seconds in self.timings)} s"

    def _seconds(self, state: State, batches: Sequence[list[int]]) -> float:
        unedited = state.model.disable_adapter() if isinstance(state.model, PeftModel) else nullcontext()
        model = state.scorer.model  # autocast alone would round frozen weights in every batch, and the others once
        with unedited, rounded_once(model), centred_head(model), fast_precision(model):
            start = time.perf_counter()
            forward(state.scorer, self._examples, batches)
            return time.perf_counter() - start


@torch.no_grad()
def forward(scorer: Scorer, examples: Sequence[Example], batches: Iterable[list[int]]) -> None:
    """A floor's work: the logits of every label."""
    for batch in batches:
        scorer.logits([examples[i] for i in batch])
