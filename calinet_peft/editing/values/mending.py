"""Give token slots to whatever the fact slots leave unsaid.

This waits until every fact has its value, since a token's key must be fitted against the answers of them all.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, product

import torch
from torch import Tensor

from calinet_peft.editing.activation_cache import ActivationCache, joined
from calinet_peft.editing.activations import read_states
from calinet_peft.editing.data import seeded
from calinet_peft.editing.requests import Edit
from calinet_peft.editing.run import Run
from calinet_peft.editing.slots import Group, firing, select
from calinet_peft.editing.values.fact_slots import FACT, Answers, answers_of
from calinet_peft.editing.values.losses import lost_answers
from calinet_peft.editing.values.teaching import InForm
from calinet_peft.editing.values.token_slots import (
    TOKEN,
    Answered,
    Guarded,
    at_answers,
    label_places,
    neighbours,
    token_slots,
    unsaid_labels,
)
from calinet_peft.scoring.base import Example

GUARDED_CONTEXTS = 2  # of each answer, beside its first wording and its rows' own prompts


def mend(
    run: Run,
    edits: Sequence[Edit],
    kept: Sequence[Edit],
    pending: Sequence[Edit],
    learned: Mapping[InForm, bool],
    before: Sequence[Group],
) -> None:
    """Add token slots for the pending edits in many wordings, and then for any edit's promised ones.

    Args:
        pending: Those of the `edits` that this run teaches.
        learned: For each of them that has a value, whether it has learned its answer.
        before: The slots that the adapter had.
    """
    lasting, count = {each.id for each in edits} - {each.id for each in pending}, len(run.groups)
    lost = lost_answers(run, edits, lasting, before)
    done = {name for name, holds in learned.items() if holds} - {(each.edit.id, each.form) for each in lost}
    left = ((edit, form) for edit, form in product(pending, run.sampler.forms) if (edit.id, form) not in done)
    wanted = list(filter(None, (answers_of(run.sampler, edit, form, run.config, run.seed) for edit, form in left)))
    if not (wanted or lost):
        return
    wanted.sort(key=lambda each: run.sampler.scorer.length(each.answer))  # a batch takes as long as its longest
    teach = partial(_with_tokens, run, edits, kept, _answered(run, edits))
    run.in_batches("Training tokens", wanted, partial(teach, learned))
    lost = lost_answers(run, edits, lasting, before) if len(run.groups) > count else lost
    valued = {edit for group in run.groups if group.kind == FACT for edit in group.edits}
    with_values = {(each.edit.id, each.form): True for each in lost if each.edit.id in valued}
    run.in_batches("Mending losses", lost, partial(teach, with_values))


def _answered(run: Run, edits: Sequence[Edit]) -> Answered:
    """From a few examples of each edit in each form."""
    sampler, few = run.sampler, replace(run.config, value_contexts=GUARDED_CONTEXTS)

    def read(batch: Sequence[Edit]) -> tuple[Tensor, list[tuple[int, bool]]]:
        drawn = (answers_of(sampler, edit, form, few, run.seed) for edit in batch for form in sampler.forms)
        found = list(filter(None, drawn))
        firm = [example for each in found for example in each.own[: max(1, each.promised)]]
        examples = [*firm, *(example for each in found for example in each.drawn)]
        with run.running(_slots_about(run, batch, set())):
            states = read_states(sampler.scorer, run.ffns[-1:], examples, list(map(label_places, examples)))[0]
        return states, [(label, row < len(firm)) for row, example in enumerate(examples) for label in example.labels]

    states, notes = ActivationCache(), list[tuple[int, bool]]()
    for some, due in run.results("Reading the answers", run.batches(edits), read):
        states.append(some)
        notes += due
    labels, is_firm = torch.tensor(notes).T
    return Answered(joined(states.parts), labels, is_firm.bool())


def _with_tokens(
    run: Run,
    edits: Sequence[Edit],
    kept: Sequence[Edit],
    answered: Answered,
    learned: Mapping[InForm, bool],
    batch: Sequence[Answers],
) -> tuple[list[Group], int]:
    """`token_slots`, for what is unsaid of these answers."""
    table, taught = sorted({each.subject for each in (*edits, *kept)}), [answers.edit for answers in batch]
    names = {name for edit in taught for name in (edit.subject, *neighbours(edit.subject, table, run.config))}
    names |= set(seeded(run.seed, "named").sample(table, min(len(table), run.config.token_other_names)))
    guarded = Guarded(run.ordinary, answered, sorted(names), kept)
    disturbing = _subjects_firing(run, [example for answers in batch for example in answers.own[: answers.promised]])
    slots = _slots_about(run, [each for each in edits if each.subject in names], disturbing)
    with run.running(slots):
        left = _unsaid(run, {(answers.edit.id, answers.form): answers for answers in batch}, learned)
    if not left:
        return [], 0
    with run.running(run.subject_slots(taught)):
        read = partial(at_answers, run.sampler.scorer, run.ffns[-1])
        unvalued = [read(answers) if name in learned else None for name, answers in left.items()]
    with run.running(slots):
        return token_slots(run, list(left.values()), unvalued, guarded)


def _slots_about(run: Run, edits: Sequence[Edit], more: set[str]) -> list[Group]:
    """Those that may fire on prompts about these edits' subjects or on `more`. A token slot may on any name."""
    subjects = more | {subject for group in run.subject_slots(edits) for subject in group.subjects}
    return select(run.groups, lambda kind, subject, _: kind == TOKEN or subject in subjects)


