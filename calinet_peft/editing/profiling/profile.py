"""All that editing needs to know of one model. It holds no facts, and is computed once and cached."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeVar

import torch
from torch import Tensor

from calinet_peft.editing.activations import calls_of, read_states
from calinet_peft.editing.cache import Cache
from calinet_peft.editing.codes import FLAG, Code
from calinet_peft.editing.config import EditingConfig
from calinet_peft.editing.data import Sampler, seeded
from calinet_peft.editing.linear.vetoes import Veto
from calinet_peft.editing.linear.whitening import Whitening
from calinet_peft.editing.profiling.background import Background, Blanks, Tokens, best_layer, candidate_layers, survey
from calinet_peft.editing.profiling.code_training import train_code
from calinet_peft.editing.profiling.common_value import common_value
from calinet_peft.editing.profiling.hop import carries
from calinet_peft.editing.profiling.ordinary import ordinary_states
from calinet_peft.editing.profiling.sink import Sink, find_sinks
from calinet_peft.editing.profiling.stand_in import Questions, StandIn, mean_erasers, read_built_in
from calinet_peft.editing.profiling.steering import train_steering
from calinet_peft.editing.profiling.strangers import Strangers, read_passages, read_strangers
from calinet_peft.editing.requests import digest
from calinet_peft.editing.values.repeaters import Ordinary, repeater_ffns
from calinet_peft.facts.corpus import paragraphs
from calinet_peft.runtime.processes import by_main
from calinet_peft.scoring.base import Scorer
from calinet_peft.scoring.masked import MaskedScorer
from calinet_peft.tuner.ffn import FFN

T = TypeVar("T")

TEXTS, TEXT_TOKENS = 8, 64
_PARTS = (Background, Blanks, Tokens, Veto, Whitening, Code, Questions, Sink, Ordinary, Strangers)


@dataclass(frozen=True)
class Profile:
    """All of it, for one choice of layers.

    Attributes:
        ffns: The key FFN, the relay FFN and the fact FFN.
        repeating: The FFNs of the repeaters, if the model has room for any.
        questions: By form.
        above: What those FFNs ordinarily read.
        past_masks: What the FFN after the fact FFN ordinarily reads, if the model is a masked one.
        sinks: By the names of all these FFNs.
        common_value: What values start from, (1, width). It is empty for a model whose facts must not share values.
        passages: The fact FFN's input in running text, where a fact's key must be held down. It is empty for a gated
            FFN, in which a key that fires there adds next to nothing, and for a model whose blanks are no tokens.
    """

    sampler: Sampler
    config: EditingConfig
    ffns: Sequence[FFN]
    repeating: Sequence[FFN]
    background: Background
    code: Code
    stand_in: StandIn
    questions: dict[str, Questions]
    above: list[Ordinary]
    past_masks: Tensor
    sinks: dict[str, Sink]
    common_value: Tensor
    strangers: Strangers
    passages: Tensor

    @property
    def shares_values(self) -> bool:
        """Whether facts with one answer may have one value."""
        return len(self.common_value) > 0

    @property
    def ones(self) -> list[tuple[FFN, Tensor]]:
        """Each FFN of the repeaters, with the key on which their thresholds rest. Every value must hold that up."""
        return [(ffn, usual.one) for ffn, usual in zip(self.repeating, self.above, strict=True)]

    @cached_property
    def plain_text(self) -> Tensor:
        """The key FFN's input in a few passages of running text."""
        scorer, rng = self.sampler.scorer, seeded("plain text")
        most = min(TEXT_TOKENS, scorer.max_length // 2)
        texts = [scorer.passage(scorer.tokens.of(text)[:most], rng) for text in rng.sample(paragraphs(), TEXTS)]
        return read_states(scorer, self.ffns[:1], texts, [range(1, len(text.input_ids)) for text in texts])[0]


def code_name(code: Code) -> str:
    """What has been read with one code's maps is of no use with another's."""
    return digest(_background_name(code), code.write[FLAG].tolist())


def _background_name(of: Background | Code) -> str:
    return digest(of.layer, of.steering.tolist())


def profile_of(
    sampler: Sampler, ffns: Sequence[FFN], config: EditingConfig, cache: Cache, code: Code | None
) -> Profile | None:
    """None for a model that has too few layers of its own. An adapter that is added to brings its `code`."""
    if (background := _background(sampler, ffns, config, cache, code)) is None:
        return None
    three = ffns[background.layer : background.layer + 3]
    repeating = repeater_ffns(ffns, three[2])

    def cached(name: tuple[object, ...], compute: Callable[[], T]) -> T:
        if (found := cache.read(name, _PARTS)) is None:
            cache.write(name, found := compute(), _PARTS)
        return found

    sinks = cached(("sinks", background.layer), lambda: find_sinks(sampler.scorer, [*three, *repeating]))
    trained = partial(by_main, partial(train_code, sampler, three, background, config))
    maps = code or cached(("code", config, _background_name(background)), trained)

    def read_with_code() -> tuple[Tensor, dict[str, Questions], list[Ordinary], Tensor]:
        stand_in = StandIn(sampler, three, maps, by_main(lambda: mean_erasers(sampler, three, maps, config)))
        sink = sinks.get(three[1].name)
        questions = {form: read_built_in(stand_in, background, form, sink, config) for form in sampler.forms}
        states = ordinary_states(sampler, repeating, config) if repeating else torch.empty(0)
        above = [Ordinary.of(some, three[0].biased) for some in states]
        following, masked = ffns[background.layer + 3 :][:1], isinstance(sampler.scorer, MaskedScorer)
        past_masks = ordinary_states(sampler, following, config)[0] if masked else torch.empty(0)
        return by_main(lambda: (stand_in.erasers, questions, above, past_masks))

    erasers, questions, above, past_masks = cached(("questions", config, code_name(maps)), read_with_code)
    stand_in, common = StandIn(sampler, three, maps, erasers), torch.empty(0)
    if not (sampler.scorer.chats or repeating):  # a reply names its subject, and a repeater knows a fact by its value
        averaged = partial(by_main, partial(common_value, sampler, three[2], config))
        common = cached(("common value", config, background.layer), averaged).cpu()
    strangers = cached(("strangers", config, background.layer), lambda: read_strangers(sampler, three[0], config))
    passages = torch.empty(0, three[2].width)
    if sampler.has_own_token(sampler.forms[0]) and not three[2].gated:
        passages = cached(("passages", config, background.layer), lambda: read_passages(sampler, three[2], config))
    parts = (background, maps, stand_in, questions, above, past_masks, sinks, common, strangers, passages)
    return Profile(sampler, config, three, repeating, *parts)


def _background(
    sampler: Sampler, ffns: Sequence[FFN], config: EditingConfig, cache: Cache, code: Code | None
) -> Background | None:
    if not (usable := usable_layers(sampler, ffns)):
        return None
    name: tuple[object, ...] = ("background", config)
    background = cache.read(name, _PARTS)
    if code is not None and (background is None or _background_name(background) != _background_name(code)):
        background = cache.read(name := (*name, _background_name(code)), _PARTS)
    if background is None:
        chosen = code.layer if code else best_layer(sampler, ffns, usable, config)
        three = ffns[(layer := by_main(lambda: chosen)) : layer + 3]
        steering = code.steering if code else by_main(lambda: train_steering(sampler, three[1:], config))
        found = survey(sampler, three, layer, steering, config)
        cache.write(name, background := by_main(lambda: found), _PARTS)
    return background


def usable_layers(sampler: Sampler, ffns: Sequence[FFN]) -> list[int]:
    """The candidates for the key FFN from which a code reaches a blank. With none, a model gets token slots alone."""
    layers = candidate_layers(ffns)
    if not layers or not _are_separate(sampler.scorer, [ffn for ffn in ffns if ffn.stack == ffns[layers.start].stack]):
        return []
    return [layer for layer in layers if carries(sampler, ffns[layer], ffns[layer + 1])]


def is_profiled(config: EditingConfig, cache: Cache) -> bool:
    """Whether an earlier run has read the model's background."""
    return cache.has(("background", config))


def _are_separate(scorer: Scorer, ffns: Sequence[FFN]) -> bool:
    """Whether each has a layer to itself, which runs once."""
    blocks = {ffn.block for ffn in ffns if ffn.block != ffn.name}
    return len(blocks) == len(ffns) and all(calls_of(scorer, ffn) == 1 for ffn in ffns)
