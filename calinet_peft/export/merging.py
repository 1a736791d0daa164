"""Save an adapter and its base as one plain model, which is verified before it is put in place."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from calinet_peft.adapters.previous import PreviousAdapter, held_by
from calinet_peft.errors import CaliNetError, counted, listed
from calinet_peft.evaluation.agreement import Reference
from calinet_peft.export.base_files import BASE_CARD, LICENCES, carry_files, is_among
from calinet_peft.export.gguf_file import GgufFile, is_gguf
from calinet_peft.export.llama_cpp import TYPES, LlamaCpp
from calinet_peft.export.model_folder import ModelFolder
from calinet_peft.export.modelfile import instructions, modelfile
from calinet_peft.export.precision import Precision, precision_of
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.models.environment import environment_of
from calinet_peft.models.loading import Loaded, is_name, load, twin_tuner
from calinet_peft.report.merged import Merge
from calinet_peft.runtime.hardware import AS_STORED
from calinet_peft.runtime.products import quick_half
from calinet_peft.runtime.progress import progress_bar
from calinet_peft.scoring import make_scorer
from calinet_peft.scoring.base import Scorer
from calinet_peft.scoring.causal import CausalScorer
from calinet_peft.storage import ADAPTER_CONFIG, CARD, REPORT, PathLike
from calinet_peft.tuner.config import CaliNetConfig
from calinet_peft.tuner.exactness import refusal
from calinet_peft.tuner.identity import commit_of

# A step is the small difference of two large scores, so even in float32 the order of a sum can move logits by 1e-3.
TOLERANCES = {"float32": 1e-2, "float16": 2e-2, "bfloat16": 1e-1}
HALF_OUTLIERS = 0.1  # where a slot is about to fire, rounding tips it either way, so these positions do not count
QUANTISE_AFTER = "Quantise the merged model afterwards, as -o FILE.gguf with --quantize does."

T = TypeVar("T")


@dataclass(frozen=True)
class MergeJob:
    """The arguments of `merge`."""

    adapter: Any
    tokenizer: Any
    device: str | None
    dtype: str | None
    quantize: str | None
    output: PathLike


@dataclass(frozen=True)
class _Draft:
    """What is kept of an adapter once its merged model has been written. Nothing here refers to a model."""

    name: str
    device: str
    base_parameters: int
    reference: Reference
    settings: dict[str, Any]
    notes: list[str]
    precision: Precision
    dtype: str  # of the folder. That in `settings` is the result's


def merge_into_folder(job: MergeJob, overwrite: bool) -> Merge:
    destination = ModelFolder("merge", job.output, overwrite)
    with destination.staged() as folder:
        draft = _write(job, destination, folder)
        parameters, error, lost = _verify(draft, folder, draft.reference.lost)
        return _result(job, draft, parameters, error, lost)


def merge_into_gguf(job: MergeJob, overwrite: bool) -> Merge:
    destination, programs = GgufFile(job.output, overwrite), LlamaCpp.find(job.quantize is not None)
    with destination.staged() as (file, instructions_file), progress_bar("Making the GGUF file", 3) as bar:
        (folder := file.with_name("merged")).mkdir()
        draft = _write(job, ModelFolder("merge", folder, overwrite), folder)
        parameters, error, (chats, thinks, lines) = _verify(
            draft, folder, lambda s: (s.chats, s.thinks, instructions(s))
        )
        licences = (each for each in sorted(folder.iterdir()) if each.is_file() and is_among(each.name, LICENCES))
        texts = [each.read_text("utf-8", "replace") for each in licences if each.suffix != ".pdf"]
        instructions_file.write_text(modelfile(destination.target.name, lines, texts), "utf-8")
        if (folder / BASE_CARD).exists():  # the converter reads the name of the licence there
            (folder / BASE_CARD).rename(folder / CARD)
        bar.update()

        whole = file if job.quantize is None else file.with_name("whole.gguf")
        programs.convert(folder, whole, draft.settings["dtype"], destination.target.stem)
        shutil.rmtree(folder)
        bar.update()
        if job.quantize is not None:
            programs.quantise(whole, file, job.quantize, draft.precision.options())
        bar.update()
        with programs.serving(file, chats, thinks) as server:
            result = _result(job, draft, parameters, error, draft.reference.lost(server))
    return replace(
        result, gguf_type=job.quantize or TYPES[draft.settings["dtype"]], modelfile=str(destination.modelfile)
    )


def _write(job: MergeJob, destination: ModelFolder, folder: Path) -> _Draft:
    is_own = is_name(job.adapter)
    loaded = load(job.adapter, job.tokenizer, job.device, job.dtype or (AS_STORED if is_own else None))
    devices = {str(parameter.device) for parameter in loaded.base.parameters()}
    if getattr(loaded.base, "is_quantized", False):
        raise CaliNetError(
            f"{loaded.name} is quantised, and slots cannot be merged into such weights. Give the folder of the "
            f"adapter, with an unquantised checkpoint as base_model_name_or_path in its {ADAPTER_CONFIG}. "
            f"{QUANTISE_AFTER}"
        )
    if "meta" in devices:
        raise CaliNetError(f"{loaded.name} is partly offloaded. Load it whole, with --device cpu if need be.")
    previous, settings = _record(loaded), environment_of(loaded)
    if destination.holds(loaded.name):
        raise CaliNetError(f"{job.output} is the adapter's base model, which it still needs. Choose another folder.")
    if settings["dtype"] not in TOLERANCES:
        raise CaliNetError(f"{loaded.name} is in {settings['dtype']}. Give a model in {', '.join(TOLERANCES)}.")

    precision = precision_of(loaded.base, previous.groups)
    dtype = settings["dtype"]
    if is_own and is_gguf(job.output) and dtype == "float16":  # a key's score may overflow here, and not in llama.cpp
        if not all(weight.half().isfinite().all() for weight in loaded.base.parameters()):
            raise refusal("its slots overflow float16", "Merge in float32 or bfloat16.")
        loaded.base.float()
        dtype = "float32"
    with loaded.at_rest():
        scorer = make_scorer(loaded.base, loaded.tokenizer)
        if is_gguf(job.output) and not isinstance(scorer, CausalScorer):
            raise CaliNetError(f"Only causal models go to GGUF, and {loaded.name} is none. Merge it into a folder.")
        book = Phrasebook(previous.templates, scorer.supports, previous.facts)
        with quick_half(loaded.base):
            reference = Reference.record(scorer, previous.facts, book)
        base_parameters, adapted = _base_parameters(loaded), loaded.adapted
        # A model that was loaded here is widened in place, so that each FFN's old weights go as its new ones come.
        tuner = adapted.base_model if is_own and adapted else twin_tuner(adapted)
        destination.fill(folder, tuner.merge_and_unload(), loaded.tokenizer)
    given = None if job.tokenizer is None else loaded.tokenizer.name_or_path
    notes = carry_files(loaded.base.name_or_path, commit_of(loaded.base), folder, given)
    notes += _notes(previous, reference, settings["dtype"])
    place = "auto" if len(devices) > 1 else min(devices)
    return _Draft(loaded.name, place, base_parameters, reference, settings, notes, precision, dtype)


def _verify(draft: _Draft, folder: Path, read: Callable[[Scorer], T]) -> tuple[int, float, T]:
    """The saved model's size, how far its logits are from the adapter's, and what else is to be `read` from it."""
    dtype = draft.dtype
    saved = load(folder, device=draft.device, dtype=dtype)
    scorer = make_scorer(saved.base, saved.tokenizer)
    with quick_half(saved.base):
        if (error := draft.reference.error(scorer, HALF_OUTLIERS * (dtype != "float32"))) > TOLERANCES[dtype]:
            remedy = "Keep the adapter attached" if dtype == "float32" else "Merge with --dtype float32"
            raise CaliNetError(
                f"The merged model's logits differ from the adapter's by {error:.1e}, and the limit in {dtype} is "
                f"{TOLERANCES[dtype]:.0e}, so nothing was saved. {remedy}."
            )
        return saved.base.num_parameters(), error, read(scorer)


def _result(job: MergeJob, draft: _Draft, parameters: int, error: float, lost: Sequence[Fact]) -> Merge:
    """Facts may be lost only to a precision that the user chose."""
    if lost and job.dtype is None and job.quantize is None:
        raise CaliNetError(
            f"Rounding in {draft.settings['dtype']} would lose {_named(lost)}, so nothing was saved. Keep the adapter "
            "attached, or merge its folder with a --dtype: float32 rounds least, and with that option lost facts are "
            "only listed."
        )
    return Merge(
        model_name=draft.name,
        folder=str(job.output),
        base_parameters=draft.base_parameters,
        parameters=parameters,
        error=error,
        tolerance=TOLERANCES[draft.dtype],
        prompts=draft.reference.prompts,
        facts_said=len(draft.reference.said) if draft.reference.asked else None,
        lost=[fact.to_dict() for fact in lost],
        settings=draft.settings,
        notes=draft.notes,
    )


def _record(loaded: Loaded) -> PreviousAdapter:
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


def _notes(previous: PreviousAdapter, reference: Reference, dtype: str) -> list[str]:
    if not previous.facts:
        return [f"No {REPORT} lists the facts of these slots, so only ordinary text was compared."]
    said = set(reference.said)
    if (unsaid := [fact for fact in previous.said if fact not in said]) and previous.quantisation:
        return [
            f"The adapter was trained on a base in {previous.quantisation}. On the unquantised base it does not say "
            f"{_named(unsaid)} that {REPORT} lists as right. Calibrate those on the unquantised base, and merge again."
        ]
    if unsaid and dtype != "float32":
        return [
            f"In {dtype} even the attached adapter does not say {_named(unsaid)} that {REPORT} lists as right. "
            "--dtype float32 may keep them."
        ]
    return []


def _named(facts: Sequence[Fact]) -> str:
    return f"{counted(len(facts), 'fact')} ({listed(list(map(str, facts)))})"
