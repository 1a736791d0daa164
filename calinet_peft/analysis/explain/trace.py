"""The top tokens after each layer, were it the last."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from calinet_peft.analysis.explain.banks import stack_of
from calinet_peft.analysis.explain.findings import Token
from calinet_peft.analysis.explain.readout import Readout, states_of
from calinet_peft.scoring.base import Example, Scorer
from calinet_peft.tuner.ffn import FFN


def tokens_by_layer(
    scorer: Scorer, ffns: Sequence[FFN], readout: Readout, example: Example, count: int
) -> list[list[Token]]:
    """At the position where the answer's first token is chosen."""
    states: list[Tensor] = []

    def note(_: nn.Module, args: Any, output: Any) -> None:
        states.append(states_of(output).flatten(0, -2)[example.start + example.answer.start].cpu())

    with ExitStack() as hooks:
        for block in {ffn.block for ffn in stack_of(ffns, ffns[-1].stack)}:
            hooks.enter_context(scorer.model.get_submodule(block).register_forward_hook(note))
        scorer.logits([example])
    return [readout.likeliest(row, count) for row in readout.logits(torch.stack(states)).softmax(1)]
