"""`probe`, and its steps for those who read the items once and score them many times."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

from calinet_peft.analysis.probes.items import ProbeSet
from calinet_peft.analysis.probes.measuring import Scored, random_state_kept, score_sets, wrapper_of
from calinet_peft.analysis.probes.models import ProbedModel, list_models
from calinet_peft.analysis.probes.reading import read_sets
from calinet_peft.models.environment import adapter_of, placing_of, versions
from calinet_peft.models.hub import Source
from calinet_peft.models.loading import Loaded, load
from calinet_peft.report.probing import Probing
from calinet_peft.runtime.hardware import warn_if_slow
from calinet_peft.runtime.progress import showing_progress
from calinet_peft.storage import CONFIGS


def probe(
    models: Any,
    task: str | Iterable[str],
    data: Any = None,
    *,
    tokenizer: Any = None,
    limit: int | None = None,
    seed: int = 0,
    vocabulary: Any = None,
    device: str | None = None,
    dtype: str | None = None,
    progress: bool = True,
) -> Probing:
    """Measure what models know of facts, commonsense and grammar. A loaded model is left as it was.

    Args:
        models: One model, a list, or a dict from label to model. Each is a Hub name, perhaps with @revision, a
            folder, an adapter, or a loaded transformers or PEFT model. A folder of checkpoint-N stands for them all.
        task: One or several of "lama", "cats", "blimp", "swag", "hellaswag" and "pep3k".
        data: A set's file, folder, Hub address or rows; a folder with a subfolder for each task; or a dict from
            task to any of these. By default, a small built-in sample.
        tokenizer: For every model. By default, the one saved with each.
        limit: Draw at most this many items from each subset.
        seed: Seeds that draw.
        vocabulary: For "lama", the words to rank among: a file with one on each line, a list, or "answers" for
            those of each subset. By default all tokens, and for a discriminator the answers.
        device: Where to load a named model. By default, the best device present.
        dtype: "float32", "bfloat16" or "float16", for a named model.
        progress: Show progress bars on standard error.

    Raises:
        CaliNetError: Some input is wrong. The message says which, and how to mend it.
    """
    probed_models = list_models(models)
    return probe_sets(probed_models, read_sets(task, data, limit, seed, vocabulary), tokenizer, device, dtype, progress)


def probe_sets(
    probed_models: Sequence[ProbedModel],
    sets: Sequence[ProbeSet],
    tokenizer: Any = None,
    device: str | None = None,
    dtype: str | None = None,
    progress: bool = True,
) -> Probing:
    """Load and score the models one after another, so that only one is held at a time."""
    any_named = any(probed.is_named for probed in probed_models)

    def loaded_from(probed: ProbedModel) -> Loaded:
        placing = (device, dtype) if probed.is_named or not any_named else (None, None)
        return load(probed.model, probed.tokenizer if tokenizer is None else tokenizer, *placing, discriminator=True)

    def run(probed: ProbedModel) -> tuple[Scored, dict[str, Any]]:
        loaded = loaded_from(probed)
        warn_if_slow(loaded.base)
        around = wrapper_of(probed, probed_models)
        with loaded.at_rest(), around.disable_adapter() if around else nullcontext():
            return score_sets(loaded, sets, probed.label, probed.series, probed.step), _description(loaded)

    rows, described = [], {}
    notes = [note for probe_set in sets for note in probe_set.notes]
    with showing_progress(progress), random_state_kept():
        for probed in probed_models[1:]:  # a mistake in the last name should not wait for the other models
            wrapper_of(probed, probed_models)
            if not probed.is_named or not any(map(Source.of(probed.model).optional_file, CONFIGS)):
                loaded_from(probed)
        for probed in probed_models:
            scored, described[probed.label] = run(probed)
            rows += scored.rows
            notes += scored.notes
    counts = {(row.task, row.subset, row.count) for row in rows}
    if uneven := [each.task for each in sets if len({n for t, s, n in counts if (t, s) == (each.task, "all")}) > 1]:
        notes.append(f"The models skipped different items of {', '.join(uneven)}, so compare their figures with care.")
    settings = {
        "tasks": {probe_set.task: dict(probe_set.settings) for probe_set in sets},
        "models": described,
        "versions": versions(),
    }
    return Probing(rows, settings, list(dict.fromkeys(notes)))


def _description(loaded: Loaded) -> dict[str, Any]:
    return {"model_name": loaded.name, **adapter_of(loaded), **placing_of(loaded)}
