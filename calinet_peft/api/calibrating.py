"""The main job: assess, train, save, and verify what was saved."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from calinet_peft.api.destination import Destination
from calinet_peft.api.earlier import Earlier, take_apart
from calinet_peft.api.fingerprints import job_fingerprint, run_fingerprint
from calinet_peft.api.inputs import Inputs
from calinet_peft.api.record import digest, remember
from calinet_peft.api.revising import apart_from, check_size, joined, lasting_slots, losses
from calinet_peft.assessment import FactAssessment
from calinet_peft.choices import Recipe, Selection, check_choice
from calinet_peft.errors import CaliNetError
from calinet_peft.evaluation import Exam, Metrics, Said, Snapshot
from calinet_peft.facts.reading import FactSource, read_facts
from calinet_peft.facts.revision import Revision, right_answers
from calinet_peft.facts.template_files import TemplateSource
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.hardware import warn_if_slow
from calinet_peft.loading import Loaded, load
from calinet_peft.processes import check_same_job, is_main, process_count, together
from calinet_peft.progress import showing_progress
from calinet_peft.report.card import write_card
from calinet_peft.report.comparison import compare_bystanders, compare_facts
from calinet_peft.report.notes import notes_on
from calinet_peft.report.results import Calibration, Changes
from calinet_peft.report.warnings import warnings_on
from calinet_peft.scoring import make_scorer
from calinet_peft.scoring.base import Scorer
from calinet_peft.scoring.tokens import Tokens
from calinet_peft.storage import ADAPTER_WEIGHTS, REPORT, PathLike
from calinet_peft.training.adapter import attached
from calinet_peft.training.anchors import Bystanders
from calinet_peft.training.effort import CAREFUL, QUICK
from calinet_peft.training.recipes import Trained, make_plan, train
from calinet_peft.training.resuming import remembered, resumable
from calinet_peft.training.syllabus import Syllabus
from calinet_peft.tuner.config import CaliNetConfig

logger = logging.getLogger(__name__)


def calibrate(
    model: Any,
    facts: FactSource | None = None,
    *,
    tokenizer: Any = None,
    output: PathLike | None = None,
    overwrite: bool = False,
    templates: TemplateSource | None = None,
    keep: FactSource | None = None,
    withdraw: FactSource | None = None,
    recipe: str = "auto",
    quick: bool = False,
    select: str | None = None,
    mask_subject: bool | None = None,
    num_slots: int | None = None,
    layers: int | Sequence[int] | None = None,
    stack: str | None = None,
    target_modules: str | Sequence[str] | None = None,
    activation: str | None = None,
    seed: int = 0,
    device: str | None = None,
    dtype: str | None = None,
    progress: bool = True,
    distributed: bool = False,
) -> Calibration:
    """Correct the facts that a model has wrong, and verify the saved adapter in wordings that training did not see.

    A loaded model gets the adapter in place, as with `get_peft_model`. Its own weights never change, and a run
    that fails leaves it as it was.

    Given a CaliNet adapter, this adds the facts to those that it holds, replaces any whose object has changed, and
    verifies them all. The adapter given stays as it is, and the result's model shares its base weights.

    Args:
        output: A folder for the adapter and its report. A run that is interrupted leaves its work in a hidden folder
            there or beside it, and the same call resumes. Without an output, nothing stays on disk.
        overwrite: Write into `output` even if it has files.
        keep: Facts that must not change.
        withdraw: Facts to take out of the adapter. With these, `facts` may be left out.
        recipe: "auto" trains subject slots, then answer slots for what those leave wrong. "subject" and "answer"
            train one kind alone, and "paper" is the paper's plain recipe. Any of the options from `mask_subject`
            to `activation` turns "auto" into "answer".
        quick: Spend less work on leaving other answers alone. Verification is the same.
        select: Calibrate the facts that are "failing" by CKA or are not said; or only those that fail "cka",
            which is the default of the paper's recipe alone.
        mask_subject: Also teach the subject from the object. The paper's recipe alone does so by default.
        num_slots: Answer slots for each FFN. By default, chosen from the facts.
        layers, stack, target_modules, activation: As in `CaliNetConfig`. For answer slots the last FFN alone trains
            fastest.
        seed: Seeds every random choice.

    The other arguments are those of `assess`.
    """
    placement: dict[str, Any] = {"layers": layers, "stack": stack, "target_modules": target_modules}
    shaped = any(option is not None for option in (num_slots, activation, *placement.values()))
    recipe, select, mask_subject = _settle(recipe, select, mask_subject, num_slots, shaped)
    if quick and recipe == "paper":
        raise CaliNetError("The paper's recipe has no anchors for --quick to thin. Leave one of them out.")
    config = CaliNetConfig(num_slots=1 if num_slots is None else num_slots, activation=activation, **placement)
    choices = {"seed": seed, "recipe": recipe, "quick": quick, "select": select, "mask_subject": mask_subject}
    with (
        together(distributed),
        showing_progress(progress and is_main()),
        Destination.claimed(output, overwrite) as destination,
    ):
        given = Inputs.read(facts, templates, keep, needed=withdraw is None)
        unwanted = [] if withdraw is None else read_facts(withdraw)
        check_size(given.facts)
        loaded, earlier = take_apart(load(model, tokenizer, device, dtype))
        _check_model(loaded, earlier, destination.output)
        if is_main():
            warn_if_slow(loaded.base)
        inputs, revision = joined(earlier, given, unwanted, Tokens(loaded.tokenizer))
        config = replace(config, activation=_activation(activation, recipe, earlier))
        choices |= {name: getattr(config, name) for name in ("activation", *placement)}
        job = _Job(loaded, earlier, inputs, revision, config, num_slots, choices)

        # The adapter comes off again if anything fails in any process, up to the folder's move into place.
        with loaded.at_rest(), ExitStack() as undo, together(distributed):
            scorer = make_scorer(loaded.base, loaded.tokenizer)
            fingerprint = job.fingerprint() if output is not None or process_count() > 1 else ""
            check_same_job(fingerprint)
            with resumable(destination.work, fingerprint, scorer.device):
                result = _run(job, scorer, destination, undo)
        remember(result.model.eval().requires_grad_(False), result.to_dict())
        for warning in result.warnings if is_main() else ():
            logger.warning("%s", warning)
    return result


@dataclass(frozen=True)
class _Job:
    """A run's arguments, read and checked. `choices` are those that its report lists."""

    loaded: Loaded
    earlier: Earlier
    inputs: Inputs
    revision: Revision
    config: CaliNetConfig
    num_slots: int | None
    choices: dict[str, Any]

    def fingerprint(self) -> str:
        settings = self.inputs.settings(self.loaded, **self.choices, num_slots=self.num_slots)
        earlier = self.earlier
        tables = (self.inputs.facts, self.revision.withdrawn, earlier.facts, earlier.taught, earlier.keep)
        return run_fingerprint(job_fingerprint(self.loaded, settings, *tables), self.loaded, earlier)


