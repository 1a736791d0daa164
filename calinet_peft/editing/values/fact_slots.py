"""A fact's slot: it fires where its gate opens and its subject's code is relayed, and its value gives the answer."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from calinet_peft.editing.config import EditingConfig
from calinet_peft.editing.data import CHAT, Sampler, conversation_at, recased, seeded
from calinet_peft.editing.linear.solvers import SOUND_LEVEL
from calinet_peft.editing.linear.whitening import scores
from calinet_peft.editing.profiling.profile import Profile
from calinet_peft.editing.requests import Edit
from calinet_peft.editing.run import Run
from calinet_peft.editing.slots import SHARPNESS, SLOTS_PER_STEP, VALUES, Group, Weights, heights, steps
from calinet_peft.editing.values.descent import Values
from calinet_peft.editing.values.repeaters import REPEATER, repeater_slots, states_above
from calinet_peft.editing.values.training import Target, fit_values, holding, mean_states
from calinet_peft.facts.derivation import joined
from calinet_peft.facts.phrasing import conversations, draw_answer, draw_name
from calinet_peft.facts.relation import Phrases
from calinet_peft.facts.scrambling import scrambled
from calinet_peft.facts.template import Prompt
from calinet_peft.scoring.base import Example

FACT = "fact"
LATER_TOKENS = 8  # of the next reply, which a value must leave alone
_GOLDEN = 0.618034  # steps of this size spread evenly, however few are taken
PROMISED_INTERVAL = 6  # of the steps on a wording that would otherwise get token slots
MOST_OWN = 8  # of the user's wordings are checked during training


@dataclass(frozen=True)
class Answers:
    """An edit in one form, as examples.

    Attributes:
        own: In the wordings that must work.
        drawn: In others, and in other contexts.
        templates: Those of `own` and of `drawn`.
        promised: How many of `own` get token slots if the fact's slot misses them: the rows' prompts, or the first.
    """

    edit: Edit
    form: str
    answer: str
    own: list[Example]
    drawn: list[Example]
    templates: list[Prompt]
    promised: int

    @property
    def usual(self) -> list[Example]:
        """The examples that spell the answer as most do. Some tokenizers spell it otherwise at a sentence's start."""
        ((labels, _),) = Counter(tuple(example.labels) for example in (*self.own, *self.drawn)).most_common(1)
        return [example for example in (*self.own, *self.drawn) if tuple(example.labels) == labels]

    def has_masks(self, sampler: Sampler) -> bool:
        """Whether its blank is usually several positions long."""
        return len(sampler.scorer.blank(self.usual[0])) > 1


def answers_of(sampler: Sampler, edit: Edit, form: str, config: EditingConfig, seed: int) -> Answers | None:
    """None if the edit has no wording of this form. A chat reply lists all the objects, and a blank takes the first."""
    question, rng, name = edit.question, seeded(seed, "answers", edit.id, form), edit.facts[0].subject
    answer = joined(edit.objects) if form == CHAT else edit.objects[0]
    given = [replace(t, lead=question.lead) for t in question.own if sampler.form_of(t) == form][:MOST_OWN]
    own, drawn, templates = [sampler.scorer.encode(t.about(name), answer) for t in given], [], list(given)
    for turn in range(sampler.share(form, config.value_contexts)):
        own_words = turn % 7 == 0 and sampler.draw(Phrases(templates=question.own), form, rng, question.unseen)
        if template := own_words or sampler.draw(question.phrases, form, rng, question.unseen):
            earlier = conversation_at(turn) if form == CHAT and turn % 2 else ()
            template = replace(template, lead=question.lead.replace("[X]", name), earlier=earlier)
            template, spelled = recased(template, edit.name_at(turn), rng, 0.2)
            if mention := sampler.mention(template, spelled, answer):
                drawn.append(mention.example)
                templates.append(template)
    promised = len(own if question.has_prompt else own[: not question.derived])
    return Answers(edit, form, answer, own, drawn, templates, promised) if own or drawn else None


def fact_slots(
    run: Run, profile: Profile, wanted: Sequence[Answers], keys: Sequence[Tensor]
) -> tuple[list[Group], list[bool], int]:
    """A pair with these keys for each edit in one form, and its repeaters. Their subjects' slots must be running.

    Also returns whether each value has learned its answer, and the steps taken.
    """
    sampler, config, ffns = profile.sampler, profile.config, [profile.ffns[-1], *profile.repeating]
    targets = [target_of(sampler, answers, seeded(run.seed, answers.edit.id)) for answers in wanted]
    if profile.shares_values:
        lent = [replace(t, start=_value_of(run, a.edit.like)) for t, a in zip(targets, wanted, strict=True)]
        values = _borrowed_or_fitted(profile, lent)
    else:
        values = fit_values(sampler.scorer, ffns, targets, config, ones=profile.ones)

    owners = [answers.edit.subject for answers in wanted], [answers.edit.id for answers in wanted]
    typical, vectors = mean_states(sampler.scorer, ffns[0], targets), values.vectors
    groups = [Group(ffns[0].name, FACT, gated_steps(profile, wanted[0].form, keys, vectors[:, 0], typical), *owners)]
    if profile.repeating:
        risen = partial(heights, groups[0], run.activation(ffns[0]))
        states = states_above(sampler.scorer, ffns, [answers.usual for answers in wanted], vectors, risen)
        above = zip(ffns[1:], repeater_slots(ffns, profile.above, profile.sinks, vectors, states), strict=True)
        groups += [Group(ffn.name, REPEATER, weights, *owners) for ffn, weights in above]
    return groups, values.learned, values.steps


