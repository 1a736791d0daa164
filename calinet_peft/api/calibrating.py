"""The main job: assess, train, save, and verify what was saved."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from calinet_peft.api.inputs import Inputs, check_choice
from calinet_peft.assessment import FactAssessment
from calinet_peft.errors import CaliNetError
from calinet_peft.evaluation import Exam
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.reading import FactSource
from calinet_peft.facts.template_files import TemplateSource
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.loading import load
from calinet_peft.progress import showing_progress
from calinet_peft.report.card import write_card
from calinet_peft.report.comparison import compare_bystanders, compare_facts
from calinet_peft.report.notes import notes_on
from calinet_peft.report.results import Calibration
from calinet_peft.scoring import make_scorer
from calinet_peft.storage import PathLike, check_folder, staged_folder
from calinet_peft.training.adapter import attached, save_adapter
from calinet_peft.training.anchors import Bystanders
from calinet_peft.training.lessons import make_lessons
from calinet_peft.training.trainer import UNTRAINED, train_slots
from calinet_peft.tuner.config import CaliNetConfig
from calinet_peft.tuner.ffn import choose_ffns

REPORT = "calibration.json"
MOST_FACTS = 20_000


def calibrate(
    model: Any,
    facts: FactSource,
    *,
    tokenizer: Any = None,
    output: PathLike | None = None,
    overwrite: bool = False,
    templates: TemplateSource | None = None,
    keep: FactSource | None = None,
    select: str = "failing",
    mask_subject: bool = False,
    num_slots: int | None = None,
    layers: int | Sequence[int] | None = None,
    stack: str | None = None,
    target_modules: str | Sequence[str] | None = None,
    activation: str | None = None,
    seed: int = 0,
    device: str | None = None,
    dtype: str | None = None,
    progress: bool = True,
) -> Calibration:
    """Correct the facts that a model has wrong, and verify the saved adapter in wordings that training did not see.

    A loaded model gets the adapter in place, as with `get_peft_model`. Its own weights never change, and a run
    that fails leaves it as it was.

    Args:
        output: A folder for the adapter and its report. Without one, nothing stays on disk.
        overwrite: Write into `output` even if it has files.
        keep: Facts that must not change.
        select: Calibrate the facts that are "failing" by CKA or are not said; or, like the paper, only those
            that fail "cka".
        mask_subject: Also teach the subject from the object, as the paper does.
        num_slots: Slots for each FFN. By default, chosen from the facts.
        layers, stack, target_modules, activation: As in `CaliNetConfig`. The last FFN alone trains fastest.
        seed: Seeds every random choice.

    The other arguments are those of `assess`.
    """
    check_choice("select", select, ("failing", "cka"))
    placement: dict[str, Any] = {"layers": layers, "stack": stack, "target_modules": target_modules}
    config = CaliNetConfig(num_slots=1 if num_slots is None else num_slots, activation=activation, **placement)
    if output is not None:
        check_folder(output, overwrite)
    inputs = Inputs.read(facts, templates, keep)
    if len(inputs.facts) > MOST_FACTS:
        raise CaliNetError(
            f"The table has {len(inputs.facts):,} facts, and one adapter takes {MOST_FACTS:,}. Split it."
        )
    loaded = load(model, tokenizer, device, dtype)
    if getattr(loaded.base, "peft_config", None):
        raise CaliNetError(
            f"This model has an adapter already. Calibrate its base model, {loaded.name}, with the earlier facts "
            "and the new ones in one table. In Python, `unload()` gives the base model back."
        )

    if getattr(loaded.base, "is_quantized", False):
        raise CaliNetError(f"{loaded.name} is quantised, and cannot be calibrated. Load it without quantisation.")

    # The adapter comes off again if anything fails, up to and including the folder's move into place.
    with showing_progress(progress), loaded.at_rest(), ExitStack() as undo, _folder(output, overwrite) as folder:
        scorer = make_scorer(loaded.base, loaded.tokenizer)
        choose_ffns(loaded.base, config)
        book = Phrasebook(inputs.templates, scorer.supports)
        wordings = {fact: book.of(fact) for fact in inputs.facts}
        keep_apart = _apart_from(inputs.facts, inputs.keep, book)
        probes = Bystanders(wordings, book.everyday(), seed, held_out=True).probes()
        exam = Exam(inputs.facts, book, book.unseen_prompts(inputs.facts), probes, keep_apart)
        before = exam.take(scorer)

        verdicts = dict(zip(inputs.facts, before.assessments, strict=True))
        chosen = {fact for fact, verdict in verdicts.items() if _needs_calibration(verdict, select)}
        notes = notes_on(inputs.facts, book, scorer.tokens, verified=True)
        trained = UNTRAINED
        if chosen:
            # A fact that is right is taught too, so that it stays right. Any other must simply stay as it is.
            taught = {fact: wordings[fact] for fact, verdict in verdicts.items() if fact in chosen or verdict.correct}
            untouched = [*keep_apart, *(fact for fact in verdicts if fact not in taught)]
            named = [template.about(fact.subject) for fact in untouched for template in book.of(fact).taught]
            anchors = Bystanders(wordings, book.everyday(), seed).anchors(named)
            trained = train_slots(scorer, config, num_slots, make_lessons(scorer, taught, mask_subject), anchors, seed)
        else:
            notes.append("No fact needed calibration, so this adapter changes nothing.")

        save_adapter(loaded.base, config, trained, folder)
        adapted = undo.enter_context(attached(loaded.base, folder))
        after = exam.take(scorer)
        choices: dict[str, Any] = {
            "seed": seed,
            "select": select,
            "mask_subject": mask_subject,
            "activation": activation,
        }
        choices |= {name: getattr(config, name) for name in placement}
        run = {"num_slots": trained.num_slots, "steps": trained.steps, "cached_states": trained.cached}
        result = Calibration(
            model_name=loaded.name,
            before=before.metrics,
            after=after.metrics,
            facts=compare_facts(inputs.facts, before, after, chosen),
            side_effects=compare_bystanders(before, after),
            settings=inputs.settings(loaded, **choices, **run),
            notes=notes,
            model=adapted,
            tokenizer=loaded.tokenizer,
        )
        result.save(folder / REPORT)
        write_card(result, type(loaded.base).__name__, folder)
    adapted.eval().requires_grad_(False)
    return result


def _apart_from(facts: Sequence[Fact], keep: Sequence[Fact], book: Phrasebook) -> list[Fact]:
    """The facts to keep, less those that are to be taught anyway."""
    taught = {(fact.subject, book.of(fact).relation): fact for fact in facts}
    apart = []
    for kept in keep:
        fact = taught.get((kept.subject, book.of(kept).relation))
        if fact is None:
            apart.append(kept)
        elif fact.object != kept.object:
            raise CaliNetError(f"{kept.origin} keeps {kept}, but {fact.origin} teaches {fact.object}. Remove one row.")
    return apart


def _needs_calibration(verdict: FactAssessment, select: str) -> bool:
    return verdict.problem is None and (verdict.is_false or (select == "failing" and not verdict.correct))


@contextmanager
def _folder(output: PathLike | None, overwrite: bool) -> Iterator[Path]:
    with TemporaryDirectory() if output is None else staged_folder(output, overwrite) as folder:
        yield Path(folder)