def _run(job: _Job, scorer: Scorer, destination: Destination, undo: ExitStack) -> Calibration:
    loaded, earlier, inputs, revision, choices = job.loaded, job.earlier, job.inputs, job.revision, job.choices
    plan = make_plan(scorer, choices["recipe"], job.config, job.num_slots, choices["mask_subject"])
    book = Phrasebook(inputs.templates, scorer.supports, inputs.facts, inputs.keep)
    wordings = {fact: book.of(fact) for fact in inputs.facts}
    keep_apart = apart_from(inputs.facts, inputs.keep, book)
    gone = apart_from(inputs.facts, revision.withdrawn, book, strict=False)
    spared = {fact: book.of(fact) for fact in (*keep_apart, *gone)}
    probes = Bystanders(wordings, book.everyday(), choices["seed"], held_out=True, besides=spared).probes()
    probes["withdrawn_facts"] = [prompt for prompts in book.unseen_prompts(gone) for prompt in prompts]
    exam = Exam(inputs.facts, book, book.unseen_prompts(inputs.facts), probes, keep_apart)
    before = remembered("assessment", lambda: exam.take(scorer), Snapshot, Metrics, FactAssessment, Said)

    verdicts = dict(zip(inputs.facts, before.assessments, strict=True))
    selects = dict.fromkeys(inputs.facts, choices["select"])
    selects |= dict.fromkeys(earlier.taught, "failing")  # what the adapter said, it must go on saying
    chosen = {fact for fact, verdict in verdicts.items() if _needs_calibration(verdict, selects[fact])}
    notes = [*earlier.notes, *notes_on(inputs.facts, book, scorer.tokens, verified=True)]
    # A fact that is right is taught too, so that it stays right. Any other stays as it is, unless its topic is taught.
    taught = {fact: wordings[fact] for fact, verdict in verdicts.items() if fact in chosen or verdict.correct}
    spared |= {fact: wordings[fact] for fact in apart_from(list(taught), inputs.facts, book, strict=False)}
    trained = Trained(earlier.inherited)
    if chosen or (taught and earlier.inherited):
        right, effort = right_answers(list(taught), book), QUICK if choices["quick"] else CAREFUL
        syllabus = Syllabus(taught, spared, book.everyday(), right, choices["seed"], effort)
        lasting = lasting_slots(scorer, plan, earlier, inputs, revision.withdrawn, job.config.activation)
        trained = train(scorer, plan, syllabus, lasting)
    else:
        outcome = "no slots were added" if earlier.inherited else "this adapter changes nothing"
        notes.append(f"No fact needed calibration, so {outcome}.")

    with destination.draft(loaded.base, job.config, trained.groups) as folder:
        adapted = undo.enter_context(attached(loaded.base, folder))
        after = exam.take(scorer)
        run = trained.to_dict() | {"weights_sha256": digest(folder / ADAPTER_WEIGHTS), "processes": process_count()}
        results, side_effects = compare_facts(inputs.facts, before, after, chosen), compare_bystanders(before, after)
        result = Calibration(
            model_name=loaded.name,
            before=before.metrics,
            after=after.metrics,
            facts=results,
            side_effects=side_effects,
            settings=inputs.settings(loaded, **choices, **run),
            notes=notes,
            model=adapted,
            tokenizer=loaded.tokenizer,
            changes=Changes.of(revision, results) if earlier.facts else None,
            warnings=[*earlier.notes, *losses(earlier, inputs, results, book), *warnings_on(side_effects)],
        )
        if is_main():
            result.save(folder / REPORT)
            write_card(result, type(loaded.base).__name__, folder)
    return result


