"""A fact's slot: it fires where its gate opens and its subject's code is relayed, and its value gives the answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from calinet_peft.editing.activations import read_states
from calinet_peft.editing.codes import code_vector
from calinet_peft.editing.config import EditingConfig
from calinet_peft.editing.data import CHAT, Sampler, recased, seeded
from calinet_peft.editing.profile import Profile
from calinet_peft.editing.requests import Edit
from calinet_peft.editing.slots import Group, steps
from calinet_peft.editing.values import Target, fit_values
from calinet_peft.editing.whitening import scores
from calinet_peft.facts.phrasing import conversations
from calinet_peft.facts.relation import Phrases
from calinet_peft.facts.template import Prompt
from calinet_peft.scoring.base import Example

FACT = "fact"
MOST_OWN = 8  # of the user's wordings are checked during training
MATCHED_CONTEXTS = 16  # in which a key is matched to its gate
CODE_LEAD = 0.65  # by which a subject's own code is sure to outscore any other's
CLEARANCE = 1.5  # in logits, for wordings that open a gate wider than any that it was fitted to
SLACK = 1.0  # the most that a threshold is lowered for a wording that must work


@dataclass(frozen=True)
class Gate:
    """A key for raw states that scores a relation's wordings.

    Attributes:
        highest: The highest score of any blank.
        early: States at the wordings' other tokens. Its own words are those on which a gate scores wildest.
    """

    key: Tensor
    highest: float
    early: Tensor


@dataclass(frozen=True)
class Answers:
    """An edit in one form, as examples.

    Attributes:
        own: In the wordings that must work.
        drawn: In others, and in other contexts.
        templates: Those of `own` and of `drawn`.
    """

    edit: Edit
    form: str
    answer: str
    own: list[Example]
    drawn: list[Example]
    templates: list[Prompt]


def answers_of(sampler: Sampler, edit: Edit, form: str, config: EditingConfig, seed: int) -> Answers | None:
    """None if the edit has no wording of this form. A chat reply lists all the objects, and a blank takes the first."""
    question, rng, name = edit.question, seeded(seed, "answers", edit.id, form), edit.facts[0].subject
    *most, last = edit.objects
    answer = f"{', '.join(most)} and {last}" if most and form == CHAT else edit.objects[0]
    given = [replace(t, lead=question.lead) for t in question.own if sampler.form_of(t) == form][:MOST_OWN]
    own, drawn, templates = [sampler.scorer.encode(t.about(name), answer) for t in given], [], list(given)
    for turn in range(sampler.share(form, config.value_contexts)):
        own_words = turn % 7 == 0 and sampler.draw(Phrases(templates=question.own), form, rng, question.unseen)
        if template := own_words or sampler.draw(question.phrases, form, rng, question.unseen):
            # All edits take the same conversation at each turn, so that a batch reads it once.
            earlier = seeded("turn", turn).choice(conversations()) if form == CHAT and turn % 2 else ()
            template, spelled = recased(
                replace(template, lead=question.lead.replace("[X]", name), earlier=earlier), name, rng, 0.2
            )
            if mention := sampler.mention(template, spelled, answer):
                drawn.append(mention.example)
                templates.append(template)
    return Answers(edit, form, answer, own, drawn, templates) if own or drawn else None


def blank_states(profile: Profile, wanted: Sequence[Answers], relayed: bool) -> Sequence[Tensor]:
    """The fact FFN's input at the first blank of each one's own examples, and of a few that were drawn.

    Args:
        relayed: Whether their subjects' slots are running. If not, the blanks are steered as those would steer them.
    """
    lots = [[*answers.own, *answers.drawn[:MATCHED_CONTEXTS]] for answers in wanted]
    scorer, examples = profile.sampler.scorer, [example for lot in lots for example in lot]
    places = [scorer.blank(example)[:1] for example in examples]
    examples = [profile.sampler.up_to(example, place[0]) for example, place in zip(examples, places, strict=True)]
    forms = [answers.form for answers, lot in zip(wanted, lots, strict=True) for _ in lot]
    states = (
        read_states(scorer, profile.ffns[2:], examples, places)[0]
        if relayed
        else profile.read_blanks(examples, places, forms)
    )
    return states.split(list(map(len, lots)))


def fact_key(profile: Profile, answers: Answers, gate: Gate, number: int, plain: Tensor, coded: Tensor) -> Tensor:
    """A key that scores as the gate does where the code of this number is relayed, and is far below its ramp elsewhere.

    Args:
        plain, coded: From `blank_states`, without the subject's slots and with them.
    """
    blanks, (low, high) = profile.background.blanks[answers.form], profile.config.gate_ramp
    form, one = profile.sampler.forms.index(answers.form), blanks.noise[1].one
    readers, weight = profile.code.relayed[form], max(0, gate.highest - low + CLEARANCE) / CODE_LEAD
    deaf = gate.key - profile.code.echo[form] @ gate.key[:-1] @ readers  # to all codes
    key = deaf + weight * (code_vector(number) @ readers - one)
    key = blanks.confined(key[None], 1, low - weight / 3, gate.early)[0]

    arrived = scores(code_vector(number) @ readers, coded) > CODE_LEAD
    if not arrived.any():
        return key
    level, own = scores(one, coded), arrived & (torch.arange(len(coded)) < len(answers.own))
    shortfall = ((scores(gate.key, plain) - scores(key, coded)) / level)[arrived].median().clamp(max=weight / 4)
    needed = high + SLACK / 4 - (scores(key, coded) / level)[own]
    return key + torch.cat([needed.clamp(max=shortfall + SLACK), shortfall[None]]).max() * one


def fact_slots(profile: Profile, wanted: Sequence[Answers], keys: Tensor, seed: int) -> tuple[Group, list[bool], int]:
    """A pair for each edit in one form, with these keys. Their subjects' slots must be running.

    Also returns whether each value has learned its answer, and the steps taken.
    """
    scorer, config, ffn = profile.sampler.scorer, profile.config, profile.ffns[-1]
    targets = []
    for answers in wanted:
        examples = answers.drawn or answers.own
        places = [scorer.blank(example) for example in examples]
        targets.append(Target(examples, places, seeded(seed, answers.edit.id).getrandbits(32)))
    values = fit_values(scorer, ffn, targets, config)

    one = profile.background.blanks[wanted[0].form].noise[1].one
    weights, edits = steps(ffn, keys, config.gate_ramp, one, values.vectors), [answers.edit for answers in wanted]
    group = Group(ffn.name, FACT, weights, [edit.subject for edit in edits], [edit.id for edit in edits])
    return group, values.learned, values.steps
