"""The functions that only measure: `assess`, `evaluate` and `ask`."""

from typing import Any

from calinet_peft.adapters.fingerprints import job_fingerprint
from calinet_peft.adapters.record import last_run
from calinet_peft.api.choices import Contrast, check_choice
from calinet_peft.errors import CaliNetError
from calinet_peft.evaluation.cka import assess_facts, false_rate
from calinet_peft.evaluation.evaluation_set import EvaluationSet
from calinet_peft.evaluation.replies import WHOLE_REPLY, answer_to, answers_to, message_to
from calinet_peft.evaluation.served import examine
from calinet_peft.evaluation.token_conflicts import notes_on_twins
from calinet_peft.facts.readers.inputs import Inputs
from calinet_peft.facts.readers.reading import FactSource
from calinet_peft.facts.readers.template_files import TemplateSource
from calinet_peft.facts.template import Prompt
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.models.endpoints import connect
from calinet_peft.models.environment import served_by, settings_of
from calinet_peft.models.loading import load
from calinet_peft.report.comparison import compare_facts, compare_locality, compare_removed
from calinet_peft.report.notes import notes_on, notes_on_checks
from calinet_peft.report.results import Assessment, Evaluation, Reply
from calinet_peft.runtime.processes import check_same_job, is_main, together
from calinet_peft.runtime.progress import showing_progress
from calinet_peft.scoring import Answerer, make_scorer
from calinet_peft.scoring.base import Scorer
from calinet_peft.scoring.server import Server


def assess(
    model: Any,
    facts: FactSource,
    *,
    tokenizer: Any = None,
    templates: TemplateSource | None = None,
    first_token: bool = False,
    contrast: str = "relation",
    device: str | None = None,
    dtype: str | None = None,
    progress: bool = True,
    distributed: bool = False,
) -> Assessment:
    """Find the facts that a model has wrong.

    Args:
        model: A Hub name, a model folder, an adapter, or a loaded transformers or PEFT model.
        facts: A table's path or its rows, as `read_facts` takes them. For a wide table, give what that returns.
        tokenizer: By default, the one saved with the model.
        templates: Wordings that replace the built-in ones: a file, its rows, or {relation: [templates]}.
        first_token: Score only the answer's first token, as the paper's authors did.
        contrast: What CKA replaces to make a wrong statement: the "relation", or the "object".
        device: Where to load a named model. By default, the best device present.
        dtype: "float32", "bfloat16" or "float16", for a named model; or "int8" or "nf4", to load it in 8 or 4 bits.
        progress: Show progress bars on standard error.
        distributed: Share the work among the processes of `accelerate launch`, which must all make this call. Each
            gets the result. Without it, a call involves no other process.

    Raises:
        CaliNetError: Some input is wrong. The message says which, and how to mend it.
    """
    check_choice("contrast", contrast, Contrast)
    with together(distributed), showing_progress(progress and is_main()):
        inputs = Inputs.read(facts, templates)
        loaded = load(model, tokenizer, device, dtype)
        settings = settings_of(loaded, first_token=first_token, contrast=contrast, **inputs.tables())
        check_same_job(job_fingerprint(loaded, settings, inputs.facts))
        with loaded.at_rest():
            scorer = make_scorer(loaded.base, loaded.tokenizer)
            book = Phrasebook(inputs.templates, scorer.supports, inputs.facts, inputs.keep)
            found = assess_facts(scorer, inputs.facts, book, first_token, contrast)
    return Assessment(loaded.name, false_rate(found), found, settings, _notes(inputs, book, scorer))


