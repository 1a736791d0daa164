"""The adapter's configuration, which is also the header of its stored format."""

import os
import re
from dataclasses import dataclass
from enum import Enum
from typing import Any

from peft import PeftConfig
from transformers.activations import ACT2CLS

from calinet_peft.errors import CaliNetError
from calinet_peft.tuner.visibility import check_destination

FORMAT_VERSION = 3
_RECORDS_BASE_SINCE = 3


class CaliNetType(str, Enum):  # noqa: UP042  (peft reads the name out of str(), which StrEnum changes)
    """Stands in for a member of `peft.PeftType`, which cannot be extended."""

    CALINET = "CALINET"


@dataclass
class CaliNetConfig(PeftConfig):
    """Key-value slots beside frozen FFNs: FFN'(h) = FFN(h) + activation(h Kᵀ) V.

    Args:
        num_slots: Slots beside each chosen FFN.
        layers: Which layers of `stack`, counted from 0, or from the end when negative. The last by default.
        stack: "encoder" or "decoder" (the default) in a seq2seq model. Other models have only one.
        target_modules: Choose FFNs by module name in place of `stack` and `layers`: a list of name endings, or
            one regular expression. An FFN answers to its own name and to those of its projections.
        activation: A name from `transformers.activations`, such as the paper's "gelu". By default the slots
            use their FFN's own, which makes them extra neurons of that FFN.
        dropout: The share of slots switched off at each training step.
        modules_to_save: Other modules to train and save whole, as in every PEFT method.
        format_version: The version of the stored format. Leave it alone.
        slot_pattern: Other numbers of slots for some of the chosen FFNs, by the endings of their names.
        ffn_layout: For a family that is not recognised, the names of an FFN's parts within their parent module.
        base_fingerprint: Identifies the base model's weights. Saving fills it in, and loading compares it.
        check_base: False lets a saved adapter load onto other weights, such as a fine-tuned base.
    """

    num_slots: int = 64
    layers: int | list[int] | None = None
    stack: str | None = None
    target_modules: str | list[str] | None = None
    activation: str | None = None
    dropout: float = 0.0
    modules_to_save: list[str] | None = None
    format_version: int = FORMAT_VERSION
    slot_pattern: dict[str, int] | None = None
    ffn_layout: dict[str, str] | None = None
    base_fingerprint: dict[str, int] | None = None
    check_base: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.peft_type = CaliNetType.CALINET
        if self.format_version not in range(1, FORMAT_VERSION + 1):
            raise CaliNetError(
                f"This adapter has format version {self.format_version!r}, and this release reads up to version "
                f"{FORMAT_VERSION}. Upgrade calinet-peft."
            )
        if isinstance(self.layers, tuple | range):
            self.layers = list(self.layers)
        if isinstance(self.target_modules, tuple | set):
            self.target_modules = sorted(self.target_modules)

        layers = self.layers if isinstance(self.layers, list) else [self.layers or 0]
        self._require("num_slots", type(self.num_slots) is int and self.num_slots > 0, "a positive whole number")
        self._require("slot_pattern", _counts(self.slot_pattern, 1), "a dict from FFN names to positive whole numbers")
        self._require("base_fingerprint", _counts(self.base_fingerprint, 0), "what was saved, or None")
        self._require("check_base", type(self.check_base) is bool, "True or False")
        self._require("layers", bool(layers) and all(type(n) is int for n in layers), "one or more whole numbers")
        self._require("stack", self.stack in (None, "encoder", "decoder"), "'encoder' or 'decoder'")
        self._require("dropout", isinstance(self.dropout, int | float) and 0 <= self.dropout < 1, "from 0 to below 1")
        self._require("target_modules", self.target_modules not in ("", []), "at least one name")
        if isinstance(self.target_modules, str):
            self._require("target_modules", _compiles(self.target_modules), "a valid regular expression, or a list")
        fixed_activations = sorted(set(ACT2CLS) - {"prelu", "xielu"})  # those two have weights of their own
        self._require("activation", self.activation in (None, *fixed_activations), ", ".join(fixed_activations))
        if self.target_modules is not None and (self.layers is not None or self.stack is not None):
            raise CaliNetError("Choose FFNs by `target_modules` or by `stack` and `layers`, not by both.")

    @classmethod
    def from_pretrained(cls, *args: Any, check_base: bool | None = None, **kwargs: Any) -> "CaliNetConfig":
        """Read a saved config. `check_base` replaces the saved one, and `PeftModel.from_pretrained` passes it on."""
        config = super().from_pretrained(*args, **kwargs)
        if check_base is not None:
            config.check_base = bool(check_base)
        return config

    def save_pretrained(self, save_directory: str, **kwargs: Any) -> None:
        """As in peft. Whatever holds the slots saves their config before it uploads, so the upload is checked here."""
        super().save_pretrained(save_directory, **kwargs)  # first, since peft has already written the weights
        check_destination()

    @property
    def lacks_base(self) -> bool:
        """Whether saving should record the base. An adapter of an older format cannot know which it was made for."""
        return self.base_fingerprint is None and self.format_version >= _RECORDS_BASE_SINCE

    def note_base(self, fingerprint: dict[str, int] | None, commit: str | None) -> None:
        """Record the base for the file alone, so that this config can still serve other models."""
        self._noted = {"base_fingerprint": fingerprint, "revision": self.revision or commit}
        if (name := self.base_model_name_or_path) and os.path.isdir(name):  # elsewhere, a/b would pass for a Hub name
            self._noted["base_model_name_or_path"] = os.path.abspath(name)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | getattr(self, "_noted", {})

    def _require(self, name: str, valid: bool, expected: str) -> None:
        if not valid:
            value: Any = getattr(self, name)
            raise CaliNetError(f"`{name}` is {value!r}. Give {expected}.")


def _counts(value: object, least: int) -> bool:
    return value is None or (isinstance(value, dict) and all(type(n) is int and n >= least for n in value.values()))


def _compiles(pattern: str) -> bool:
    try:
        re.compile(pattern)
    except re.error:
        return False
    return True
