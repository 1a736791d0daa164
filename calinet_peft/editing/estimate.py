"""The memory and the time that training will take, from a few passes of the model at hand.

The hyperparameters and the table say how many passes of each kind there will be, and of how many rows. Drawing
prompts, fitting keys and gates, the common value and token slots are left out, so an estimate errs on the low side.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice
from time import perf_counter

import torch
from torch import Tensor, nn

from calinet_peft.editing.activations import TOKENS_PER_BATCH, Batch, block_of, on_stream
from calinet_peft.editing.codes import outgrown
from calinet_peft.editing.config import EditingConfig
from calinet_peft.editing.data import Sampler, seeded
from calinet_peft.editing.paper import training as paper
from calinet_peft.editing.profiling import code_prompts
from calinet_peft.editing.profiling.background import TRIAL_CONTEXTS, candidate_layers
from calinet_peft.editing.profiling.profile import usable_layers
from calinet_peft.editing.requests import Edit
from calinet_peft.editing.slots import SLOTS_PER_STEP
from calinet_peft.editing.values.repeaters import repeater_ffns
from calinet_peft.editing.values.teaching import value_scale
from calinet_peft.facts.library import built_in_relations
from calinet_peft.facts.phrasing import draw_name
from calinet_peft.facts.template import Prompt
from calinet_peft.runtime.hardware import resident, rounded_bytes
from calinet_peft.runtime.memory import CPU, Allocations, in_bytes, when_parked
from calinet_peft.runtime.processes import portion, process_count
from calinet_peft.scoring.base import Example, Scorer
from calinet_peft.tuner.ffn import FFN, find_ffns

MOST_ROWS = 8  # that are measured at once
SAMPLES = 15  # prompts, of which the one of median length is measured
NEXT_TURN_TOKENS = 32
STATES_PER_PROMPT = 4  # that the background keeps: its blank, its name and about two others
WHITENING_MATRICES = 8  # of width x width in float64, that fitting one holds at once
_UNITS = ((86400, "days"), (3600, "hours"), (60, "minutes"), (1, "seconds"))

Bytes = Counter[torch.device]


@dataclass(frozen=True)
class Estimate:
    """What a run needs beside the model. The time is that of the model's passes, and is 0 if they were not timed."""

    memory: Bytes
    seconds: float

    def __str__(self) -> str:
        size, unit = next((each for each in _UNITS if self.seconds >= 2 * each[0]), _UNITS[-1])
        memory = " and ".join(f"{in_bytes(needed)} on {device}" for device, needed in self.memory.items())
        return f"{max(2, round(self.seconds / size))} {unit}, and {memory} beside the model"


@dataclass(frozen=True)
class _Cost:
    """Of one pass: its time, the most memory that it took, and what its result holds on to."""

    seconds: float
    peak: Bytes
    held: Bytes


