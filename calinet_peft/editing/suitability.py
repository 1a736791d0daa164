"""Refuse a model that training cannot read or steer, before any time is spent on it."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from calinet_peft.editing.activations import latest_inputs
from calinet_peft.editing.slots import adding
from calinet_peft.errors import CaliNetError
from calinet_peft.facts.template import Prompt
from calinet_peft.runtime.hardware import fast_precision
from calinet_peft.scoring.base import Scorer
from calinet_peft.tuner.ffn import FFN

BATCH = 2  # fewer than the tokens of either stack, so that the two axes cannot be confused


def check_trainable(scorer: Scorer, ffns: Sequence[FFN]) -> None:
    """Each FFN must see a state for every token, prompt by prompt, and the logits' gradient must reach it."""
    example = scorer.encode(Prompt("The cat sat on the ", "."), "old red mat")

    def refusal(problem: str, remedy: str = "Choose another model.") -> CaliNetError:
        return CaliNetError(f"{type(scorer.model).__name__} cannot be calibrated: {problem}. {remedy}")

    with torch.no_grad(), latest_inputs([ffn.up for ffn in ffns]) as latest:
        scorer.logits([example] * BATCH)
    for ffn in ffns:
        tokens = len(example.decoder_ids if ffn.stack == "decoder" else example.input_ids)
        if not _has_row_per_token(latest.get(ffn.up), tokens):
            raise refusal(
                f"{ffn.name} does not read a state for each token of each prompt, in that order",
                "Choose another FFN with --recipe paper and --layer, or train its slots with a loop of your own.",
            )

    nudge = torch.zeros((), requires_grad=True)
    with torch.enable_grad(), fast_precision(scorer.model), ExitStack() as hooks:
        for ffn in ffns:
            hooks.enter_context(adding(ffn, lambda states: states * nudge))
        try:
            reached = scorer.logits([example]).requires_grad
        except RuntimeError as error:
            raise refusal(f"it does not run in mixed precision ({error})", "Try --dtype bfloat16.") from error
    if not reached:
        raise refusal("in evaluation mode no gradient reaches its FFNs")


def _has_row_per_token(states: Tensor | None, tokens: int) -> bool:
    """A model may pad its prompts further, or lay them end to end."""
    if states is None:
        return False
    if states.dim() == 2:
        return len(states) == BATCH * tokens
    return states.dim() == 3 and len(states) == BATCH and states.shape[1] >= tokens
