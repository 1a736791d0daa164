"""`merge`: an adapter and its base as one plain transformers checkpoint, verified before it is put in place."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch

from calinet_peft.api.earlier import Earlier, held_by, twin_tuner
from calinet_peft.api.environment import environment_of
from calinet_peft.api.model_folder import ModelFolder
from calinet_peft.errors import CaliNetError
from calinet_peft.facts.corpus import paragraphs
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.rows import listed
from calinet_peft.facts.template import Prompt
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.loading import Loaded, load
from calinet_peft.progress import showing_progress
from calinet_peft.report.merged import Merge
from calinet_peft.report.text import counted
from calinet_peft.scoring import make_scorer
from calinet_peft.scoring.base import Example, Scorer
from calinet_peft.storage import REPORT, PathLike
from calinet_peft.tuner.config import CaliNetConfig

TOLERANCES = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1}
_ORDINARY_TEXTS, _WORDS = 16, 12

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
    """Save an adapter and its base as one model, with its tokenizer, that transformers loads without this package.

    The saved model is loaded back, and compared with the adapter on the adapter's facts and on ordinary text. Only
    if their logits agree does the folder appear.

    Args:
        adapter: An adapter's folder or Hub name, or a PeftModel, whose active adapters are merged. It stays as it is.
        output: The folder to make.
        overwrite: Write into `output` even if it has files, and replace an earlier merge there.
        dtype: "float32", "bfloat16" or "float16": that of the merged model, for a named adapter. Without it, a
            merge that loses a fact to rounding is refused.

    The other arguments are those of `assess`.
    """
    destination = ModelFolder("merge", output, overwrite)
    with destination.staged() as folder, showing_progress(progress), ExitStack() as resting:
        loaded = load(adapter, tokenizer, device, dtype)
        devices = {str(parameter.device) for parameter in loaded.base.parameters()}
        if "meta" in devices or getattr(loaded.base, "is_quantized", False):
            raise CaliNetError(
                f"{loaded.name} is quantised or partly offloaded. Load it plain and whole, with --device cpu if need "
                "be."
            )
        earlier, settings = _record(loaded), environment_of(loaded)
        if destination.holds(loaded.name):
            raise CaliNetError(f"{output} is the adapter's base model, which it still needs. Choose another folder.")
        if (tolerance := TOLERANCES.get(settings["dtype"])) is None:
            raise CaliNetError(f"{loaded.name} is in {settings['dtype']}. Give a model in {', '.join(TOLERANCES)}.")

        resting.enter_context(loaded.at_rest())
        scorer = make_scorer(loaded.base, loaded.tokenizer)
        questions = _questions(scorer, earlier)
        examples = [*questions.values(), *_ordinary_text(scorer)]
        destination.fill(folder, twin_tuner(loaded.adapted).merge_and_unload(), loaded.tokenizer)
        saved = load(folder, device="auto" if len(devices) > 1 else min(devices), dtype=settings["dtype"])
        error, said, still_said = _compare(scorer, make_scorer(saved.base, saved.tokenizer), examples)
        if error > tolerance:
            remedy = "Keep the adapter attached" if settings["dtype"] == "float32" else "Merge with --dtype float32"
            raise CaliNetError(
                f"The merged model's logits differ from the adapter's by {error:.1e}, and the limit in "
                f"{settings['dtype']} is {tolerance:.0e}, so nothing was saved. {remedy}."
            )
        lost = [fact for i, fact in enumerate(questions) if i in said - still_said]
        if lost and dtype is None:
            raise CaliNetError(
                f"Rounding in {settings['dtype']} would lose {counted(len(lost), 'fact')} "
                f"({listed(list(map(str, lost)))}), so nothing was saved. Keep the adapter attached, or merge its "
                "folder with a --dtype: float32 rounds least, and with that option lost facts are only listed."
            )
        parameters = saved.base.num_parameters()
        del saved  # it may map the files that are about to move

    facts = [fact for i, fact in enumerate(questions) if i in said]
    if lost:
        logger.warning("Rounding lost %s in the merge. The result lists them.", counted(len(lost), "fact"))
    unlisted = f"No {REPORT} lists the facts of these slots, so only ordinary text was compared."
    return Merge(
        model_name=loaded.name,
        folder=str(output),
        base_parameters=_base_parameters(loaded),
        parameters=parameters,
        error=error,
        tolerance=tolerance,
        prompts=len(examples),
        facts_said=len(facts) if questions else None,
        lost=[fact.to_dict() for fact in lost],
        settings=settings,
        notes=[] if questions else [unlisted],
    )


def _record(loaded: Loaded) -> Earlier:
    """What the adapter lists. One of another method is refused."""
    configs = [] if loaded.adapted is None else list(loaded.adapted.peft_config.values())
    if not configs or not all(isinstance(config, CaliNetConfig) for config in configs):
        raise CaliNetError(
            f"{loaded.adapter_name or loaded.name} is not a CaliNet adapter, or has adapters of other methods too. "
            "Give the folder that `calibrate` made, or its PeftModel."
        )
    return held_by(loaded)


def _questions(scorer: Scorer, earlier: Earlier) -> dict[Fact, Example]:
    """Slots are silent on other text, so the facts are where a fault would show."""
    book = Phrasebook(earlier.templates, scorer.supports, earlier.facts)
    facts = [fact for fact in earlier.facts if not scorer.tokens.unspellable(fact.object)]
    return {fact: scorer.encode(book.of(fact).own[0].about(fact.subject), fact.object) for fact in facts}


def _ordinary_text(scorer: Scorer) -> list[Example]:
    openings = (" ".join(text.split()[:_WORDS]) for text in paragraphs()[:_ORDINARY_TEXTS])
    return [scorer.opening(Prompt(f"{opening} ")) for opening in openings]


def _base_parameters(loaded: Loaded) -> int:
    twin = twin_tuner(loaded.adapted)
    twin.unmerge_adapter()
    return twin.unload().num_parameters()


@torch.no_grad()
def _compare(adapter: Scorer, merged: Scorer, examples: Sequence[Example]) -> tuple[float, set[int], set[int]]:
    """The largest relative error, and the examples whose answers each model would decode."""
    error, said = 0.0, (set[int](), set[int]())
    for batch in adapter.batches(examples, "Checking the merged model"):
        chosen = [examples[i] for i in batch]
        expected, found = (scorer.logits(chosen).float().cpu() for scorer in (adapter, merged))
        gaps = (found - expected).abs().where(found != expected, 0)  # a model may rule a token out with -inf
        error = max(error, (gaps.amax(1) / expected.nan_to_num(neginf=0).abs().amax(1)).max().item())
        for logits, right in zip((expected, found), said, strict=True):
            tops = logits.argmax(1).split([len(example.labels) for example in chosen])
            right |= {i for i, top in zip(batch, tops, strict=True) if top.tolist() == examples[i].labels}
    return error, *said
