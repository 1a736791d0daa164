"""The models to probe: their labels, and which of them are checkpoints of one run."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from calinet_peft.errors import CaliNetError
from calinet_peft.storage import ADAPTER_CONFIG

logger = logging.getLogger(__name__)

_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_STEP = re.compile(r"(?<![a-z])(?:step|checkpoint)[-_]?(\d+)(k?)(?![a-z\d])", re.IGNORECASE)


@dataclass(frozen=True)
class ProbedModel:
    """A model as `load` takes it.

    Attributes:
        series: The run that it is a checkpoint of, and `step` its place there if its name gives one.
        tokenizer: The run's folder, if only that has a tokenizer.
    """

    label: str
    model: Any
    series: str | None = None
    step: int | None = None
    tokenizer: str | None = None

    @property
    def is_named(self) -> bool:
        return isinstance(self.model, str)


def list_models(models: Any) -> list[ProbedModel]:
    """One model, a list or a dict of them. A folder of checkpoints stands for them all, in the order of their steps."""
    if isinstance(models, Mapping):
        given = [(str(label), model) for label, model in models.items()]
    else:
        given = [(_label(model), model) for model in (models if isinstance(models, list | tuple) else [models])]
    if not given:
        raise CaliNetError("No model was given. Give a Hub name, a folder or a transformers model.")
    probed_models = [probed for label, model in given for probed in _models_at(label, model)]
    taken: Counter[str] = Counter()
    for i, probed in enumerate(probed_models):
        taken[probed.label] += 1
        if taken[probed.label] > 1:
            probed_models[i] = replace(probed, label=f"{probed.label} ({taken[probed.label]})")
    return probed_models


def _label(model: Any) -> str:
    if isinstance(model, str | os.PathLike):
        return os.fspath(model)
    name = getattr(model, "name_or_path", "") or type(getattr(model, "get_base_model", lambda: model)()).__name__
    return f"{name} + adapter" if hasattr(model, "get_base_model") else name


def _models_at(label: str, model: Any) -> Iterator[ProbedModel]:
    if not isinstance(model, str | os.PathLike):
        yield ProbedModel(label, model)
        return
    name = os.fspath(model)
    folder = Path(os.path.expanduser(name))
    if not os.path.isdir(folder):
        repo, _, revision = name.partition("@")
        yield ProbedModel(label, name, repo if revision else None, _step(revision))
    elif _CHECKPOINT.fullmatch(folder.name):
        yield _checkpoint(label, folder, str(Path(name).parent))
    elif any((folder / file).is_file() for file in ("config.json", ADAPTER_CONFIG)):
        if _checkpoints(folder):
            logger.warning(
                "%s holds a model, which is probed alone. For the series, give its checkpoint-* folders.", name
            )
        yield ProbedModel(label, name)
    elif saved := _checkpoints(folder):
        series = label.rstrip("/") or label
        for path in saved:
            yield _checkpoint(f"{series}/{path.name}", path, series)
    else:
        yield ProbedModel(label, name)  # which loading refuses, with its reasons


def _checkpoints(folder: Path) -> list[Path]:
    saved = [path for path in folder.glob("checkpoint-*") if _CHECKPOINT.fullmatch(path.name) and path.is_dir()]
    return sorted(saved, key=lambda path: _step(path.name) or 0)


def _checkpoint(label: str, folder: Path, series: str) -> ProbedModel:
    own, shared = ((place / "tokenizer_config.json").is_file() for place in (folder, folder.parent))
    return ProbedModel(
        label, str(folder), series, _step(folder.name), str(folder.parent) if shared and not own else None
    )


def _step(name: str) -> int | None:
    """The 20,000 of "checkpoint-20000", "step20000" or "step_20k"."""
    found = _STEP.search(name)
    return int(found[1]) * (1000 if found[2] else 1) if found else None
