"""The options that take one of a few words. The commands and the functions share them, without importing torch."""

from typing import Literal, get_args

from calinet_peft.errors import CaliNetError

Contrast = Literal["relation", "object"]
Quantization = Literal["q8_0", "q6_k", "q5_k_m", "q4_k_m"]
RecipeName = Literal["auto", "paper"]
Selection = Literal["failing", "cka"]
Stack = Literal["encoder", "decoder"]


def check_choice(name: str, value: str, choices: object) -> None:
    """`choices` is one of the types above."""
    if value not in get_args(choices):
        raise CaliNetError(f"`{name}` is {value!r}. Give {' or '.join(map(repr, get_args(choices)))}.")
