"""A subject's code, which tells the slots at the blank who has been named.

A key adds a flag and the code to the name's last token. The flag draws the next layer's attention, which carries the
code to the blank, now louder and now fainter. A relay there swaps it for a copy that is always equally loud.
"""

import base64
from dataclasses import dataclass, fields
from functools import cache
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

SIZE = 32
MOST_SUBJECTS = SIZE**3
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
        arrived: In the relay FFN, reads it at a blank, to which attention has carried it.
        steering: What every relay adds beside its code (steering.py).
        relay: From a code to the relay FFN's output.
        relayed: In the fact FFN, reads that copy.
    """

    layer: int
    write: Tensor
    written: Tensor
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


def overlaps(number: int) -> bool:
    """Whether this code is past the orthogonal ones, and so a little like many others."""
    return number >= SIZE


def code_vector(number: int) -> Tensor:
    """A word of the dual of a BCH code, with a norm of 1.

    The first 32 are orthogonal. No two of the first 1,024 have a cosine beyond ±0.25, and no two at all beyond ±0.5.
    """
    bits = torch.tensor([number >> bit & 1 for bit in range(15)])
    return (1 - 2 * (bits @ _generator_matrix() % 2)) / SIZE**0.5


@cache
def _generator_matrix() -> Tensor:
    """The bits of x, x³ and x⁵, for each x of the field with 32 elements."""
    powers = [1]
    for _ in range(SIZE - 2):
        powers.append(powers[-1] << 1 ^ (0b100101 if powers[-1] & 0b10000 else 0))
    return torch.tensor(
        [[0, *(powers[n * i % 31] >> bit & 1 for i in range(31))] for n in (1, 3, 5) for bit in range(5)]
    )


def erasers(change: Tensor, firing: Tensor, weights: Tensor) -> Tensor:
    """The vectors, (..., steps, width), that best explain a change, (..., n, width), by a firing, (..., n, steps)."""
    weighted = (firing * weights[..., None]).mT
    ridge = 0.01 * torch.eye(firing.shape[-1], device=firing.device)
    return torch.linalg.solve(weighted @ firing + ridge, weighted @ change)