def _check_model(loaded: Loaded, earlier: Earlier, output: PathLike | None) -> None:
    if getattr(loaded.base, "is_quantized", False):
        raise CaliNetError(f"{loaded.name} is quantised, and cannot be calibrated. Load it without quantisation.")
    if earlier.notes and output is not None and Path(output, REPORT).expanduser().exists():
        raise CaliNetError(
            f"This adapter's facts are unknown, and writing into {output} would lose those that its {REPORT} lists. "
            "Give that folder as the model, or choose another output."
        )


def _settle(
    recipe: str, select: str | None, mask_subject: bool | None, num_slots: int | None, shaped: bool
) -> tuple[str, str, bool]:
    """The recipe, selection and masking that the arguments come to."""
    check_choice("recipe", recipe, Recipe)
    select = select if select is not None else "cka" if recipe == "paper" else "failing"
    check_choice("select", select, Selection)
    if recipe == "subject" and (mask_subject or num_slots is not None):
        raise CaliNetError(
            "Subject slots come two to a subject, and need it in the prompt. Leave out --slots and --mask-subject, or "
            "use --recipe answer."
        )
    if recipe == "auto" and (shaped or mask_subject):
        recipe = "answer"
    return recipe, select, recipe == "paper" if mask_subject is None else mask_subject


def _activation(wanted: str | None, recipe: str, earlier: Earlier) -> str | None:
    """An adapter has one activation, so slots that it inherits decide it."""
    if not earlier.inherited:
        return wanted or ("gelu" if recipe == "paper" else None)
    if wanted not in (None, earlier.activation):
        raise CaliNetError(
            f"The adapter's slots do not use {wanted}, and it has one activation. Leave that option out."
        )
    return earlier.activation


def _needs_calibration(verdict: FactAssessment, select: str) -> bool:
    return verdict.problem is None and (verdict.is_false or (select == "failing" and not verdict.correct))
