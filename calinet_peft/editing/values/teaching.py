"""Give each edit a fact slot for each form, with a value that is trained on its answer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, product

import torch

from calinet_peft.editing.data import CHAT
from calinet_peft.editing.profiling.profile import Profile
from calinet_peft.editing.requests import Edit
from calinet_peft.editing.run import Run
from calinet_peft.editing.slots import Group, select
from calinet_peft.editing.values.abstention import ABSTAIN
from calinet_peft.editing.values.fact_slots import FACT, answers_of, fact_slots, overruling
from calinet_peft.editing.values.mask_slots import mask_slots
from calinet_peft.facts.derivation import joined
from calinet_peft.scoring.base import Scorer

SHORT_ANSWER = 16  # tokens

InForm = tuple[str, str]  # an edit's id, and a form in which it is asked


def in_stages(run: Run, profile: Profile, taught: Sequence[Edit], pending: Sequence[Edit]) -> dict[str, list[Edit]]:
    """The pending edits by the label of their stage, each of which needs the slots of those before it.

    Within a stage they go by length, since a batch takes as long as its longest answer.
    """
    lends = profile.shares_values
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


def teach_values(
    run: Run, profile: Profile, keys: Mapping[InForm, torch.Tensor], taught: Sequence[Edit], pending: Sequence[Edit]
) -> dict[InForm, bool]:
    """Add the pending edits' slots to those of the `taught` ones, and say whether each value has been learned."""
    learned, teach = dict[InForm, bool](), partial(teach_facts, run, profile, keys)
    scale_of = partial(value_scale, run.sampler.scorer)
    for label, some in in_stages(run, profile, taught, pending).items():
        by_scale = groupby(sorted(some, key=scale_of), scale_of)
        batches = [batch for scale, alike in by_scale for batch in run.batches(list(alike), scale)]
        for groups, steps, outcomes in run.results(label, batches, teach):
            run.add(groups, steps)
            learned |= outcomes
    return learned


def value_scale(scorer: Scorer, edit: Edit) -> int:
    """By how much a batch of such edits is larger than on a CPU. Long answers fill a card in the usual numbers."""
    answer = joined(edit.objects) if scorer.chats else edit.objects[0]
    return scorer.batch_scale if scorer.length(answer) <= SHORT_ANSWER else 1


def teach_facts(
    run: Run, profile: Profile, keys: Mapping[InForm, torch.Tensor], batch: Sequence[Edit]
) -> tuple[list[Group], int, dict[InForm, bool]]:
    """The slots of each edit in each form that has a key, the steps taken, and whether each value has been learned.

    A chat reply is text too, so the slots for text are made first, and its value reckons with them.
    """
    groups, steps, learned, sampler = list[Group](), 0, dict[InForm, bool](), run.sampler
    keyed = ((each, form) for form in sampler.forms for each in batch if (each.id, form) in keys)
    drawn = (answers_of(sampler, each, form, run.config, run.seed) for each, form in keyed)
    wanted = {(answers.edit.id, answers.form): answers for answers in drawn if answers}
    named = [group for group in run.subject_slots(batch) if group.kind != ABSTAIN]
    for form, masks in product(reversed(sampler.forms), (False, True)):
        if names := [name for name, each in wanted.items() if (each.form, each.has_masks(sampler)) == (form, masks)]:
            with run.running([*named, *groups]):
                teach = mask_slots if masks else fact_slots
                made, done, taken = teach(run, profile, [wanted[n] for n in names], [keys[n] for n in names])
            if form == CHAT:
                made[0] = overruling(made[0], [_beneath(run, wanted[name].edit) for name in names])
            groups, steps = [*groups, *made], steps + taken
            learned |= dict(zip(names, done, strict=True))
    return groups, steps, learned


def _beneath(run: Run, edit: Edit) -> list[Group]:
    """The pairs that fire wherever this edit's does in a chat: one that abstains, and one that it overrules."""
    own = [group for group in run.groups if group.kind in (ABSTAIN, FACT) and edit.subject in group.subjects]
    abstaining = select(own, lambda kind, subject, _: (kind, subject) == (ABSTAIN, edit.subject))
    overruled = select(own, lambda kind, _, owner: (kind, owner) == (FACT, edit.overrules))
    return [*abstaining, *(group.only([len(group.edits) - 1]) for group in overruled[-1:])]  # that for text is earlier
