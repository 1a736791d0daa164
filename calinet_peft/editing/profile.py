"""All that editing needs to know of one model. It holds no facts, and is computed once and cached."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from calinet_peft.editing.activations import Places, calls_of, read_states
from calinet_peft.editing.background import Background, Blanks, Tokens, best_layer, candidate_layers, survey
from calinet_peft.editing.cache import Cache
from calinet_peft.editing.code_training import train_code
from calinet_peft.editing.codes import Code
from calinet_peft.editing.config import EditingConfig
from calinet_peft.editing.data import Sampler
from calinet_peft.editing.hop import carries
from calinet_peft.editing.requests import digest
from calinet_peft.editing.steering import steered, train_steering
from calinet_peft.editing.vetoes import Veto
from calinet_peft.editing.whitening import Whitening
from calinet_peft.runtime.processes import by_main
from calinet_peft.scoring.base import Example, Scorer
from calinet_peft.tuner.ffn import FFN

_PARTS = (Background, Blanks, Tokens, Veto, Whitening)


@dataclass(frozen=True)
class Profile:
    """`ffns` are the key FFN, the relay FFN and the fact FFN."""

    sampler: Sampler
    config: EditingConfig
    ffns: Sequence[FFN]
    background: Background
    code: Code

    def read_blanks(self, examples: Sequence[Example], places: Places, forms: Sequence[str]) -> Tensor:
        """The fact FFN's input at these positions, when the blanks of examples of these forms are steered."""
        vectors = steered(self.background.steering, examples, list(map(self.sampler.forms.index, forms)))
        return read_states(self.sampler.scorer, self.ffns[2:], examples, places, added=(self.ffns[1], vectors))[0]


def steering_name(of: Background | Code) -> str:
    """A cached entry is of use only with the same layers and the same steering."""
    return digest(of.layer, of.steering.tolist())


def profile_of(
    sampler: Sampler, ffns: Sequence[FFN], config: EditingConfig, cache: Cache, code: Code | None
) -> Profile | None:
    """None for a model that has too few layers of its own. An adapter that is added to brings its `code`."""
    layers = candidate_layers(ffns)
    if not layers or not _are_separate(sampler.scorer, ffns[layers.start : layers.stop + 2]):
        return None
    name: tuple[object, ...] = ("background", config)
    background = cache.read(name, _PARTS)
    if code is not None and (background is None or steering_name(background) != steering_name(code)):
        background = cache.read(name := (*name, steering_name(code)), _PARTS)
    if background is None:
        if not (usable := [layer for layer in layers if code or carries(sampler, ffns[layer], ffns[layer + 1])]):
            return None
        chosen = code.layer if code else best_layer(sampler, ffns, usable, config)
        three = ffns[(layer := by_main(lambda: chosen)) : layer + 3]
        steering = code.steering if code else by_main(lambda: train_steering(sampler, three[1:], config))
        found = survey(sampler, three, layer, steering, config)
        cache.write(name, background := by_main(lambda: found), _PARTS)

    three, name = ffns[background.layer : background.layer + 3], ("code", config, steering_name(background))
    if code is None and (code := cache.read(name, [Code])) is None:
        cache.write(name, code := by_main(lambda: train_code(sampler, three, background, config)), [Code])
    return Profile(sampler, config, three, background, code)


def is_profiled(config: EditingConfig, cache: Cache) -> bool:
    """Whether an earlier run has read the model's background."""
    return cache.has(("background", config))


def _are_separate(scorer: Scorer, ffns: Sequence[FFN]) -> bool:
    """Whether each has a layer to itself, which runs once."""
    blocks = {ffn.block for ffn in ffns if ffn.block != ffn.name}
    return len(blocks) == len(ffns) and all(calls_of(scorer, ffn) == 1 for ffn in ffns)
