"""Teach a batch of edits their answers: fact slots first, and then token slots for whatever those leave unsaid."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, product

import torch

from calinet_peft.editing.activations import read_states
from calinet_peft.editing.data import CHAT, seeded
from calinet_peft.editing.profiling.profile import Profile
from calinet_peft.editing.requests import Edit
from calinet_peft.editing.run import Run
from calinet_peft.editing.slots import Group, firing, select
from calinet_peft.editing.values.abstention import ABSTAIN
from calinet_peft.editing.values.fact_slots import FACT, Answers, answers_of, fact_slots, overruling, shares_values
from calinet_peft.editing.values.mask_slots import mask_slots
from calinet_peft.editing.values.token_slots import TOKEN, Guarded, at_answers, neighbours, token_slots, unsaid_labels
from calinet_peft.scoring.base import Example

InForm = tuple[str, str]  # an edit's id, and a form in which it is asked


def in_stages(
    run: Run, profile: Profile | None, taught: Sequence[Edit], pending: Sequence[Edit]
) -> dict[str, list[Edit]]:
    """The pending edits by the label of their stage, each of which needs the slots of those before it.

    Within a stage they go by length, since a batch takes as long as its longest answer.
    """
    lends = profile is not None and shares_values(profile)
    first = {each.objects: each.id for each in reversed([*taught, *pending]) if lends and not each.question.derived}
    stages: dict[str, list[Edit]] = {"Training values": [], "Training repeats": [], "Training confirmations": []}
    new, repeats, confirmations = stages.values()
    for each in sorted(pending, key=lambda each: run.sampler.scorer.length(each.objects[0])):
        like = first.get(each.objects, each.id)
        if each.overrules:
            confirmations.append(each)
        elif like == each.id:
            new.append(each)
        else:
            repeats.append(replace(each, like=like))
    return stages


def teach_facts(
    run: Run,
    profile: Profile | None,
    keys: Mapping[InForm, torch.Tensor],
    edits: Sequence[Edit],
    kept: Sequence[Edit],
    batch: Sequence[Edit],
) -> tuple[list[Group], int]:
    """A fact slot for each form of each edit, and then token slots for whatever those leave unsaid."""
    sampler, named = run.sampler, run.subject_slots(batch)
    named += [group for group in run.groups if group.kind == TOKEN]  # these may fire on any name
    drawn = (answers_of(sampler, each, form, run.config, run.seed) for form in sampler.forms for each in batch)
    wanted = {(answers.edit.id, answers.form): answers for answers in drawn if answers}
    with run.running([group for group in named if group.kind != ABSTAIN]):
        groups, learned, steps = _with_values(run, profile, wanted, keys) if profile else ([], {}, 0)
    with run.running(named):
        with run.running(groups):
            left = _unsaid(run, wanted, learned)
        unsaid, read = list(left.values()), partial(at_answers, sampler.scorer, run.ffns[-1])
        unvalued = [read(answers) if name in learned else None for name, answers in left.items()]
    if not unsaid:
        return groups, steps
    tokens, taken = _with_tokens(run, edits, kept, batch, unsaid, unvalued, groups, set())
    return groups + tokens, steps + taken


def mend(run: Run, edits: Sequence[Edit], kept: Sequence[Edit], lost: Sequence[Answers]) -> tuple[list[Group], int]:
    """Token slots for answers that have been taught, and the steps taken."""
    valued = {edit for group in run.groups if group.kind == FACT for edit in group.edits}
    with run.running(run.subject_slots([answers.edit for answers in lost])):
        read = partial(at_answers, run.sampler.scorer, run.ffns[-1])
        unvalued = [read(answers) if answers.edit.id in valued else None for answers in lost]
    disturbing = _subjects_firing(run, [example for answers in lost for example in answers.own])
    return _with_tokens(run, edits, kept, [], lost, unvalued, [], disturbing)


def _subjects_firing(run: Run, examples: Sequence[Example]) -> set[str]:
    """Those that have a slot which fires on these examples' inputs."""
    ffns = [ffn for ffn in run.ffns if ffn.stack == run.ffns[0].stack and any(g.module == ffn.name for g in run.groups)]
    if not ffns:
        return set()
    with run.running(run.groups):
        read = read_states(run.sampler.scorer, ffns, examples, [range(e.context, len(e.input_ids)) for e in examples])
    fired = (
        firing((group for group in run.groups if group.module == ffn.name), run.activation(ffn), states)
        for ffn, states in zip(ffns, read, strict=True)
    )
    return {subject for groups in fired for group in groups for subject in group.subjects}


