"""A stand-in for any subject's slots, with which the fact FFN's input is read for the gates.

A gate only ever meets states that slots have changed: the flag has drawn attention to the name, the blank has been
steered, and a relay has written a code there. Gates are shared by all subjects, so they are fitted to states in which
the same has been done by hand, with the mean erasers and a random code.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from calinet_peft.editing.activations import Places, read_states
from calinet_peft.editing.codes import FLAG, MOST_SUBJECTS, OVERRIDE, SIZE, Code, code_vector, erasers
from calinet_peft.editing.config import EditingConfig
from calinet_peft.editing.data import Mention, Sampler, recased, seeded, with_article
from calinet_peft.editing.intervention import Intervention
from calinet_peft.editing.linear.solvers import level_key
from calinet_peft.editing.linear.vetoes import Veto, level_between
from calinet_peft.editing.linear.whitening import Whitening, scores, within_groups
from calinet_peft.editing.profiling.background import Background
from calinet_peft.editing.profiling.sink import Sink
from calinet_peft.editing.profiling.steering import height_in
from calinet_peft.facts.library import built_in_relations
from calinet_peft.facts.phrasing import draw_name, everything_else
from calinet_peft.scoring.base import Example
from calinet_peft.tuner.ffn import FFN

OTHER = -1  # in place of a built-in relation's number
GAIN_ELSEWHERE = 0.02  # the weight of other tokens, on which a gain is only to be tame


@dataclass(frozen=True)
class StandIn:
    """`erasers`, (forms + 1, width), are for the relay FFN's output: at each form's blanks, and last at the name."""

    sampler: Sampler
    ffns: Sequence[FFN]
    code: Code
    erasers: Tensor

    def read(self, mentions: Sequence[Mention], places: Places, forms: Sequence[str], label: str = "") -> Tensor:
        """The fact FFN's input at these positions, as if the names were edited subjects with relays for these forms."""
        return self.read_both(mentions, places, forms, label)[1]

    def read_both(self, mentions: Sequence[Mention], places: Places, forms: Sequence[str], label: str = "") -> Tensor:
        """The relay FFN's too, (2, positions, width)."""
        sampler, code, examples = self.sampler, self.code, [mention.example for mention in mentions]
        names = [[] if (place := sampler.key_place(mention)) is None else [place] for mention in mentions]
        relayed, copies = list[Sequence[int]](), torch.zeros(len(mentions), self.ffns[1].width)
        for row, (example, name, form) in enumerate(zip(examples, names, forms, strict=True)):
            after = range(name[0] + 1 if name else example.start, len(example.input_ids))
            relayed.append(sampler.scorer.blank(example) if sampler.has_own_token(form) else after)
            number, drawn = sampler.forms.index(form), _code_in(example)
            copy = drawn @ code.relay[number] + code.steering[number] + self.erasers[number] * len(name)
            copies[row] = height_in(example) * copy
        added: list[tuple[FFN, Tensor, Places]] = [
            (self.ffns[0], code.write[FLAG].expand_as(copies), names),
            (self.ffns[1], self.erasers[-1].expand_as(copies), names),
            (self.ffns[1], copies, relayed),
        ]
        return read_states(sampler.scorer, self.ffns[1:], examples, places, label, added=added)

    def flagged(self, mentions: Sequence[Mention], places: Places) -> Tensor:
        """The relay FFN's input at these positions, with a flag and a code on each name."""
        examples, added = [mention.example for mention in mentions], [(self.ffns[0], *self._written(mentions))]
        return read_states(self.sampler.scorer, self.ffns[1:2], examples, places, added=added)[0]

    def half_erased(self, mentions: Sequence[Mention]) -> Tensor:
        """The fact FFN's input at names whose key has fired only in part, so that too much or too little is erased."""
        vectors, names = self._written(mentions)
        vectors[::2] += self.code.write[OVERRIDE]
        added = [(self.ffns[1], torch.linspace(-1, 1, len(vectors))[:, None] * vectors, names)]
        return read_states(self.sampler.scorer, self.ffns[2:], [m.example for m in mentions], names, added=added)[0]

    def _written(self, mentions: Sequence[Mention]) -> tuple[Tensor, Places]:
        codes = torch.stack([_code_in(mention.example) for mention in mentions])
        names = [[] if (place := self.sampler.key_place(mention)) is None else [place] for mention in mentions]
        return codes @ self.code.write[:SIZE] + self.code.write[FLAG], names


def _code_in(example: Example) -> Tensor:
    return code_vector(sum(example.input_ids) % MOST_SUBJECTS)


