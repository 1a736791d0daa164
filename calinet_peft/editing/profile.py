"""All that editing needs to know of one model. It holds no facts, and is computed once and cached."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from calinet_peft.editing.background import Background, Blanks, Tokens, candidate_layers, survey
from calinet_peft.editing.cache import Cache
from calinet_peft.editing.codes import Code, train_code
from calinet_peft.editing.config import EditingConfig
from calinet_peft.editing.data import Sampler
from calinet_peft.editing.whitening import Whitening
from calinet_peft.facts.template import Prompt
from calinet_peft.processes import by_main
from calinet_peft.scoring.base import Scorer
from calinet_peft.tuner.ffn import FFN

_PARTS = (Background, Blanks, Tokens, Whitening)


@dataclass(frozen=True)
class Profile:
    """`ffns` are the key FFN, the marker FFN and the gate FFN."""

    sampler: Sampler
    config: EditingConfig
    ffns: Sequence[FFN]
    background: Background
    code: Code


def profile_of(
    sampler: Sampler, ffns: Sequence[FFN], config: EditingConfig, cache: Cache, code: Code | None
) -> Profile | None:
    """None for a model that lacks three layers of its own in a row. An adapter that is added to brings its `code`."""
    layers = candidate_layers(ffns)
    if not layers or not _are_separate(sampler.scorer, ffns[layers.start : layers.stop + 2]):
        return None
    name: tuple[object, ...] = ("background", config)
    background = cache.read(name, _PARTS)
    if code is not None and (background is None or background.layer != code.layer):
        name, layers = (*name, code.layer), range(code.layer, code.layer + 1)
        background = cache.read(name, _PARTS)
    if background is None:
        found = survey(sampler, ffns, layers, config)
        cache.write(name, background := by_main(lambda: found), _PARTS)

    three = ffns[background.layer : background.layer + 3]
    if code is None and (code := cache.read(("code", config, background.layer), [Code])) is None:
        cache.write(
            ("code", config, background.layer),
            code := by_main(lambda: train_code(sampler, three, background, config)),
            [Code],
        )
    return Profile(sampler, config, three, background, code)


@torch.no_grad()
def _are_separate(scorer: Scorer, ffns: Sequence[FFN]) -> bool:
    """Whether each has a layer to itself, which runs once. ALBERT, for one, runs the same layer again and again."""
    calls: Counter[str] = Counter()
    with ExitStack() as stack:
        for ffn in ffns:
            stack.enter_context(ffn.up.register_forward_pre_hook(lambda *_, block=ffn.block: calls.update([block])))
        scorer.logits([scorer.opening(Prompt("The cat sat on the ", "."))])
    return len(calls) == len(ffns) == calls.total() and all(ffn.block != ffn.name for ffn in ffns)
