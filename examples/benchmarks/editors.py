"""Our recipes and the baselines, behind one interface."""

import copy
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from baselines import Schedule, fit, kl_terms, with_lora
from held_out import withholding
from peft import PeftModel

from calinet_peft import Fact, calibrate
from calinet_peft.facts.locality import LocalityPrompts
from calinet_peft.facts.readers.template_files import TemplateSource, read_templates
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.models.loading import load
from calinet_peft.scoring import make_scorer
from calinet_peft.scoring.base import Example, Scorer
from calinet_peft.scoring.masked import MaskedScorer

Templates = Mapping[str, Sequence[str]] | None

RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    "facts-alone": {"derive": False},
    "abstain": {"abstain": True},
    "paper": {"recipe": "paper", "select": "failing", "mask_subject": False},
}
EDITORS = (*RECIPES, "lora", "lora-kl", "full")
DTYPES = ("float32", "bfloat16")
LOCALITY_PROMPTS, LOCALITY_TOKENS = 200, 12


@dataclass(frozen=True)
class State:
    """A model and its scorer, with the time that its latest edit took and a note on that edit."""

    model: Any
    scorer: Scorer
    seconds: float = 0.0
    note: str = ""


def pristine(name: str, dtype: str | None = None) -> State:
    """The base model, freshly loaded."""
    loaded = load(name, dtype=dtype)
    return State(loaded.base, make_scorer(loaded.base, loaded.tokenizer))


def scoring(base: Scorer, model: Any) -> Scorer:
    """The base model's form of scorer, since `make_scorer` picks one by what a model says, which an edit can change."""
    scorer = copy.copy(base)
    scorer.model = model
    return scorer


def merged(model: PeftModel, base: Scorer, dtypes: Sequence[str]) -> Iterator[tuple[str, Scorer]]:
    """Merge an adapter in place, and load the result in each dtype. Casting would round its rotary angles too."""
    if not dtypes:
        return
    with TemporaryDirectory() as folder:
        model.merge_and_unload().save_pretrained(folder)
        for dtype in dtypes:
            yield dtype, scoring(base, load(folder, base.tokens.tokenizer, dtype=dtype).base)


def edit(
    editor: str,
    state: State,
    facts: Sequence[Fact],
    templates: Templates,
    seed: int,
    schedule: Schedule | None = None,
    output: Path | None = None,
) -> State:
    """Teach the facts, in place. `state` is pristine, or else the same editor's last result, which is added to.

    What was trained is saved in `output`, if that is given.
    """
    if editor in RECIPES:
        saving = {"output": output, "overwrite": True} if output else {}
        return calibrated(state, facts, templates, seed, RECIPES[editor] | saving)
    schedule = schedule or Schedule()
    rate = {"lora": schedule.lora_rate, "lora-kl": schedule.lora_rate, "full": schedule.full_rate}[editor]
    torch.manual_seed(seed)
    model = with_lora(state.model) if editor != "full" and not isinstance(state.model, PeftModel) else state.model
    examples = taught_examples(state.scorer, facts, templates)
    penalties, start = None, time.perf_counter()
    if editor == "lora-kl":
        locality = locality_examples(state.scorer, facts, templates, seed)
        penalties = kl_terms(model, state.scorer, locality, schedule.kl_weight, seed)
    preparing = time.perf_counter() - start
    seconds, note = fit(state.scorer, examples, rate, schedule.epochs, seed, schedule.watcher, penalties)
    if output:
        model.save_pretrained(output)
    return State(model, state.scorer, preparing + seconds, note)


def taught_examples(scorer: Scorer, facts: Sequence[Fact], templates: Templates) -> list[Example]:
    """The facts in the wordings that `calibrate` teaches."""
    book = Phrasebook(read_templates(templates) if templates else {}, scorer.supports)
    return [scorer.encode(t.about(fact.subject), fact.object) for fact in facts for t in book.of(fact).taught]


def locality_examples(scorer: Scorer, facts: Sequence[Fact], templates: Templates, seed: int) -> list[Example]:
    """Prompts about other subjects and other relations, each with the start of the model's own answer.

    The first token alone would guard little of a chat model's reply, which opens by repeating the question.
    """
    book = Phrasebook(read_templates(templates) if templates else {}, scorer.supports)
    others = LocalityPrompts({fact: book.of(fact) for fact in facts}, book.everyday(), seed)
    prompts = [
        *others.other_subjects(2 * LOCALITY_PROMPTS),
        *others.other_relations(LOCALITY_PROMPTS),
        *others.same_subjects(LOCALITY_PROMPTS),
    ]
    answers = scorer.answer(prompts, 1 if isinstance(scorer, MaskedScorer) else LOCALITY_TOKENS)
    return [
        scorer.encode(prompt, answer.text).bare() if answer.text else scorer.opening(prompt)
        for prompt, answer in zip(prompts, answers, strict=True)
    ]


def calibrated(
    state: State, facts: Sequence[Fact], templates: TemplateSource | None, seed: int, recipe: dict[str, Any]
) -> State:
    tokenizer = state.scorer.tokens.tokenizer
    start = time.perf_counter()
    with withholding(templates):
        result = calibrate(
            state.model, facts, tokenizer=tokenizer, templates=templates, seed=seed, progress=False, **recipe
        )
    seconds = time.perf_counter() - start
    scorer = scoring(state.scorer, result.model.get_base_model())
    note = ", ".join(f"{name} {result.settings[name]}" for name in ("num_slots", "steps") if name in result.settings)
    return State(result.model, scorer, seconds, note)