def _subjects_firing(run: Run, examples: Sequence[Example]) -> set[str]:
    """Those that have a slot, other than a token slot, which fires on these examples' inputs."""
    modules = {group.module for group in run.groups if group.kind != TOKEN}
    ffns = [ffn for ffn in run.ffns if ffn.stack == run.ffns[0].stack and ffn.name in modules]
    if not (ffns and examples):
        return set()
    with run.running(run.groups):
        read = read_states(run.sampler.scorer, ffns, examples, [range(e.context, len(e.input_ids)) for e in examples])
    fired = (
        firing((group for group in run.groups if group.module == ffn.name), run.activation(ffn), states)
        for ffn, states in zip(ffns, read, strict=True)
    )
    return {subject for groups in fired for group in groups for subject in group.subjects}


def _unsaid(run: Run, wanted: Mapping[InForm, Answers], learned: Mapping[InForm, bool]) -> dict[InForm, Answers]:
    """The examples that token slots must mend. A wording that the gate misses is the gate's loss, and is left out."""
    contexts = run.config.token_contexts
    few = {
        name: replace(each, drawn=each.drawn[:contexts], templates=each.templates[: len(each.own) + contexts])
        for name, each in wanted.items()
    }

    def unsaid(asked: Mapping[InForm, Sequence[Example]]) -> dict[InForm, list[list[int]]]:
        labels = iter(unsaid_labels(run.sampler.scorer, list(chain(*asked.values())), run.config))
        return {name: [next(labels) for _ in examples] for name, examples in asked.items()}

    valued = {name: each for name, each in few.items() if name in learned}
    first = unsaid({n: a.own[: a.promised] if learned[n] else [*a.own, *a.drawn] for n, a in valued.items()})
    failed = {name: each for name, each in valued.items() if any(first[name])}
    for name, drawn in unsaid({name: each.drawn for name, each in failed.items() if learned[name]}).items():
        each, count = failed[name], len(failed[name].own)
        rows = [row for row, labels in enumerate(drawn) if each.drawn[row].answer.start not in labels]
        templates = each.templates[:count] + [each.templates[count + row] for row in rows]
        failed[name] = replace(each, drawn=[each.drawn[row] for row in rows], templates=templates)
    return {name: failed.get(name, each) for name, each in few.items() if name in failed or name not in valued}