def _with_tokens(
    run: Run,
    edits: Sequence[Edit],
    kept: Sequence[Edit],
    batch: Sequence[Edit],
    unsaid: Sequence[Answers],
    unvalued: Sequence[torch.Tensor | None],
    groups: Sequence[Group],
    disturbing: set[str],
) -> tuple[list[Group], int]:
    """`token_slots`, beside the batch's new `groups`. However large the table, its prompts name few of the subjects,
    and the slots of no others run, unless they are token slots or those of the `disturbing` subjects."""
    taught = {edit for group in run.groups for edit in group.edits}
    before = [each for each in edits if each.id in taught]
    others = [*batch, *seeded(run.seed, "answered").sample(before, min(len(before), run.config.token_other_edits))]
    table = sorted({each.subject for each in (*edits, *kept)})
    names = {each.subject for each in (*others, *(answers.edit for answers in unsaid))}
    names |= {name for answers in unsaid for name in neighbours(answers.edit.subject, table, run.config)}
    names |= set(seeded(run.seed, "named").sample(table, min(len(table), run.config.token_other_edits)))
    answered = _answered(run, [each for each in others if all(each.id != answers.edit.id for answers in unsaid)])
    guarded = Guarded(run.ordinary, answered, sorted(names), kept)
    named = [each for each in edits if each.subject in names]
    running = {*disturbing, *(subject for group in run.subject_slots(named) for subject in group.subjects)}
    with run.running([*select(run.groups, lambda kind, subject, _: kind == TOKEN or subject in running), *groups]):
        return token_slots(run, unsaid, unvalued, guarded)


def _with_values(
    run: Run, profile: Profile, wanted: Mapping[InForm, Answers], keys: Mapping[InForm, torch.Tensor]
) -> tuple[list[Group], dict[InForm, bool], int]:
    """The slots of those answers that have a key, whether each has been learned, and the steps taken.

    A chat reply is text too, so the slots for text are made first, and its value reckons with them.
    """
    groups, learned, steps = list[Group](), dict[InForm, bool](), 0
    for form, masks in product(reversed(run.sampler.forms), (False, True)):
        alike = (name for name, each in wanted.items() if (each.form, each.has_masks(run.sampler)) == (form, masks))
        if names := [name for name in alike if name in keys]:
            with run.running(groups):
                teach = mask_slots if masks else fact_slots
                made, done, taken = teach(run, profile, [wanted[n] for n in names], [keys[n] for n in names])
            if form == CHAT:
                made[0] = overruling(made[0], [_beneath(run, wanted[name].edit) for name in names])
            groups, steps = [*groups, *made], steps + taken
            learned |= dict(zip(names, done, strict=True))
    return groups, learned, steps


def _beneath(run: Run, edit: Edit) -> list[Group]:
    """The pairs that fire wherever this edit's does in a chat: one that abstains, and one that it overrules."""
    own = [group for group in run.groups if group.kind in (ABSTAIN, FACT) and edit.subject in group.subjects]
    abstaining = select(own, lambda kind, subject, _: (kind, subject) == (ABSTAIN, edit.subject))
    overruled = select(own, lambda kind, _, owner: (kind, owner) == (FACT, edit.overrules))
    return [*abstaining, *(group.only([len(group.edits) - 1]) for group in overruled[-1:])]  # that for text is earlier


def _answered(run: Run, edits: Sequence[Edit]) -> list[Example]:
    """A few examples of each."""
    few = replace(run.config, value_contexts=2)
    found = (answers_of(run.sampler, edit, form, few, run.seed) for edit in edits for form in run.sampler.forms)
    return [example for each in found if each for example in (*each.own[:1], *each.drawn)]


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
