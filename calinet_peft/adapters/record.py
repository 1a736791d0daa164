"""The report that goes with an adapter's weights, in its folder or in memory."""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import align_module_device
from peft import PeftModel
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from calinet_peft.editing.activation_cache import raw
from calinet_peft.errors import CaliNetError
from calinet_peft.facts.fact import Fact
from calinet_peft.models.hub import Source
from calinet_peft.models.loading import Loaded, damaged_weights, weights_of
from calinet_peft.storage import ADAPTER_WEIGHTS, REPORT, RESULT_VERSION

_KEPT = "calinet_records"
_ABSENT = f"came without its {REPORT}"


logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Record:
    """A report that describes the weights, or else the `problem`, which continues "The adapter"."""

    report: dict[str, Any] | None = None
    problem: str = _ABSENT
    path: str = REPORT

    @classmethod
    def of(cls, loaded: Loaded) -> "Record":
        """Of a model's only adapter. One from the Hub was loaded from the cache, which may lack the report."""
        if loaded.adapter_source is not None:
            return cls.of_files(loaded.adapter_source)
        model: Any = loaded.adapted
        return cls.of_model(model, next(iter(model.peft_config)))

    @classmethod
    def of_model(cls, model: PeftModel, name: str, saved: Path | None = None) -> "Record":
        """Of the named adapter's slots as they are now, or as the model has `saved` them in a file."""
        kept: _Kept | None = vars(model).get(_KEPT, {}).get(name)
        if kept is None:
            return cls()
        if _state(_slots_of(model, name) if saved is None else _slots_in(saved)) not in kept.states:
            return cls(problem="has changed since it was calibrated")
        if kept.failure is not None:
            raise CaliNetError(kept.failure)
        return cls._parsed(kept.text, kept.path, kept.weights)

    @classmethod
    def of_files(cls, source: Source) -> "Record":
        """From an adapter's folder, or its repository on the Hub."""
        if (path := source.file(REPORT)) is None:
            return cls()
        return cls._parsed(_read(path), str(path), digest(weights_of(source)))

    @classmethod
    def _parsed(cls, text: bytes, path: str, weights: str | None) -> "Record":
        with cls(path=path).reading():
            report = json.loads(text)
            if report["format_version"] > RESULT_VERSION:
                raise CaliNetError(f"{path} has format version {report['format_version']}. Upgrade calinet-peft.")
            if weights is not None and report["settings"].get("weights_sha256", weights) != weights:
                return cls(problem=f"has other weights than its {REPORT} describes")
        return cls(report, path=path)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Name the file if the block finds it malformed."""
        try:
            yield
        except CaliNetError:
            raise
        except (ValueError, KeyError, TypeError, IndexError, AttributeError) as error:
            raise CaliNetError(
                f"{self.path} is damaged ({error!r}). Copy it again, or remove it to go on without the list of the "
                "adapter's facts."
            ) from None


@dataclass(frozen=True)
class _Kept:
    """A report as a model carries it. It is not parsed until it is needed, so a bad one stops no inference.

    Attributes:
        states: Those of the slots that it describes.
        weights: The digest of the file of weights that lay beside it.
        failure: Why it could not be fetched.
    """

    states: frozenset[str]
    text: bytes = b""
    path: str = REPORT
    weights: str | None = None
    failure: str | None = None


def remember(model: PeftModel, report: dict[str, Any]) -> None:
    """Let the model that a run has made be calibrated again, saved and described, as its folder can."""
    text = json.dumps({"format_version": RESULT_VERSION, **report}).encode()
    vars(model)[_KEPT] = {"default": _Kept(_states(_slots_of(model, "default")), text)}


def take_along(model: PeftModel, name: str, model_id: str, subfolder: str | None, **where: Any) -> None:
    """The same for an adapter that peft has just loaded under this name. `where` is for `Source.of`."""
    records, prefix = vars(model).setdefault(_KEPT, {}), f"{subfolder}/" if subfolder else ""
    records.pop(name, None)
    try:
        source = Source.of(model_id, **where)
        if (path := source.file(prefix + REPORT)) and (weights := source.file(prefix + ADAPTER_WEIGHTS)):
            records[name] = _Kept(_states(_slots_in(weights)), _read(path), str(path), digest(weights))
    except CaliNetError as error:
        failure = f"The list of this adapter's facts did not load with it, so it must be loaded again. {error}"
        records[name] = _Kept(_states(_slots_of(model, name)), failure=failure)


def digest(path: Path) -> str:
    """Ties a stored report or card to the file of weights that it describes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise CaliNetError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None


def _slots_in(weights: Path) -> dict[str, Tensor]:
    try:
        return {key: tensor for key, tensor in load(_read(weights)).items() if ".calinet_" in key}
    except SafetensorError as error:
        raise damaged_weights(weights, error) from None


def _slots_of(model: PeftModel, name: str) -> dict[str, Tensor]:
    slots: dict[str, Tensor] = {}
    for path, module in model.named_modules():
        holder, _, last = path.rpartition(".")
        if last == name and holder.rpartition(".")[2].startswith("calinet_"):
            with align_module_device(module):
                slots |= {f"{holder}.{kind}": tensor.detach() for kind, tensor in module.named_parameters()}
    return slots


def _states(slots: Mapping[str, Tensor]) -> frozenset[str]:
    """As they are, and after a cast to float16."""
    return frozenset({_state(slots), _state(slots, torch.float16)})


def _state(slots: Mapping[str, Tensor], cast: torch.dtype = torch.float32) -> str:
    """Changes when the slots are trained further, and survives a cast to bfloat16."""
    found = hashlib.sha256()
    for key in sorted(slots):
        found.update(raw(slots[key].to(cast).bfloat16()))
    return found.hexdigest()


def last_run(loaded: Loaded) -> tuple[dict[str, list[Fact]], bool]:
    """The facts that the adapter's last run withdrew or replaced, and whether it was made to abstain.

    A report that cannot be read stops no measuring.
    """
    if loaded.adapted is None or len(loaded.adapted.peft_config) > 1:
        return {}, False
    try:
        with (record := Record.of(loaded)).reading():
            changes, settings = ((record.report or {}).get(key) or {} for key in ("changes", "settings"))
            gone = {how: [Fact(**row) for row in changes[how]] for how in ("withdrawn", "replaced") if changes}
            return gone, bool(settings.get("abstain"))
    except CaliNetError as error:
        logger.warning("Withdrawn and replaced facts were not checked. %s", error)
        return {}, False