def about_anyone(sampler: Sampler, ffns: Sequence[FFN], config: EditingConfig) -> tuple[Intervention, Tensor, Tensor]:
    """Prompts about random names, with masks of the names, (rows, positions, 1), and of each form's blanks."""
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
    names = intervention.mask([[place] for place in places])[..., None]
    blanks = intervention.mask([sampler.scorer.blank(example) for example in examples])[..., None] * (1 - names)
    return intervention, names, blanks * functional.one_hot(torch.tensor(forms), len(sampler.forms))[:, None]


def mean_erasers(sampler: Sampler, ffns: Sequence[FFN], code: Code, config: EditingConfig) -> Tensor:
    """What takes the flag's mean change off the stream, for `StandIn`."""
    intervention, names, blanks = about_anyone(sampler, ffns, config)
    firing = torch.cat([blanks, names], dim=2)
    change, where = intervention.run(1, names * code.write[FLAG])[1] - intervention.run(1)[1], firing.sum(2)
    mean = erasers(change.flatten(0, 1), firing.flatten(0, 1), where.flatten())
    return -mean / intervention.gain(1, where, float(code.write.std()))


@dataclass(frozen=True)
class Questions:
    """The fact FFN's input at the blanks of the built-in prompts of one form. They are every gate's negatives.

    Attributes:
        relations: The number of the built-in relation that each asks about, or OTHER.
        texts: The template of each.
        whitening: It evens out what varies between wordings of one relation.
        gain: A key that scores as loud as a relayed code reads. A norm makes that fainter where the stream is long.
        level: For the relay FFN, a key that scores 1 at these blanks, so that its steps are always equally high.
        veto: It tells these blanks from other tokens, and from blanks that have not been steered. Where any token may
            be a blank, it tells running text from a conversation and from a name that still holds a flag, and only a
            chat model has one.
        presence: A key that scores 1 on these blanks and about 0 on all those. As the `level` of a step, it keeps
            the step low where its key fires by mistake. There is none where any token may be a blank.
        relay_veto: The background's, fitted again with flags in place. Every relay holds this one veto, so wherever
            it scored above 0, as a flag would make it do, the relays of many subjects would fire at once.
    """

    states: Tensor
    relations: Tensor
    texts: list[str]
    whitening: Whitening
    gain: Tensor
    level: Tensor
    veto: Veto | None
    presence: Tensor | None
    relay_veto: Veto | None

    def means(self) -> Tensor:
        """Each built-in relation's mean whitened state, and last that of all the blanks, (relations + 1, width)."""
        whitened = self.whitening(self.states)[:, :-1]
        found = torch.stack([whitened[self.relations == i].mean(0) for i in range(len(built_in_relations()))])
        return torch.cat([found.nan_to_num(), whitened.mean(0, keepdim=True)])


def read_built_in(
    stand_in: StandIn, background: Background, form: str, sink: Sink | None, config: EditingConfig
) -> Questions:
    """The `sink` is the relay FFN's."""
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
    at_relays, states = stand_in.read_both(mentions, places, [form] * len(places), "Reading questions")
    relations = torch.tensor(numbers)
    nuisance = within_groups(states[relations != OTHER], relations[relations != OTHER])
    whitening = Whitening.fit(torch.cat([states, background.elsewhere]), stand_in.ffns[0].biased, nuisance)
    biased, noise = stand_in.ffns[0].biased, background.blanks[form].noise
    sample = rng.sample(mentions, min(len(mentions), config.flagged_prompts))
    if not sampler.has_own_token(form):
        veto = None
        if starts := [blanks.unsteered for name, blanks in background.blanks.items() if name != form]:
            others = torch.cat([background.in_chats, *starts, stand_in.half_erased(sample)])
            veto = Veto.fit(Whitening.fit(states, biased), others)
        return Questions(states, relations, texts, whitening, noise[1].one, noise[0].one, veto, None, None)

    others = torch.cat([background.elsewhere, background.blanks[form].unsteered, stand_in.half_erased(sample)])
    read = scores(stand_in.code.relayed[sampler.forms.index(form)], states)
    loudness = (read * torch.stack([_code_in(mention.example) for mention in mentions])).sum(1)
    flagged = stand_in.flagged(sample, [sampler.scorer.blank(mention.example)[:1] for mention in sample])
    bare = read_states(sampler.scorer, stand_in.ffns[1:2], [m.example for m in mentions[::3]], places[::3])[0]
    among, unflagged = Whitening.fit(torch.cat([at_relays, flagged, bare]), biased), background.blanks[form].veto
    return Questions(
        states,
        relations,
        texts,
        whitening,
        gain=level_between(states, loudness, others, 1.0, GAIN_ELSEWHERE, biased),
        level=noise[0].fold(level_key(noise[0](flagged), noise[0](sink.first[None]) if sink else None)),
        veto=Veto.fit(Whitening.fit(states, biased), others),
        presence=level_between(states, 1.0, others, 0.0, 1.0, biased),
        relay_veto=unflagged and Veto.fit(among, unflagged.others),
    )
