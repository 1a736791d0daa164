"""Which tensors of a quantised GGUF file must stay more precise than the rest, for its slots to work."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from calinet_peft.editing.slots import Group
from calinet_peft.editing.values.fact_slots import FACT
from calinet_peft.editing.values.repeaters import REPEATER
from calinet_peft.tuner.layer import CaliNetLayer

_FFN = r"ffn_(gate|up|down)\.weight"


@dataclass(frozen=True)
class Precision:
    """Layers, by their numbers.

    Attributes:
        steep: Their FFNs stay in bf16, which holds keys exactly. A step is the small difference of two large scores,
            which 8 bits would drown.
        repeating: Their FFNs hold only repeaters, whose ramps are wide enough for q8_0.
        below: These stay in q8_0, with the embeddings. Gates read faint signals in what they compute.
    """

    steep: frozenset[int]
    repeating: frozenset[int]
    below: frozenset[int]

    def options(self) -> list[str]:
        """For llama-quantize, in which the first pattern that matches a tensor decides."""
        rules = [(self.steep, _FFN, "bf16"), (self.repeating, _FFN, "q8_0"), (self.below, "", "q8_0")]
        patterns = [rf"blk\.({'|'.join(map(str, sorted(some)))})\.{part}={kind}" for some, part, kind in rules if some]
        embeddings = ["--token-embedding-type", "q8_0"] if self.below else []
        return [*embeddings, *(word for pattern in patterns for word in ("--tensor-type", pattern))]


def precision_of(model: nn.Module, groups: Iterable[Group]) -> Precision:
    """That which a model's adapter needs. One that was shared without its report does not say its slots' kinds."""
    slotted = (name for name, module in model.named_modules() if isinstance(module, CaliNetLayer))
    kinds: dict[int, set[str]] = {_layer(name): set() for name in slotted}
    for group in groups:
        kinds[_layer(group.module)].add(group.kind)
    repeating = frozenset(layer for layer, held in kinds.items() if held == {REPEATER})
    highest = max((layer for layer, held in kinds.items() if FACT in held), default=-1)
    lowest = sorted(layer for layer, held in kinds.items() if not held or "inherited" in held)[:3]
    if len(lowest) == 3 and lowest[0] + 2 == lowest[2]:  # as the key, relay and fact FFNs lie
        highest = max(highest, lowest[2])
    return Precision(frozenset(kinds) - repeating, repeating, frozenset(range(highest + 1)))


def _layer(module: str) -> int:
    """-1 for an FFN outside the numbered layers, which no pattern then matches."""
    return int(next(iter(re.findall(r"\.(\d+)\b", module)), -1))
