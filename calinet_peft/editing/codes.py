"""A subject's code, which tells the slots at the blank who has been named.

A key adds a flag and the code to a token of the name. The flag draws the next layer's attention, which carries the
code to the blank, now louder and now fainter. A relay there swaps it for a copy that is always equally loud.
The flag arrives too, and sets off the one slot that steers the blank, whoever has been named.
"""

import base64
import math
from dataclasses import dataclass, fields
from functools import cache
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

SIZE = 64
MOST_SUBJECTS = 2**15
REFIT_STEPS = (256, 1024, 4096, 16_384)
FLAG, OVERRIDE = SIZE, SIZE + 1  # rows of `Code.write`
BLANK_WEIGHT = 5.0  # a change at the blank matters this much more than one elsewhere


@dataclass(frozen=True)
class Code:
    """One model's maps. Readers are keys for raw states: a row of width + 1 for each dimension of a code.

    The last four are stacked in the order of the sampler's forms. A blank that is a token of its own has states that
    vary little, so fainter signals can be read there than in running text.

    Attributes:
        layer: The place of the key FFN among the model's FFNs. The relay FFN and the fact FFN follow it.
        write: From a code, the flag and the override to the key FFN's output, (SIZE + 2, width).
        written: In the relay FFN, reads the code on the token that it was added to, and nowhere else.
        flagged: In the relay FFN, reads 1 at a blank of the first form, if attention has carried a flag there.
        arrived: In the relay FFN, reads the code that has come with it.
        steering: For the relay FFN's output at such a blank (steering.py). It is 0 for running text.
        relay: From a code to the relay FFN's output.
        relayed: In the fact FFN, reads that copy.
    """

    layer: int
    write: Tensor
    written: Tensor
    flagged: Tensor
    arrived: Tensor
    steering: Tensor
    relay: Tensor
    relayed: Tensor

    def to_dict(self) -> dict[str, Any]:
        """For an adapter's report: facts that are added later must use the same maps, on whatever machine."""
        tensors = {field.name: getattr(self, field.name).contiguous() for field in fields(self)[1:]}
        return {"layer": self.layer, "maps": base64.b64encode(safetensors.torch.save(tensors)).decode()}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Code | None":
        maps = safetensors.torch.load(base64.b64decode(stored["maps"]))
        names = [field.name for field in fields(cls)[1:]]
        return cls(stored["layer"], *(maps[name] for name in names)) if set(names) <= set(maps) else None


def code_vector(number: int) -> Tensor:
    """A word of a Delsarte-Goethals code, with a norm of 1.

    The first 64 are orthogonal. The first 4,096 are the Kerdock code, in which no two have a cosine above 1/8, and no
    two at all have one above 1/4. Some are opposites, which no reader takes for each other.
    """
    traces, ends = _traces(), torch.arange(2)[:, None]
    linear, end, kerdock, sign, cubic = number & 31, number >> 5 & 1, number >> 6 & 31, number >> 11 & 1, number >> 12
    products = _products()
    cubes = products[products.diag(), torch.arange(32)]
    fifths = products[products.diag(), cubes]
    scaled = products[kerdock]
    bits = traces[products[linear] ^ cubes[scaled] ^ fifths[scaled] ^ products[cubic, cubes]] + sign
    return (1 - 2 * ((bits + ends * (traces[scaled] + end)) % 2)).flatten() / SIZE**0.5


def crowding(number: int) -> float:
    """0 for a subject whose code is one of the orthogonal ones, and then rising with the logarithm of its number."""
    return math.log(max(1, number / SIZE))


def outgrown(before: int, now: int) -> bool:
    """Whether readers that were made among codes up to one number are too bold among those up to another.

    That is so at each fourfold step, so an adapter that grows by degrees is seldom fitted again.
    """
    return any(before < step <= now for step in REFIT_STEPS)


@cache
def _products() -> Tensor:
    """The multiplication table of the field with 32 elements."""
    shifted, table = torch.arange(32), torch.zeros(32, 32, dtype=torch.long)
    for bit in range(5):
        table ^= (torch.arange(32) >> bit & 1).outer(shifted)
        shifted = shifted << 1 ^ (shifted >> 4) * 0b100101
    return table


@cache
def _traces() -> Tensor:
    """Of each element of that field."""
    return (torch.arange(32) ^ torch.arange(32) >> 3) & 1


def erasers(change: Tensor, firing: Tensor, weights: Tensor) -> Tensor:
    """The vectors, (..., steps, width), that best explain a change, (..., n, width), by a firing, (..., n, steps)."""
    weighted = (firing * weights[..., None]).mT
    ridge = 0.01 * torch.eye(firing.shape[-1], device=firing.device)
    return torch.linalg.solve(weighted @ firing + ridge, weighted @ change)
