"""A stand-in for any subject's slots, with which the fact FFN's input is read for the gates.

A gate only ever meets states that a subject's slots have changed: the flag has drawn attention to the name, and the
relay has steered the blank and written a code there. Gates are shared by all subjects, so they are fitted to states in
which the same has been done by hand, with the mean erasers and a random code.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from calinet_peft.editing.activations import Places, read_states
from calinet_peft.editing.codes import FLAG, MOST_SUBJECTS, Code, code_vector, erasers
from calinet_peft.editing.config import EditingConfig
from calinet_peft.editing.data import Mention, Sampler, recased, seeded, with_article
from calinet_peft.editing.intervention import Intervention
from calinet_peft.editing.linear.vetoes import Veto, presence_key
from calinet_peft.editing.linear.whitening import Whitening, within_groups
from calinet_peft.editing.profiling.background import Background
from calinet_peft.editing.profiling.steering import height_in
from calinet_peft.facts.library import built_in_relations
from calinet_peft.facts.phrasing import draw_name, everything_else
from calinet_peft.tuner.ffn import FFN

OTHER = -1  # in place of a built-in relation's number
OWN_TOKEN_SHARE = 0.99  # the rest keeps a gate's scores on other tokens within the reach of a veto


@dataclass(frozen=True)
class StandIn:
    """`erasers`, (forms + 1, width), are for the relay FFN's output: at each form's blanks, and last at the name."""

    sampler: Sampler
    ffns: Sequence[FFN]
    code: Code
    erasers: Tensor

    def read(self, mentions: Sequence[Mention], places: Places, forms: Sequence[str], label: str = "") -> Tensor:
        """The fact FFN's input at these positions, as if the names were edited subjects with relays for these forms."""
        sampler, code, examples = self.sampler, self.code, [mention.example for mention in mentions]
        names = [[] if (place := sampler.key_place(mention)) is None else [place] for mention in mentions]
        relayed, copies = list[Sequence[int]](), torch.zeros(len(mentions), self.ffns[1].width)
        for row, (example, name, form) in enumerate(zip(examples, names, forms, strict=True)):
            after = range(name[0] + 1 if name else example.start, len(example.input_ids))
            relayed.append(sampler.scorer.blank(example) if sampler.has_own_token(form) else after)
            number, drawn = sampler.forms.index(form), code_vector(sum(example.input_ids) % MOST_SUBJECTS)
            copy = drawn @ code.relay[number] + code.steering[number] + self.erasers[number] * len(name)
            copies[row] = height_in(example) * copy
        added: list[tuple[FFN, Tensor, Places]] = [
            (self.ffns[0], code.write[FLAG].expand_as(copies), names),
            (self.ffns[1], self.erasers[-1].expand_as(copies), names),
            (self.ffns[1], copies, relayed),
        ]
        return read_states(sampler.scorer, self.ffns[2:], examples, places, label, added=added)[0]


def mean_erasers(sampler: Sampler, ffns: Sequence[FFN], code: Code, config: EditingConfig) -> Tensor:
    """What takes the flag's mean change off the stream, for `StandIn`."""
    rng = seeded("stand-in")
    drawn = [
        (number, mention.example, place)
        for number, form in enumerate(sampler.forms)
        for _ in range(8 * config.eraser_contexts)
        if (mention := sampler.mention(replace(sampler.draw_any(rng, form), earlier=()), draw_name(rng)))
        and (place := sampler.key_place(mention)) is not None
    ]
    forms, examples, places = map(list, zip(*drawn, strict=True))
    intervention = Intervention(sampler.scorer, ffns, examples, forms, places)
    own = intervention.mask([[place] for place in places])[..., None]
    blanks = intervention.mask([sampler.scorer.blank(example) for example in examples])[..., None] * (1 - own)
    firing = torch.cat([blanks * functional.one_hot(torch.tensor(forms), len(sampler.forms))[:, None], own], dim=2)
    change, where = intervention.run(1, own * code.write[FLAG])[1] - intervention.run(1)[1], firing.sum(2)
    mean = erasers(change.flatten(0, 1), firing.flatten(0, 1), where.flatten())
    return -mean / intervention.gain(1, where, float(code.write.std()))


@dataclass(frozen=True)
class Questions:
    """The fact FFN's input at the blanks of the built-in prompts of one form. They are every gate's negatives.

    Attributes:
        relations: The number of the built-in relation that each asks about, or OTHER.
        texts: The template of each.
        whitening: It evens out what varies between wordings of one relation.
        veto: It tells these blanks from other tokens, and from blanks that no relay has reached.
        presence: A key that scores 1 on these blanks and about 0 on all those. As the `level` of a step, it keeps
            the step low where its key fires by mistake. Neither exists where any token may be a blank.
    """

    states: Tensor
    relations: Tensor
    texts: list[str]
    whitening: Whitening
    veto: Veto | None
    presence: Tensor | None

    def means(self) -> Tensor:
        """Each built-in relation's mean whitened state, and last that of all the blanks, (relations + 1, width)."""
        whitened = self.whitening(self.states)[:, :-1]
        found = torch.stack([whitened[self.relations == i].mean(0) for i in range(len(built_in_relations()))])
        return torch.cat([found.nan_to_num(), whitened.mean(0, keepdim=True)])


def read_built_in(stand_in: StandIn, background: Background, form: str, config: EditingConfig) -> Questions:
    sampler, rng, drawn = stand_in.sampler, seeded("built-in", form), list[tuple[Mention, int, str]]()
    numbers = list(range(len(built_in_relations()))) * sampler.share(form, config.prompts_per_relation)
    for number in numbers + [OTHER] * sampler.share(form, config.other_prompts):
        relation = None if number == OTHER else built_in_relations()[number]
        if template := sampler.draw(relation.phrases if relation else everything_else(), form, rng):
            name = draw_name(rng, relation.subjects if relation else ())
            template, name = recased(with_article(template, rng), name, rng)
            if (mention := sampler.mention(template, name)) and mention.place is not None:
                drawn.append((mention, number, str(template)))
    mentions, numbers, texts = map(list, zip(*drawn, strict=True))
    places = [[rng.choice(sampler.scorer.blank(mention.example))] for mention in mentions]
    states, relations = (
        stand_in.read(mentions, places, [form] * len(places), "Reading questions"),
        torch.tensor(numbers),
    )
    nuisance = within_groups(states[relations != OTHER], relations[relations != OTHER])
    share = {"share": OWN_TOKEN_SHARE} if sampler.has_own_token(form) else {}
    whitening = Whitening.fit(torch.cat([states, background.elsewhere]), stand_in.ffns[0].biased, nuisance, **share)
    if not sampler.has_own_token(form):
        return Questions(states, relations, texts, whitening, None, None)
    others, biased = torch.cat([background.elsewhere, background.blanks[form].unsteered]), stand_in.ffns[0].biased
    veto = Veto.fit(Whitening.fit(states, biased), others)
    return Questions(states, relations, texts, whitening, veto, presence_key(states, others, biased))
