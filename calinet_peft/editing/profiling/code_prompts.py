"""The prompts on which the maps of codes are trained. They are about random names."""

import random
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from calinet_peft.editing.activations import Batch
from calinet_peft.editing.data import CHAT, Mention, Sampler
from calinet_peft.editing.profiling.hop import Hop
from calinet_peft.facts.phrasing import draw_answer, draw_name, earlier_turn
from calinet_peft.scoring.base import Example
from calinet_peft.tuner.ffn import FFN

SUBJECTS_PER_BATCH, PROMPTS_PER_SUBJECT, HARD_PROMPTS = 3, 4, 6
ANSWER_TOKENS = 4
LOUD_SHARE = 0.35  # of the names in earlier turns override


@dataclass(frozen=True)
class Case:
    """An example, with where each of the two subjects is named, and which of those places override a shorter name."""

    example: Example
    asked: Sequence[int]
    earlier: Sequence[int] = ()
    overriding: Sequence[int] = ()


def plain_cases(sampler: Sampler, form: str, rng: random.Random) -> list[Case]:
    """A few prompts each about a few subjects. They share what comes before them, which then runs once."""
    first, cases = sampler.draw_any(rng, form), list[Case]()
    while len(cases) < SUBJECTS_PER_BATCH * PROMPTS_PER_SUBJECT:
        name, own = draw_name(rng), list[Case]()
        for _ in range(3 * PROMPTS_PER_SUBJECT):
            template = replace(sampler.draw_any(rng, form), earlier=first.earlier)
            answer = None if sampler.scorer.reads_ahead else draw_answer(rng)  # whose tokens attend to the blank
            mention = sampler.mention(template, name, answer)
            if mention and (place := sampler.key_place(mention)) is not None:
                labels = len(mention.example.labels)
                own.append(Case(mention.example.until(min(labels, ANSWER_TOKENS) if answer else labels), [place]))
            if len(own) == PROMPTS_PER_SUBJECT:
                cases += own
                break
        else:
            first = replace(first, earlier=())  # which may have left no room
    return cases


def hard_cases(sampler: Sampler, form: str, rng: random.Random) -> list[Case]:
    """Another subject was named earlier, or the name begins with another subject's. Half of them ask about neither.

    The earlier name may be one that overrides, and it must fade with its turn like any other.
    """
    cases = list[Case]()
    lengthened = not sampler.scorer.reads_ahead and rng.random() < 0.25
    while len(cases) < HARD_PROMPTS:
        other, template = draw_name(rng), replace(sampler.draw_any(rng, form), earlier=())
        name = sampler.longer(other, rng) if lengthened else draw_name(rng)
        if not lengthened and form == CHAT:
            template = replace(template, earlier=earlier_turn(other, rng))
        elif not lengthened:
            template = template.following(earlier_turn(other, rng)[1][1])
        mention = sampler.mention(template, name)
        if not (mention and mention.place and (found := sampler.find(mention.example, other)[:1]) and found[0]):
            continue
        if found[0] < mention.place:
            found = [sampler.key_place(Mention(mention.example, found[0], other)) or 0]
            asked = [sampler.key_place(mention) or 0] * (lengthened or len(cases) % 2)
            cases.append(
                Case(mention.example, asked, found, asked if lengthened else found * (rng.random() < LOUD_SHARE))
            )
    return cases


class Prompts:
    """Cases in a batch, with a `Hop` between each two of these FFNs. Masks are (rows, positions)."""

    def __init__(self, sampler: Sampler, ffns: Sequence[FFN], form: str, cases: Sequence[Case]) -> None:
        self.form = sampler.forms.index(form)
        scorer, self.examples = sampler.scorer, [case.example for case in cases]
        cached = min(min(case.example.context, *case.asked, *case.earlier) for case in cases)
        batch = Batch(scorer, self.examples, [cached] * len(cases), ffns[-1].up)
        self.hops: list[Hop] = []
        for writer, reader in pairwise(ffns):  # each copy is frozen one layer higher than the last
            self.hops.append(Hop(batch := copy(batch), writer, reader))

        def mask(places: Sequence[Sequence[int]]) -> Tensor:
            return batch.mask(places, self.hops[0].below.fetch())

        self.named = torch.stack([mask([c.asked for c in cases]), mask([c.earlier for c in cases])], dim=2)
        self.overriding = mask([case.overriding for case in cases])
        self.blanks = mask([scorer.blank(example) for example in self.examples])
        self.tokens = mask([range(cached, len(example.input_ids)) for example in self.examples])
        # Where each form's readers may fire, (rows, positions, forms).
        ordinary = self.tokens - self.blanks * sampler.has_own_token(form)
        places = (self.blanks * (each == form) if sampler.has_own_token(each) else ordinary for each in sampler.forms)
        self.readable = torch.stack(list(places), dim=2)