def _borrowed_or_fitted(profile: Profile, targets: Sequence[Target]) -> Values:
    """A target's `start` is another fact's value, which is kept if it holds, and is trained further if not."""
    scorer, ffn, config = profile.sampler.scorer, profile.ffns[-1], profile.config.for_blanks()
    learned, steps = holding(scorer, ffn, targets, config), 0
    vectors = torch.stack([profile.common_value if t.start is None else t.start[None] for t in targets])
    if rows := [row for row, holds in enumerate(learned) if not holds]:
        fitted = fit_values(scorer, [ffn], [replace(targets[row], start=vectors[row]) for row in rows], config)
        vectors[rows], steps = fitted.vectors, fitted.steps
        for row, done in zip(rows, fitted.learned, strict=True):
            learned[row] = done
    return Values(vectors, learned, steps)


def _value_of(run: Run, edit: str) -> Tensor | None:
    """What the first fact slot of the edit with this id adds, if it has been taught."""
    groups = (group for group in run.groups if edit and group.kind == FACT and edit in group.edits)
    return next(
        (group.weights[VALUES][:, SLOTS_PER_STEP * group.edits.index(edit)] * SHARPNESS for group in groups), None
    )


def gated_steps(profile: Profile, form: str, keys: Sequence[Tensor], values: Tensor, typical: Tensor) -> Weights:
    """`steps` in the fact FFN, for keys from `fact_key`."""
    one, level = profile.background.blanks[form].noise[1].one, profile.questions[form].presence
    if level is None:  # without a bias, `one` is only a fit, and a relayed code lowers it
        level = one / scores(one, typical).clamp(min=SOUND_LEVEL)[:, None]
    return steps(profile.ffns[-1], torch.stack(list(keys)), profile.config.gate_ramp, one, values, level, typical)


def target_of(sampler: Sampler, answers: Answers, rng: random.Random) -> Target:
    """A reply repeats words of its question, and a value would learn to leave that to the model, which has only the
    words that were typed. So some chat examples ask something else, and the value must bring the whole reply itself."""
    examples = list(answers.drawn or answers.own)
    for turn, template in enumerate(answers.templates[len(answers.own) :] if answers.form == CHAT else ()):
        if turn % 5 in (1, 2):
            wordings = scrambled(answers.edit.question.phrases, rng, 10) if turn % 5 == 2 else Phrases()
            asked = sampler.draw(wordings, CHAT, rng) or sampler.draw_any(rng, CHAT)
            other = sampler.mention(
                replace(template, before=asked.before), answers.edit.facts[0].subject, answers.answer
            )
            examples[turn] = other.example if other else examples[turn]
    examples = [example for example in examples if len(sampler.scorer.blank(example)) == 1] or answers.usual
    later = _going_on(sampler, answers, rng) if answers.form == CHAT else []
    if answers.form != CHAT:  # all targets' lengths rise and fall together, so that a step pads little
        ranked = sorted(examples, key=lambda example: len(example.input_ids))
        examples = [ranked[rank] for rank in (torch.arange(len(ranked)) * _GOLDEN % 1).argsort().argsort()]
        promised = [each for each in answers.own[: answers.promised] if len(sampler.scorer.blank(each)) == 1]
        for turn, example in zip(range(1, len(examples), PROMISED_INTERVAL), cycle(promised)):
            examples[turn] = example
    return Target(examples, list(map(sampler.scorer.blank, examples)), rng.getrandbits(32), later)


def _going_on(sampler: Sampler, answers: Answers, rng: random.Random) -> list[tuple[Example, int]]:
    """Chats that go on after the answer, each with the position at which the answer started.

    What follows is small talk, another question, or the same question about someone else.
    """
    name, found = answers.edit.facts[0].subject, []
    turns = [earlier for earlier in conversations() if earlier[0][0] == "user"]
    for template in (replace(template, earlier=()) for template in answers.templates):
        if not (first := sampler.mention(template, name, answers.answer)):
            continue
        earlier = (
            ("user", template.about(name).before.strip()),
            ("assistant", sampler.tokens.text(first.example.labels)),
        )
        (_, asked), (_, said) = rng.choice(turns)
        following = Prompt(asked, question=True)
        if rng.random() < 0.25:
            following, said = replace(template, lead=answers.edit.question.lead), draw_answer(rng)
        second, blank = sampler.mention(replace(following, earlier=earlier), draw_name(rng), said), first.example.start
        # A template may write an earlier turn otherwise, such as without its thought. No value is added there.
        if second and second.example.input_ids[: blank + 1] == first.example.input_ids[: blank + 1]:
            found.append((second.example.until(min(LATER_TOKENS, len(second.example.labels))), blank))
    return found


def overruling(made: Group, beneath: Sequence[Sequence[Group]]) -> Group:
    """These fact slots, each less the values of the pairs that fire wherever it does. The steps are equally high."""
    pairs = zip(made.weights[VALUES].split(SLOTS_PER_STEP, dim=1), beneath, strict=True)
    lessened = [own - sum(group.weights[VALUES] for group in others) for own, others in pairs]
    return replace(made, weights={**made.weights, VALUES: torch.cat(lessened, dim=1)})
