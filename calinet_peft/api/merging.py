"""`merge`: an adapter and its base as one plain model, verified before it is put in place."""

import gc
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calinet_peft.api.base_files import carry_files
from calinet_peft.api.earlier import Earlier, held_by, twin_tuner
from calinet_peft.api.environment import environment_of
from calinet_peft.api.model_folder import ModelFolder
from calinet_peft.errors import CaliNetError
from calinet_peft.evaluation.agreement import Reference
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.rows import listed
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.hardware import AS_STORED, quick_half
from calinet_peft.loading import Loaded, is_name, load
from calinet_peft.progress import showing_progress
from calinet_peft.report.merged import Merge
from calinet_peft.report.text import counted
from calinet_peft.scoring import make_scorer
from calinet_peft.storage import REPORT, PathLike
from calinet_peft.tuner.config import CaliNetConfig
from calinet_peft.tuner.identity import commit_of

TOLERANCES = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1}

logger = logging.getLogger(__name__)


def merge(
    adapter: Any,
    output: PathLike,
    *,
    overwrite: bool = False,
    tokenizer: Any = None,
    device: str | None = None,
    dtype: str | None = None,
    progress: bool = True,
) -> Merge:
    """Save an adapter and its base as one model, with the base's other files, that loads without this package.

    The saved model is loaded back, and compared with the adapter on the adapter's facts and on ordinary text. Only
    if their logits agree does the folder appear.

    Args:
        adapter: An adapter's folder or Hub name, or a PeftModel, whose active adapters are merged. It stays as it is.
        output: The folder to make.
        overwrite: Write into `output` even if it has files, and replace an earlier merge there.
        dtype: "float32", "bfloat16" or "float16": that of the merged model, for a named adapter. Without it, the
            model keeps its checkpoint's dtype, and a merge that loses a fact to rounding is refused.

    The other arguments are those of `assess`.
    """
    destination = ModelFolder("merge", output, overwrite)
    with destination.staged() as folder, showing_progress(progress):
        draft = _write(adapter, tokenizer, device, dtype, destination, folder)
        gc.collect()  # modules refer to one another, so only this frees the first copy of the weights
        parameters, error, lost = _verify(draft, folder)
        gc.collect()  # the second may map the files that are about to move
        if lost and dtype is None:
            raise CaliNetError(
                f"Rounding in {draft.settings['dtype']} would lose {_named(lost)}, so nothing was saved. Keep the "
                "adapter attached, or merge its folder with a --dtype: float32 rounds least, and with that option "
                "lost facts are only listed."
            )

    if lost:
        logger.warning("Rounding lost %s in the merge. The result lists them.", counted(len(lost), "fact"))
    return Merge(
        model_name=draft.name,
        folder=str(output),
        base_parameters=draft.base_parameters,
        parameters=parameters,
        error=error,
        tolerance=TOLERANCES[draft.settings["dtype"]],
        prompts=draft.reference.prompts,
        facts_said=len(draft.reference.said) if draft.reference.asked else None,
        lost=[fact.to_dict() for fact in lost],
        settings=draft.settings,
        notes=draft.notes,
    )


@dataclass(frozen=True)
class _Draft:
    """What is kept of an adapter once its merged model has been written. Nothing here refers to a model."""

    name: str
    device: str
    base_parameters: int
    reference: Reference
    settings: dict[str, Any]
    notes: list[str]


def _write(
    adapter: Any, tokenizer: Any, device: str | None, dtype: str | None, destination: ModelFolder, folder: Path
) -> _Draft:
    loaded = load(adapter, tokenizer, device, dtype or (AS_STORED if is_name(adapter) else None))
    devices = {str(parameter.device) for parameter in loaded.base.parameters()}
    if "meta" in devices or getattr(loaded.base, "is_quantized", False):
        raise CaliNetError(
            f"{loaded.name} is quantised or partly offloaded. Load it plain and whole, with --device cpu if need be."
        )
    earlier, settings = _record(loaded), environment_of(loaded)
    if destination.holds(loaded.name):
        raise CaliNetError(
            f"{destination.path} is the adapter's base model, which it still needs. Choose another folder."
        )
    if settings["dtype"] not in TOLERANCES:
        raise CaliNetError(f"{loaded.name} is in {settings['dtype']}. Give a model in {', '.join(TOLERANCES)}.")

    with loaded.at_rest():
        scorer = make_scorer(loaded.base, loaded.tokenizer)
        book = Phrasebook(earlier.templates, scorer.supports, earlier.facts)
        with quick_half(loaded.base):
            reference = Reference.record(scorer, earlier.facts, book)
        base_parameters = _base_parameters(loaded)
        # A model that was loaded here is widened in place, so that each FFN's old weights go as its new ones come.
        tuner = loaded.adapted.base_model if is_name(adapter) and loaded.adapted else twin_tuner(loaded.adapted)
        destination.fill(folder, tuner.merge_and_unload(), loaded.tokenizer)
    given = None if tokenizer is None else loaded.tokenizer.name_or_path
    notes = carry_files(loaded.base.name_or_path, commit_of(loaded.base), folder, given)
    notes += _notes(earlier, reference, settings["dtype"])
    place = "auto" if len(devices) > 1 else min(devices)
    return _Draft(loaded.name, place, base_parameters, reference, settings, notes)


def _verify(draft: _Draft, folder: Path) -> tuple[int, float, list[Fact]]:
    """The saved model's size, how far its logits are from the adapter's, and the facts that it has lost."""
    dtype = draft.settings["dtype"]
    saved = load(folder, device=draft.device, dtype=dtype)
    scorer = make_scorer(saved.base, saved.tokenizer)
    with quick_half(saved.base):
        error, lost = draft.reference.error(scorer), draft.reference.lost(scorer)
    if error > TOLERANCES[dtype]:
        remedy = "Keep the adapter attached" if dtype == "float32" else "Merge with --dtype float32"
        raise CaliNetError(
            f"The merged model's logits differ from the adapter's by {error:.1e}, and the limit in {dtype} is "
            f"{TOLERANCES[dtype]:.0e}, so nothing was saved. {remedy}."
        )
    return saved.base.num_parameters(), error, lost


def _record(loaded: Loaded) -> Earlier:
    """What the adapter lists. One of another method is refused."""
    configs = [] if loaded.adapted is None else list(loaded.adapted.peft_config.values())
    if not configs or not all(isinstance(config, CaliNetConfig) for config in configs):
        raise CaliNetError(
            f"{loaded.adapter_name or loaded.name} is not a CaliNet adapter, or has adapters of other methods too. "
            "Give the folder that `calibrate` made, or its PeftModel."
        )
    return held_by(loaded)


def _base_parameters(loaded: Loaded) -> int:
    twin = twin_tuner(loaded.adapted)
    twin.unmerge_adapter()
    return twin.unload().num_parameters()


def _notes(earlier: Earlier, reference: Reference, dtype: str) -> list[str]:
    if not earlier.facts:
        return [f"No {REPORT} lists the facts of these slots, so only ordinary text was compared."]
    said = set(reference.said)
    if dtype != "float32" and (unsaid := [fact for fact in earlier.said if fact not in said]):
        return [
            f"In {dtype} even the attached adapter does not say {_named(unsaid)} that {REPORT} lists as right. "
            "--dtype float32 may keep them."
        ]
    return []


def _named(facts: Sequence[Fact]) -> str:
    return f"{counted(len(facts), 'fact')} ({listed(list(map(str, facts)))})"