def evaluate(
    model: Any,
    facts: FactSource,
    *,
    tokenizer: Any = None,
    templates: TemplateSource | None = None,
    keep: FactSource | None = None,
    seed: int = 0,
    endpoint: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    progress: bool = True,
    distributed: bool = False,
) -> Evaluation:
    """Measure a model on some facts; a model with an adapter, both without it and with it.

    A fact is asked in its row's prompt, or in all of its relation's `templates`, or else in the check wordings
    that `calibrate` uses.

    Args:
        keep: Facts that an adapter should have left right.
        seed: Seeds the choice of other prompts and of masked words.
        endpoint: The address of an OpenAI-compatible server, which then gets the prompts. `model` is its name for the
            model. Only answers are measured: there is no CKA, no perplexity and no comparison with a base.

    The other arguments are those of `assess`.
    """
    if endpoint is not None:
        inputs = Inputs.read(facts, templates)
        local = {"tokenizer": tokenizer, "keep": keep, "device": device, "dtype": dtype}
        with connect(model, endpoint, **local, distributed=distributed or None) as server, showing_progress(progress):
            return _evaluate_served(server, inputs)
    with together(distributed), showing_progress(progress and is_main()):
        inputs = Inputs.read(facts, templates, keep)
        loaded = load(model, tokenizer, device, dtype)
        if inputs.keep and loaded.adapted is None:
            raise CaliNetError(f"Facts to keep are compared without and with an adapter, and {loaded.name} has none.")
        settings = settings_of(loaded, seed=seed, **inputs.tables())
        check_same_job(job_fingerprint(loaded, settings, inputs.facts))
        with loaded.at_rest():
            scorer = make_scorer(loaded.base, loaded.tokenizer)
            gone, abstains = last_run(loaded)
            book = Phrasebook(inputs.templates, scorer.supports, inputs.facts, inputs.keep)
            eval_set = EvaluationSet.for_evaluation(
                scorer, book, inputs.facts, inputs.keep, gone, seed, loaded.adapted is not None
            )
            before, after = loaded.without_and_with(lambda: eval_set.run(scorer))
    return Evaluation(
        model_name=loaded.name,
        before=before.metrics if before else None,
        after=after.metrics,
        facts=compare_facts(inputs.facts, before, after),
        side_effects=compare_locality(before, after, abstains) if before else [],
        settings=settings,
        notes=[*_notes(inputs, book, scorer), *(notes_on_checks(eval_set, after, scorer.chats) if before else ())],
        removed=compare_removed(eval_set.removed, before, after) if before else [],
    )


def _evaluate_served(server: Server, inputs: Inputs) -> Evaluation:
    book = Phrasebook(inputs.templates, server.takes, inputs.facts)
    found = examine(server, inputs.facts, book)
    notes = ["A server gives no probabilities, so CKA and perplexities were not measured."]
    if not server.continues:
        notes.append("This server takes only chat messages, so only questions were asked.")
    return Evaluation(
        model_name=server.name,
        before=None,
        after=found.metrics,
        facts=compare_facts(inputs.facts, None, found),
        side_effects=[],
        settings=inputs.tables() | served_by(server),
        notes=[*notes, *notes_on(inputs.facts, book, None)],
    )


def ask(
    model: Any,
    prompt: str,
    *,
    system: str | None = None,
    tokenizer: Any = None,
    max_tokens: int = 12,
    endpoint: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    progress: bool = False,
) -> Reply:
    """Decode a model's answer; for a model with an adapter, also its answer without.

    Args:
        prompt: A sentence with [Y] for the blank, a sentence start, or a question.
        system: A system prompt for a chat model. With one, the prompt is sent as a message whatever its form.
        max_tokens: The longest answer to allow for. A chat model's reply always gets at least 256.
        endpoint: As in `evaluate`.

    The other arguments are those of `assess`.
    """
    parsed = Prompt(prompt.strip()) if system and prompt.strip() else Prompt.parse(prompt)
    if max_tokens < 1:
        raise CaliNetError(f"`max_tokens` is {max_tokens}. Give 1 or more.")
    lengths = max_tokens, max(max_tokens, WHOLE_REPLY)

    def put_to(scorer: Answerer) -> Prompt:
        if system or (parsed.question and scorer.chats):
            return message_to(scorer, prompt.strip(), (("system", system),) if system else ())
        return parsed

    if endpoint is not None:
        with connect(model, endpoint, tokenizer=tokenizer, device=device, dtype=dtype) as server:
            return Reply(prompt, answer_to(put_to(server), server.name, server, *lengths), None)
    loaded = load(model, tokenizer, device, dtype)
    with showing_progress(progress), loaded.at_rest():
        scorer = make_scorer(loaded.base, loaded.tokenizer)
        base_answer, answer = answers_to(put_to(scorer), loaded, scorer, *lengths)
    return Reply(prompt, answer, base_answer)


def _notes(inputs: Inputs, book: Phrasebook, scorer: Scorer) -> list[str]:
    return [*notes_on_twins(inputs.facts, book, scorer.tokens), *notes_on(inputs.facts, book, scorer.tokens)]