def estimate_fact_slots(
    scorer: Scorer,
    edits: Sequence[Edit],
    lasting: Sequence[Edit],
    among: int,
    config: EditingConfig,
    profiled: bool,
    timed: bool,
) -> Estimate:
    """For teaching these edits to an adapter that has the `lasting` ones.

    Args:
        among: The highest number of a code that the adapter has had.
        profiled: The model has its background and its maps in the cache.
    """
    sampler, ffns = Sampler(scorer), find_ffns(scorer.model)
    layers, width, forms = usable_layers(sampler, ffns), ffns[0].width, len(sampler.forms)
    middle = layers[0] if layers else len(ffns) - 1
    key, fact = ffns[middle], ffns[min(middle + 2, len(ffns) - 1)]
    median = sorted(edits, key=lambda each: scorer.length(each.objects[0]))[len(edits) // 2]
    answer = median.objects[0]
    asked, answered = _typical(sampler, None), _typical(sampler, answer)

    def shares(prompts: int) -> int:
        return sum(sampler.share(form, prompts) for form in sampler.forms)

    def from_blank(examples: list[Example]) -> Batch:
        return Batch(scorer, examples, [scorer.blank(example).start for example in examples]).freeze(fact)

    def from_question(examples: list[Example]) -> Batch:
        return Batch(scorer, examples, None, fact.up).freeze(key)

    rows = max(1, TOKENS_PER_BATCH * scorer.batch_scale // (len(asked.input_ids) - asked.context))
    read = _cost(lambda examples: lambda: Batch(scorer, examples, None, fact.up).reach(fact), asked, rows, timed)
    per_prompt = read.seconds / rows
    subjects, questions = Counter(each.subject for each in edits), {each.question.common.name for each in edits}
    named = config.key_contexts + 3 * config.longer_contexts  # a tree of near misses costs about one whole prompt
    if scorer.reads_ahead:
        named = config.whole_contexts + config.brief_contexts * (1 + config.brief_misses) // 2
    known = {each.subject for each in lasting}
    everyone = known.union(subjects)
    keyed = everyone if outgrown(among, len(everyone)) else everyone - known
    prompts = len(keyed) * (named * (middle + 1) // (middle + 3) + 3 * forms * config.eraser_contexts)
    prompts += len(questions) * shares(config.gate_prompts + config.gate_near_misses * (1 + scorer.reads_ahead))
    peers = len(edits) // len(questions)
    prompts += sum(count * shares(2 * config.hunt_for(count, peers)) for count in subjects.values())

    rows = min(portion(len(edits)), config.batch_size(scorer.reads_ahead) * value_scale(scorer, median))
    context = _cost(lambda examples: partial(from_blank, examples), answered, rows, timed)
    step = _cost(lambda examples: partial(_step, from_blank(examples), fact), answered, rows, timed)
    batches, steps = len(edits) / rows, (config.value_streak + config.value_steps) / 2
    if not scorer.chats:  # a blank's value is soon learned, and a repeated answer seldom needs one of its own
        batches, steps = len({each.objects for each in edits}) / rows, 2 * config.blank_streak
    seconds = batches * (
        shares(min(config.value_contexts, int(steps))) * context.seconds + forms * steps * step.seconds
    )
    seconds = (seconds + prompts * per_prompt) / process_count()
    peak = context.peak | step.peak
    if scorer.chats:  # some steps also read the next turn
        longer = _typical(sampler, answer + " a" * NEXT_TURN_TOKENS)
        peak |= _cost(lambda examples: partial(_step, from_blank(examples), fact), longer, rows, False).peak
    memory = read.peak | (when_parked(_times(config.value_contexts, context.held)) + peak)

    if layers and not profiled:
        prompts = shares(len(built_in_relations()) * config.prompts_per_relation + config.other_prompts)
        states = STATES_PER_PROMPT * prompts + config.text_tokens
        prompts += (
            prompts // 2  # the blanks are read again once there is a code
            + config.steering_prompts
            + config.stranger_names * (middle + 1) // (middle + 3)
            + config.trial_subjects * 2 * TRIAL_CONTEXTS
            + config.text_tokens // len(asked.input_ids)
        )
        read_by_layer = 2 * 3 * states * width  # bfloat16. Joining the batches copies them
        fitting = 8 * width * (states + WHITENING_MATRICES * width)
        memory |= Counter({CPU: read_by_layer + max(read_by_layer, fitting)})

        rows = code_prompts.SUBJECTS_PER_BATCH * code_prompts.PROMPTS_PER_SUBJECT + code_prompts.HARD_PROMPTS
        block = block_of(scorer, ffns[middle + 1])
        context = _cost(lambda examples: partial(from_question, examples), asked, rows, timed)
        step = _cost(lambda examples: partial(_step, from_question(examples), key, block), asked, rows, timed)
        memory |= when_parked(_times(config.code_batches, context.held)) + step.peak
        seconds += prompts * per_prompt / process_count()
        seconds += 2 * config.code_batches * context.seconds
        seconds += (1.5 * config.code_steps + config.relay_steps) * step.seconds
    if layers:  # to be checked, the whole adapter is read from its file and copied into the model
        held, whole = adapter_bytes(sampler, lasting), adapter_bytes(sampler, [*lasting, *edits])
        memory |= Counter({CPU: whole}) + Counter({scorer.device: whole})
        memory += Counter({CPU: whole - held})
    embeddings = 4 * scorer.model.get_input_embeddings().weight.numel()  # a copy in float32 finds similar names
    return Estimate(memory + rounded_bytes(scorer.model) + Counter({CPU: embeddings}), seconds)


def adapter_bytes(sampler: Sampler, edits: Sequence[Edit]) -> int:
    """Of the slots for these edits in a model that has room for codes, less any mask slots and token slots."""
    ffns, forms = find_ffns(sampler.scorer.model), len(sampler.forms)
    fact = ffns[candidate_layers(ffns)[0] + 2]
    names = {(each.subject, name) for each in edits for name in (each.subject, *each.aliases)}
    pairs = len(names) * (1 if sampler.scorer.reads_ahead else 2)  # a key, and in a causal model one that cancels
    pairs += len({each.subject for each in edits}) * (2 * forms + 1)  # relays and erasers
    pairs += sum(1 if each.question.derived else forms for each in edits) * (1 + len(repeater_ffns(ffns, fact)))
    return 4 * pairs * SLOTS_PER_STEP * (2 + fact.gated) * fact.width


def estimate_paper_slots(
    scorer: Scorer, ffns: Sequence[FFN], examples: Sequence[Example], config: EditingConfig, timed: bool
) -> Estimate:
    """For the paper's recipe. Its cached states go to a file when they are large, so they are not counted."""
    example = sorted(examples, key=lambda each: len(each.input_ids))[len(examples) // 2]
    with resident(scorer.model.get_output_embeddings()):
        unembed = paper.unembed_after(scorer, ffns, example)
    rows, steps = paper.schedule(examples, unembed is not None, config)
    reading = len(next(scorer.batches([example] * len(examples))))
    read = _cost(lambda batch: partial(scorer.logits, batch), example, reading, timed)

    def on_cached_states(batch: list[Example]) -> None:
        assert unembed is not None
        with torch.enable_grad(), resident(scorer.model.get_output_embeddings()):
            stream = torch.ones(len(batch), ffns[0].width, device=scorer.device, requires_grad=True)
            torch.autograd.grad(unembed.logits(stream).logsumexp(1).sum(), stream)

    def through_model(batch: list[Example]) -> None:
        _step(Batch(scorer, batch, [0] * len(batch)), ffns[0])

    work = on_cached_states if unembed else through_model
    step = _cost(lambda batch: partial(work, batch), example, portion(rows), timed)
    return Estimate(read.peak | step.peak, portion(len(examples)) / reading * read.seconds + steps * step.seconds)


def _typical(sampler: Sampler, answer: str | None) -> Example:
    rng = seeded("estimate")
    drawn = (sampler.mention(sampler.draw_any(rng, sampler.forms[0]), draw_name(rng), answer) for _ in range(200))
    examples = sorted((each.example for each in islice(filter(None, drawn), SAMPLES)), key=lambda e: len(e.input_ids))
    return examples[len(examples) // 2] if examples else sampler.scorer.opening(Prompt("The cat sat on the ", "."))


def _step(batch: Batch, ffn: FFN, until: nn.Module | None = None) -> None:
    """Forwards to the logits or to the end of a layer, and backwards to this FFN."""
    nudge, ends = torch.zeros((), requires_grad=True), list[Tensor]()
    with torch.enable_grad(), ExitStack() as hooks:
        hooks.enter_context(ffn.down.register_forward_hook(lambda _, args, output: output + nudge))
        if until is not None:
            hooks.enter_context(on_stream(until, ends.append))
        logits = batch.run(until)
        torch.autograd.grad((ends[-1] if ends else logits.float()).logsumexp(-1).sum(), nudge)


def _cost(prepare: Callable[[list[Example]], Callable[[], object]], example: Example, rows: int, timed: bool) -> _Cost:
    """Of the work that `prepare` makes for a batch of such examples.

    A large batch is extrapolated from two small ones, which tell what a pass costs (such as fetching offloaded weights)
    from what each row adds.
    """
    if rows <= MOST_ROWS:
        return _measure(prepare([example] * rows), timed)
    one, many = (_measure(prepare([example] * count), timed) for count in (1, MOST_ROWS))
    share = (rows - 1) / (MOST_ROWS - 1)
    return _Cost(
        one.seconds + share * max(0, many.seconds - one.seconds),
        one.peak + _times(share, many.peak - one.peak),
        one.held + _times(share, many.held - one.held),
    )


@torch.no_grad()
def _measure(work: Callable[[], object], timed: bool) -> _Cost:
    """Counting allocations is slow, so the clock runs in a second pass, for which the first has warmed up."""
    with Allocations() as allocations:
        result = work()
    held = +allocations.held
    del result
    start = _now(allocations.peak)
    if timed:
        work()
    return _Cost((_now(allocations.peak) - start) * timed, allocations.peak, held)


def _now(devices: Iterable[torch.device]) -> float:
    for device in (each for each in devices if each != CPU):
        torch.accelerator.synchronize(device)
    return perf_counter()


def _times(factor: float, sizes: Bytes) -> Bytes:
    return Counter({device: int(factor * size) for device, size in sizes.items()})
