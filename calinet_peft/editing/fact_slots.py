"""A fact's slot: it fires where its gate's tag and its subject's code meet, and its value gives the answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from calinet_peft.editing.config import EditingConfig
from calinet_peft.editing.data import CHAT, Sampler, recased, seeded
from calinet_peft.editing.profile import Profile
from calinet_peft.editing.requests import Edit
from calinet_peft.editing.slots import Group, steps
from calinet_peft.editing.tags import Tag, fact_keys
from calinet_peft.editing.values import Target, fit_values
from calinet_peft.facts.phrasing import conversations
from calinet_peft.facts.relation import Phrases
from calinet_peft.facts.template import Prompt
from calinet_peft.scoring.base import Example

FACT = "fact"
MOST_OWN = 8  # of the user's wordings are checked during training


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


def fact_slots(
    profile: Profile, wanted: Sequence[tuple[Answers, Tag, int]], seed: int
) -> tuple[Group, list[bool], int]:
    """A pair for each edit in one form, given its tag and its subject's number. Their keys and gates must be running.

    Also returns whether each value has learned its answer, and the steps taken.
    """
    scorer, config, ffn = profile.sampler.scorer, profile.config, profile.ffns[1]
    targets = []
    for answers, _, _ in wanted:
        examples = answers.drawn or answers.own
        places = [scorer.blank(example) for example in examples]
        targets.append(Target(examples, places, seeded(seed, answers.edit.id).getrandbits(32)))
    values = fit_values(scorer, ffn, targets, config)

    keys = fact_keys(profile, [tag for _, tag, _ in wanted], [number for *_, number in wanted])
    one = profile.background.blanks[wanted[0][0].form].noise[1].one
    weights, edits = steps(ffn, keys, config.fact_ramp, one, values.vectors), [answers.edit for answers, *_ in wanted]
    group = Group(ffn.name, FACT, weights, [edit.subject for edit in edits], [edit.id for edit in edits])
    return group, values.learned, values.steps
