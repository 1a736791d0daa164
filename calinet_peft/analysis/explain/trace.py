"""How an answer forms: the top tokens after each layer, were it the last."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from calinet_peft.analysis.explain.banks import stack_of
from calinet_peft.analysis.explain.findings import Layer, Token, Trace
from calinet_peft.analysis.explain.readout import Readout, states_of
from calinet_peft.evaluation.replies import answers_to
from calinet_peft.facts.template import Prompt
from calinet_peft.models.loading import Loaded
from calinet_peft.scoring.base import Example, Scorer
from calinet_peft.tuner.ffn import FFN

_ANSWER_TOKENS = 12


def trace_prompt(
    loaded: Loaded, scorer: Scorer, ffns: Sequence[FFN], readout: Readout, prompt: Prompt, top: int
) -> tuple[Trace, Example]:
    """The trace, and the prompt with its answer written in: a masked model gets as many masks as that takes."""
    base_answer, answer = answers_to(prompt, loaded, scorer, _ANSWER_TOKENS)
    example = scorer.encode(prompt, answer) if scorer.tokens.of(answer) else scorer.opening(prompt)
    before, after = loaded.without_and_with(lambda: tokens_by_layer(scorer, ffns, readout, example, top))
    layers = [Layer(n, before[n] if before else None, tokens) for n, tokens in enumerate(after)]
    return Trace(str(prompt), answer, base_answer, layers), example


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
