"""Slots that make a chat model admit that it does not know, where it would invent something about a new subject.

Such a slot is a fact slot whose gate is always open. Each of the subject's fact slots takes its value off
again, so a taught answer comes as it would without it.
"""

from collections.abc import Mapping, Sequence

import torch

from calinet_peft.editing.data import CHAT, seeded
from calinet_peft.editing.gates.fact_keys import Gate, fact_key
from calinet_peft.editing.profiling.profile import Profile
from calinet_peft.editing.requests import Edit, Question
from calinet_peft.editing.run import Run
from calinet_peft.editing.slots import Group
from calinet_peft.editing.values.fact_slots import answers_of, gated_steps, target_of
from calinet_peft.editing.values.training import fit_values, mean_states
from calinet_peft.facts.fact import ABSTENTION, Fact
from calinet_peft.facts.phrasing import everything_else
from calinet_peft.facts.relation import Phrases
from calinet_peft.facts.template import Prompt

ABSTAIN = "abstain"
_ANY_QUESTION = (Prompt("What about [X]? ", ".", question=True),)


def abstain_slots(
    run: Run, profile: Profile, numbers: Mapping[str, int], names: Sequence[str]
) -> tuple[list[Group], int]:
    """A pair for each of these subjects, and the steps taken."""
    sampler, config, ffn = run.sampler, run.config, profile.ffns[-1]
    question = Question("", _ANY_QUESTION, everything_else(), Phrases(), frozenset(), "")
    edits = [Edit(name, question, (ABSTENTION,), (Fact(name, "", ABSTENTION),), name) for name in names]
    drawn = [answers for edit in edits if (answers := answers_of(sampler, edit, CHAT, config, run.seed))]
    targets = [target_of(sampler, answers, seeded(run.seed, answers.edit.id)) for answers in drawn]
    with run.running(run.subject_slots(edits)):
        values = fit_values(sampler.scorer, [ffn], targets, config, ones=profile.ones)
        typical = mean_states(sampler.scorer, ffn, targets)

    one, none = profile.background.blanks[CHAT].noise[1].one, torch.empty(0, ffn.width)
    gate, owners = Gate(config.open_gate * one, profile.questions[CHAT].states, none), [a.edit.subject for a in drawn]
    keys = [fact_key(profile, CHAT, gate, numbers[name], none) for name in owners]
    weights = gated_steps(profile, CHAT, keys, values.vectors[:, 0], typical)
    return [Group(ffn.name, ABSTAIN, weights, owners)], values.steps
