"""The main job: assess, train, save, and verify what was saved."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from calinet_peft.adapters.carrying import undisturbed, unrevised
from calinet_peft.adapters.destination import Destination
from calinet_peft.adapters.fingerprints import (
    job_fingerprint,
    maker_fingerprint,
    model_fingerprint,
    package_digest,
    run_fingerprint,
)
from calinet_peft.adapters.previous import MAKER, STATE, PreviousAdapter, take_apart
from calinet_peft.adapters.record import digest, remember
from calinet_peft.adapters.revising import check_size, joined, losses
from calinet_peft.api.choices import RecipeName, Selection, check_choice
from calinet_peft.api.testing import run_suite
from calinet_peft.editing import config as editing
from calinet_peft.editing.adapter import attached
from calinet_peft.editing.cache import Cache
from calinet_peft.editing.checkpoint import DeadEndError, checkpointed, resumable
from calinet_peft.editing.estimate import Estimate, estimate_fact_slots, estimate_paper_slots
from calinet_peft.editing.paper.examples import make_examples
from calinet_peft.editing.paper.training import paper_slots, train_paper_slots
from calinet_peft.editing.pipeline import edit
from calinet_peft.editing.plan import Plan
from calinet_peft.editing.profiling.profile import is_profiled
from calinet_peft.editing.recipe import Recipe, check_quantisation
from calinet_peft.editing.requests import edits_of
from calinet_peft.editing.slots import Group, running, slot_counts
from calinet_peft.editing.suitability import check_trainable
from calinet_peft.evaluation.cka import FactAssessment
from calinet_peft.evaluation.evaluation_set import EvaluationSet, Metrics, Prediction, Snapshot
from calinet_peft.evaluation.suite import Suite
from calinet_peft.evaluation.ways import check_ways, sampled
from calinet_peft.evaluation.written_tests import as_cases
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.readers.cases import CaseSource, read_cases
from calinet_peft.facts.readers.inputs import Inputs
from calinet_peft.facts.readers.reading import FactSource, read_facts
from calinet_peft.facts.readers.template_files import TemplateSource
from calinet_peft.facts.revision import Revision, apart_from
from calinet_peft.facts.wordings import Phrasebook, Wordings
from calinet_peft.models.environment import settings_of
from calinet_peft.models.loading import Loaded, load
from calinet_peft.report.card import write_card
from calinet_peft.report.comparison import compare_facts, compare_locality, compare_removed
from calinet_peft.report.notes import (
    notes_on,
    notes_on_abstaining,
    notes_on_carrying,
    notes_on_checks,
    notes_on_names,
    notes_on_quantisation,
)
from calinet_peft.report.results import Calibration, Changes
from calinet_peft.report.side_effects import warnings_on
from calinet_peft.runtime.hardware import warn_if_slow
from calinet_peft.runtime.memory import check_room, naming_exhaustion
from calinet_peft.runtime.processes import check_same_job, gathered, is_main, process_count, together
from calinet_peft.runtime.progress import progress_is_shown, progress_note, showing_progress
from calinet_peft.runtime.quantisation import quantisation_of
from calinet_peft.scoring import make_scorer
from calinet_peft.scoring.base import Scorer
from calinet_peft.scoring.tokens import Tokens
from calinet_peft.storage import ADAPTER_WEIGHTS, REPORT, PathLike
from calinet_peft.tuner.config import CaliNetConfig
from calinet_peft.tuner.ffn import choose_ffns, find_ffns
from calinet_peft.tuner.layer import slot_activation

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
    test: CaseSource | None = None,
    recipe: str = "auto",
    derive: bool | None = None,
    abstain: bool | None = None,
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
    check_memory: bool = True,
    progress: bool = True,
    distributed: bool = False,
) -> Calibration:
    """Correct the facts that a model has wrong, and verify the saved adapter in wordings that training did not see.

    A loaded model gets the adapter in place, as with `get_peft_model`. Its own weights never change, and a run
    that fails leaves it as it was.

    Given a CaliNet adapter, this adds the facts to those that it holds, replaces any whose object has changed, and
    verifies all that the change can affect. The adapter given stays as it is, and the result's model shares its base
    weights.

    Args:
        output: A folder for the adapter and its report. A run that is interrupted leaves its work in a hidden folder
            there or beside it, and the same call resumes. Without an output, no fact is written to disk.
        overwrite: Write into `output` even if it has files.
        keep: Facts that must not change.
        withdraw: Facts to take out of the adapter. With these, `facts` may be left out.
        test: Your own tests, as the function `test` takes them. They run on the result, and training never reads them.
        recipe: "auto" trains fact slots, and "paper" is the paper's plain recipe, which protects nothing. The options
            from `mask_subject` to `activation` describe the paper's slots, so any of them chooses that recipe.
        derive: Also teach what follows from the facts: surnames, and for a chat model yes or no, the reverse, an
            overview and two steps. By default, do as the adapter given does, or else teach them.
        abstain: Make a chat model say that it does not know, when it is asked something that the facts do not answer
            about one of their subjects that is new to it. By default, do as the adapter given does.
        select: Calibrate the facts that are "failing" by CKA or are not said; or only those that fail "cka",
            which is the default of the paper's recipe alone.
        mask_subject: Also teach the subject from the object. The paper's recipe alone does so by default.
        num_slots: Slots for each FFN. By default, chosen from the facts.
        layers, stack, target_modules, activation: As in `CaliNetConfig`. The last FFN alone trains fastest.
        seed: Seeds every random choice.
        check_memory: Stop before loading, or before training, if the memory that is free would not do.

    The other arguments are those of `assess`.
    """
    placement: dict[str, Any] = {"layers": layers, "stack": stack, "target_modules": target_modules}
    check_choice("recipe", recipe, RecipeName)
    if select is not None:
        check_choice("select", select, Selection)
    slot_options = {"num_slots": num_slots, **placement, "activation": activation}
    training = Recipe.of(recipe, select, mask_subject, derive, abstain, slot_options)
    config = CaliNetConfig(num_slots=1 if num_slots is None else num_slots, activation=activation, **placement)
    with (
        together(distributed),
        naming_exhaustion(),
        showing_progress(progress and is_main()),
        Destination.claimed(output, overwrite) as destination,
    ):
        given = Inputs.read(facts, templates, keep, needed=withdraw is None)
        unwanted = [] if withdraw is None else read_facts(withdraw, templates=templates)
        cases = [] if test is None else read_cases(test)
        check_size(given.facts)
        loaded, previous = take_apart(load(model, tokenizer, device, dtype, check_memory=check_memory))
        check_quantisation(loaded.base, loaded.name)
        previous.check_output(destination.output)
        if is_main():
            warn_if_slow(loaded.base)
        inputs, revision = joined(previous, given, unwanted, Tokens(loaded.tokenizer))
        activation = training.activation(
            activation, find_ffns(loaded.base), bool(previous.inherited), previous.activation
        )
        config = replace(config, activation=activation)
        choices = {"seed": seed, **training.settings(previous.derives, previous.abstains)}
        choices |= {name: getattr(config, name) for name in ("activation", *placement)}
        job = _Job(loaded, previous, inputs, given.facts, revision, config, num_slots, choices, training, check_memory)
        # The adapter comes off again if anything fails in any process, up to the folder's move into place.
        with loaded.at_rest(), ExitStack() as undo, together(distributed):
            scorer = make_scorer(loaded.base, loaded.tokenizer)
            scorer.batch_scale = min(gathered(scorer.batch_scale))  # work is divided by the batch
            fingerprint = job.fingerprint() if output is not None or process_count() > 1 else ""
            check_same_job(fingerprint)
            with resumable(destination.work, fingerprint):
                result = _run(job, scorer, Suite(cases, scorer), destination, undo)
        remember(result.model.eval().requires_grad_(False), result.to_dict())
        for warning in result.warnings if is_main() else ():
            logger.warning("%s", warning)
    return result


@dataclass(frozen=True)
class _Job:
    """A run's arguments, read and checked. `given` are its own table's facts, and `choices` go into its report."""

    loaded: Loaded
    previous: PreviousAdapter
    inputs: Inputs
    given: Sequence[Fact]
    revision: Revision
    config: CaliNetConfig
    num_slots: int | None
    choices: dict[str, Any]
    recipe: Recipe
    check_memory: bool

    @cached_property
    def model(self) -> str:
        return model_fingerprint(self.loaded)

    @cached_property
    def maker(self) -> str:
        """The same for two runs only if they word a fact alike, and the same slots answer alike in both."""
        settings = {"templates": self.inputs.tables()["templates"], "activation": self.config.activation}
        return maker_fingerprint(self.loaded, self.model, settings)

    def fingerprint(self) -> str:
        settings = settings_of(self.loaded, **self.choices, num_slots=self.num_slots, **self.inputs.tables())
        previous = self.previous
        tables = (
            self.inputs.facts,
            self.revision.withdrawn,
            previous.facts,
            previous.taught,
            previous.keep,
            self.given,
        )
        return run_fingerprint(job_fingerprint(self.loaded, settings, *tables), self.model, previous)


def _run(job: _Job, scorer: Scorer, suite: Suite, destination: Destination, undo: ExitStack) -> Calibration:
    loaded, previous, inputs, revision, choices = job.loaded, job.previous, job.inputs, job.revision, job.choices
    is_paper = choices["recipe"] == "paper"
    check_trainable(scorer, choose_ffns(loaded.base, job.config) if is_paper else find_ffns(loaded.base)[-1:])
    if choices["abstain"] and not scorer.chats:
        raise DeadEndError(
            f"Only a chat model can abstain, and {loaded.name} has no chat template. Leave out --abstain."
        )
    book = Phrasebook(inputs.templates, scorer.supports, inputs.facts, inputs.keep)
    keep = apart_from(inputs.facts, inputs.keep, book)
    withdrawn = apart_from(inputs.facts, revision.withdrawn, book, strict=False)

    # Assess the base model.
    eval_set = EvaluationSet.for_calibration(scorer, book, revision, keep, withdrawn, choices["seed"])
    known = [] if is_paper or previous.maker != job.maker else unrevised(scorer, previous, eval_set)
    assess = partial(eval_set.run, scorer, {fact: previous.checked[fact][0] for fact in known})
    before = checkpointed("assessment", assess, Snapshot, Metrics, FactAssessment, Prediction)
    assessments = dict(zip(inputs.facts, before.assessments, strict=True))
    selected = job.recipe.select_facts(assessments, book, set(previous.taught), keep, withdrawn)
    chosen, taught = selected.chosen, selected.taught
    plan = Plan.of(scorer, book, selected, editing.DEFAULT, choices["derive"], choices["abstain"])
    notes = [*job.recipe.notes, *previous.notes, *notes_on(inputs.facts, book, scorer.tokens, verified=True)]
    notes += notes_on_quantisation(quantisation_of(loaded.base.config))
    notes += notes_on_abstaining(inputs.facts, plan.abstaining) if choices["abstain"] else []

    # Edit.
    run: dict[str, Any]
    groups, run = previous.inherited, {"steps": 0, "cached_states": False}
    if chosen or (taught and previous.inherited):
        groups, run = _train_as_paper(job, scorer, taught) if is_paper else _edit(job, scorer, plan, selected.kept)
    else:
        outcome = "no slots were added" if previous.inherited else "this adapter changes nothing"
        notes.append(f"No fact needed calibration, so {outcome}.")
    has_codes = run.get(STATE, {}).get("code")  # without them, there are only the rows
    checks = sampled(plan.checks(scorer.chats), choices["seed"]) if has_codes else []
    notes += notes_on_names(plan.aliases) if checks else []
    carried = undisturbed(scorer, previous, groups, partial(slot_activation, config=job.config), eval_set, known)
    notes += notes_on_carrying(len(carried))

    # Save a draft, check the adapter that loads from it, and report. The draft then becomes the output.
    with destination.draft(loaded.base, job.config, groups) as folder:
        adapted = undo.enter_context(attached(loaded.base, folder))
        after = eval_set.run(scorer, carried)
        most = max(slot_counts(groups).values(), default=1)
        run |= {"num_slots": most, "slots": [group.to_dict() for group in groups]}
        run |= {"weights_sha256": digest(folder / ADAPTER_WEIGHTS), "processes": process_count()}
        run |= {} if is_paper else {MAKER: job.maker}
        results, side_effects = (
            compare_facts(inputs.facts, before, after, chosen),
            compare_locality(before, after, choices["abstain"]),
        )
        result = Calibration(
            model_name=loaded.name,
            before=before.metrics,
            after=after.metrics,
            facts=results,
            side_effects=side_effects,
            settings=settings_of(loaded, **choices, **run, **inputs.tables()),
            notes=[*notes, *notes_on_checks(eval_set, after, scorer.chats)],
            model=adapted,
            tokenizer=loaded.tokenizer,
            changes=Changes.of(revision, results) if previous.facts else None,
            warnings=[*previous.notes, *losses(previous, inputs, results, book), *warnings_on(side_effects)],
            removed=compare_removed(eval_set.removed, before, after),
            ways=check_ways(scorer, checks),
            tests=run_suite(suite, Loaded(loaded.base, loaded.tokenizer, adapted)) if suite.cases else None,
            cases=as_cases(eval_set, scorer, before, after, checks),
        )
        if is_main():
            result.save(folder / REPORT)
            write_card(result, type(loaded.base).__name__, folder)
    return result


def _edit(job: _Job, scorer: Scorer, plan: Plan, kept: Mapping[Fact, Wordings]) -> tuple[list[Group], dict[str, Any]]:
    """Fact slots, and what the report records of their training."""
    config = editing.DEFAULT
    edits, retried = plan.edits(), set(job.given) - set(job.previous.said)
    failed = {each.id for each in edits if retried.intersection(each.facts)}
    previous = replace(job.previous.edited, groups=[*job.previous.inherited, *job.previous.edited.pairs_less(failed)])
    activation, cache = partial(slot_activation, config=job.config), Cache(job.model, package_digest())
    new = {each.id for each in edits}.difference(*(group.edits for group in previous.groups))
    if pending := [each for each in edits if each.id in new]:
        lasting, profiled = [each for each in edits if each.id not in new], is_profiled(config, cache)
        _look_ahead(job, partial(estimate_fact_slots, scorer, pending, lasting, previous.among, config, profiled))
    edited = edit(
        scorer, edits, edits_of(kept), previous, activation, config, cache, job.choices["seed"], plan.abstaining
    )
    return list(edited.groups), {"steps": edited.steps, "cached_states": False, STATE: edited.state()}


def _train_as_paper(job: _Job, scorer: Scorer, taught: Mapping[Fact, Wordings]) -> tuple[list[Group], dict[str, Any]]:
    """The paper's slots, and what the report records of their training."""
    activation, ffns = partial(slot_activation, config=job.config), choose_ffns(scorer.model, job.config)
    examples, count = (
        make_examples(scorer, taught, job.choices["mask_subject"]),
        job.num_slots or paper_slots(len(taught)),
    )
    _look_ahead(job, partial(estimate_paper_slots, scorer, ffns, examples, editing.DEFAULT))
    with running(job.previous.inherited, find_ffns(scorer.model), activation):
        groups, steps, cached = train_paper_slots(
            scorer, ffns, activation, count, examples, editing.DEFAULT, job.choices["seed"]
        )
    return [*job.previous.inherited, *groups], {"steps": steps, "cached_states": cached}


def _look_ahead(job: _Job, estimate: Callable[[bool], Estimate]) -> None:
    """Say what training will take, and stop if it cannot fit. Passes are timed only if somebody is to be told."""
    if not (job.check_memory or progress_is_shown()):
        return
    found = estimate(progress_is_shown())
    progress_note(f"Expect training to take at least {found}.")
    if job.check_memory:
        smaller = "" if quantisation_of(job.loaded.base.config) else ", load the model with --dtype int8 or --dtype nf4"
        remedy = f"Free some memory{smaller}, or choose a smaller model or fewer facts."
        check_room(found.memory, "Beside the model, training", remedy)
