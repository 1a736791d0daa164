"""Teach a batch of edits their answers: fact slots first, and then token slots for whatever those leave unsaid."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import torch

from calinet_peft.editing.data import CHAT, seeded
from calinet_peft.editing.profiling.profile import Profile
from calinet_peft.editing.requests import Edit
from calinet_peft.editing.run import Run
from calinet_peft.editing.slots import Group, select
from calinet_peft.editing.values.abstention import ABSTAIN
from calinet_peft.editing.values.fact_slots import FACT, Answers, answers_of, fact_slots, overruling
from calinet_peft.editing.values.mask_slots import mask_slots
from calinet_peft.editing.values.token_slots import TOKEN, Guarded, at_answers, token_slots, unsaid_labels
from calinet_peft.scoring.base import Example

InForm = tuple[str, str]  # an edit's id, and a form in which it is asked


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
            left = {name: found for name, each in wanted.items() if (found := _unsaid(run, each, learned.get(name)))}
        unsaid, read = list(left.values()), partial(at_answers, sampler.scorer, run.ffns[-1])
        unvalued = [read(answers) if name in learned else None for name, answers in left.items()]
    if not unsaid:
        return groups, steps
    tokens, taken = _with_tokens(run, edits, kept, batch, unsaid, unvalued, groups)
    return groups + tokens, steps + taken


def mend(run: Run, edits: Sequence[Edit], kept: Sequence[Edit], lost: Sequence[Answers]) -> tuple[list[Group], int]:
    """Token slots for answers that have been taught, and the steps taken."""
    valued = {edit for group in run.groups if group.kind == FACT for edit in group.edits}
    with run.running(run.subject_slots([answers.edit for answers in lost])):
        read = partial(at_answers, run.sampler.scorer, run.ffns[-1])
        unvalued = [read(answers) if answers.edit.id in valued else None for answers in lost]
    return _with_tokens(run, edits, kept, [], lost, unvalued)


def _with_tokens(
    run: Run,
    edits: Sequence[Edit],
    kept: Sequence[Edit],
    batch: Sequence[Edit],
    unsaid: Sequence[Answers],
    unvalued: Sequence[torch.Tensor | None],
    groups: Sequence[Group] = (),
) -> tuple[list[Group], int]:
    """`token_slots`, with the batch's new `groups` running beside all others."""
    names = list(dict.fromkeys(each.subject for each in (*edits, *kept)))
    guarded = Guarded(run.ordinary, _answered(run, edits, batch, {each.edit.id for each in unsaid}), names, kept)
    with run.running([*run.groups, *groups]):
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
    abstaining = select(run.groups, lambda kind, subject, _: (kind, subject) == (ABSTAIN, edit.subject))
    overruled = select(run.groups, lambda kind, _, owner: (kind, owner) == (FACT, edit.overrules))
    return [*abstaining, *(group.only([len(group.edits) - 1]) for group in overruled[-1:])]  # that for text is earlier


def _answered(run: Run, edits: Sequence[Edit], batch: Sequence[Edit], unsaid: set[str]) -> list[Example]:
    """Some examples of the batch's other edits, and of those that were taught before it."""
    taught = {edit for group in run.groups for edit in group.edits}
    before = [each for each in edits if each.id in taught]
    others = [*batch, *seeded(run.seed, "answered").sample(before, min(len(before), run.config.token_other_edits))]
    few = replace(run.config, value_contexts=2)
    found = (
        answers_of(run.sampler, e, f, few, run.seed) for e in others for f in run.sampler.forms if e.id not in unsaid
    )
    return [example for each in found if each for example in (*each.own[:1], *each.drawn)]


def _unsaid(run: Run, answers: Answers, learned: bool | None) -> Answers | None:
    """The examples that token slots must mend. A wording that the gate misses is the gate's loss, and is left out."""
    count, contexts = len(answers.own), run.config.token_contexts
    answers = replace(answers, drawn=answers.drawn[:contexts], templates=answers.templates[: count + contexts])
    if learned is None:
        return answers
    unsaid = partial(unsaid_labels, run.sampler.scorer, config=run.config)
    if not any(unsaid(answers.own[: answers.promised] if learned else [*answers.own, *answers.drawn])):
        return None
    drawn = unsaid(answers.drawn)
    rows = [i for i, labels in enumerate(drawn) if answers.drawn[i].answer.start not in labels or not learned]
    templates = answers.templates[:count] + [answers.templates[count + i] for i in rows]
    return replace(answers, drawn=[answers.drawn[i] for i in rows], templates=templates)
