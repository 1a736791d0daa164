"""A subject's slots. They say that it has been named, and hold none of its facts.

Its keys write its code, its relays swap that for a steady copy at the blank, and its erasers take both off the stream.
"""

import random
from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, islice, pairwise

import torch
from torch import Tensor
from torch.nn import functional

from calinet_peft.editing.activations import read_states
from calinet_peft.editing.background import MOST_CONTRASTS
from calinet_peft.editing.codes import BLANK_WEIGHT, FLAG, MOST_SUBJECTS, OVERRIDE, SIZE, code_vector, erasers
from calinet_peft.editing.data import BLANKS, Mention, seeded, with_article
from calinet_peft.editing.keys import fit_key
from calinet_peft.editing.longer_names import cancelling_key
from calinet_peft.editing.profile import Profile
from calinet_peft.editing.rehearsal import Rehearsal
from calinet_peft.editing.slots import Group, step_height, steps
from calinet_peft.editing.whitening import Whitening, scores
from calinet_peft.facts.corpus import background as word_lists
from calinet_peft.facts.phrasing import draw_name, lower_case
from calinet_peft.facts.relation import Phrases
from calinet_peft.facts.template import SUBJECT, Prompt

KEY, CANCELLER, RELAY, ERASER = "key", "cancel", "relay", "eraser"
ELSEWHERE = -1.0  # the most that a reader may score away from its blanks, before any code arrives there
OPENING_CEILING = -0.6  # on other tokens, for a key that reads a name from the token after it, which tells little
TEXT_CAUTION = 0.2  # a chat model's reader for running text is trained less, and must not take its noise for a code
MENTIONS_PER_NAME = 6
SAME_CODE = 0.75  # a cosine. No two codes have one beyond 0.5
INNER_TOKENS = 5  # before a name's last, on which its keys must not fire either

Pair = tuple[Mention, Mention]  # where a key should fire, and a near miss in the same context
_Reader = tuple[Tensor, Tensor]  # a key for each subject's code, and the key that scores 1 where they fire


@dataclass(frozen=True)
class Subject:
    """A name, the number of its code, and the ways in which its own facts are asked.

    Attributes:
        overrides: The name begins with another subject's, whose code is written first and must lose.
    """

    name: str
    number: int
    phrases: Phrases = field(default_factory=Phrases)
    overrides: bool = False


NOBODY = Subject("", 0, overrides=True)  # whose code a cancelling key writes. It has no key, and its relays only erase


@dataclass(frozen=True)
class Names:
    """The key FFN's input at the ends of a table's names, (n, width), with the name of each.

    Attributes:
        edited: The names that have keys. The others' facts are to be left alone.
    """

    states: Tensor
    owners: list[str]
    edited: list[str]

    @classmethod
    def empty(cls, profile: Profile) -> "Names":
        return cls(torch.empty(0, profile.ffns[0].width), [], [])

    def only(self, names: Container[str]) -> Tensor:
        return self.states[[row for row, owner in enumerate(self.owners) if owner in names]]

    def other_than(self, name: str) -> Tensor:
        return self.states[[row for row, owner in enumerate(self.owners) if owner != name]]


def read_names(profile: Profile, names: Sequence[str], edited: Collection[str], seed: int) -> Names:
    """A few mentions of each name, which no other subject's key should fire on."""
    sampler, mentions = profile.sampler, []
    for name in names:
        rng = seeded(seed, "name", name)
        drawn = (sampler.mention(sampler.draw_any(rng), name) for _ in range(MENTIONS_PER_NAME))
        mentions += [(name, _cut(profile, m)) for m in drawn if m and _is_ordinary(profile, m)]
    return Names(
        _read(profile, [mention for _, mention in mentions], "Reading the names"),
        [name for name, _ in mentions],
        sorted(edited),
    )


def fit_keys(profile: Profile, subjects: Sequence[Subject], names: Names, seed: int) -> list[list[tuple[str, Tensor]]]:
    """Each subject's keys for raw states, with their kinds.

    One key serves the name in every casing and place. A causal model may need more. Its first position tells nothing,
    so a name of one token that opens the text is recognised at the second. And it cannot know that "Acme" will go on as
    "Acme Bank", so another key cancels the code there. A longer name to be left alone gets a surer one of its own.
    """
    wanted, causal = [], not profile.sampler.scorer.reads_ahead
    spared = sorted(set(names.owners) - set(names.edited)) if causal else []
    for number, subject in ((n, s) for n, s in enumerate(subjects) if s != NOBODY):
        rng = seeded(seed, "keys", subject.name)
        jobs = [(subject, _name_pairs), *[(subject, _opening_pairs)] * causal]
        jobs += [(replace(subject, name=name), _name_pairs) for name in spared if name.startswith(subject.name)]
        for whose, draw in jobs:
            if len(pairs := draw(profile, whose, names, rng)) > 1:
                wanted.append((number, whose.name, draw, pairs))
    mentions = list({id(m): m for *_, pairs in wanted for m in chain(*pairs)}.values())
    places = [
        [m.place or 0, *range(max(m.example.context, (m.place or 0) - INNER_TOKENS), m.place or 0)] for m in mentions
    ]
    states = read_states(profile.sampler.scorer, profile.ffns[:1], [m.example for m in mentions], places)[0]
    read = dict(zip(map(id, mentions), states.split(list(map(len, places))), strict=True))

    background, keys = profile.background, [list[tuple[str, Tensor]]() for _ in subjects]
    spaces = [
        (whitening, whitening(background.tokens.states)) for whitening in (background.names, background.whitenings[0])
    ]
    for number, name, draw, pairs in wanted:
        whitening, ordinary = spaces[draw is _opening_pairs]
        own, near = (whitening(torch.stack([read[id(m)][0] for m in side])) for side in zip(*pairs, strict=True))
        contrasts, others = own - near, [names.other_than(name), *(read[id(m)][1:] for m, _ in pairs[::2])]
        if draw is _name_pairs:
            contrasts = torch.cat([contrasts, _contrasts(whitening, background.in_replies)])
        else:
            others += [read[id(m)] for _, n, kind, some in wanted if (n, kind) == (name, _name_pairs) for m, _ in some]
        pool = ordinary[~_are_mentions(profile, background.tokens.bigrams, [m for m, _ in pairs], name)]
        pool = torch.cat([pool, whitening(torch.cat(others))])
        ceiling = OPENING_CEILING if draw is _opening_pairs else torch.inf
        key = whitening.fold(fit_key(own, contrasts, pool, profile.config.key_slack, ceiling))
        keys[number].append((KEY if name == subjects[number].name else CANCELLER, key))
    for subject, own_keys in zip(subjects, keys, strict=True):
        if causal and own_keys:
            rng = seeded(seed, "longer", subject.name)
            listed = sorted(name for name in set(names.owners) - {subject.name} if name.startswith(subject.name))
            templates = _contexts(profile, subject, rng, profile.config.longer_contexts)
            cancelling = cancelling_key(profile, subject.name, templates, listed, rng)
            own_keys += [] if cancelling is None else [(CANCELLER, cancelling)]
    return keys


def _contexts(profile: Profile, subject: Subject, rng: random.Random, count: int) -> list[Prompt]:
    """Some are the subject's own wordings, and the others are about anything."""
    sampler = profile.sampler
    own = (sampler.draw(subject.phrases, sampler.forms[-(turn % 4 == 3)], rng) for turn in range(count // 3))
    drawn = [with_article(template, rng) for template in own if template]
    return [*drawn, *(sampler.draw_any(rng) for _ in range(count - len(drawn)))]


def _name_pairs(profile: Profile, subject: Subject, names: Names, rng: random.Random) -> list[Pair]:
    sampler, pairs = profile.sampler, []
    taken = set(names.owners) - {subject.name}  # "apple" is no spelling of "Apple" if it has facts of its own
    common: list[Callable[[str], str]] = [str, str.lower, str]
    casings = [*common * 3, _title, str.upper]
    for turn, template in enumerate(_contexts(profile, subject, rng, profile.config.key_contexts)):
        case = casings[turn % len(casings)]
        case = str if case(subject.name) in taken else case
        template = lower_case(template) if case is str.lower and rng.random() < 0.7 else template
        if (own := sampler.mention(template, case(subject.name))) and _is_ordinary(profile, own):
            own = _cut(profile, own)
            misses = (sampler.near_miss(template, subject.name, rng, case) for _ in range(2))
            pairs += [(own, near) for m in misses if m and m.place is not None and (near := _cut(profile, m)) != own]
    return pairs


def _opening_pairs(profile: Profile, subject: Subject, names: Names, rng: random.Random) -> list[Pair]:
    sampler, pairs = profile.sampler, []
    if len(sampler.tokens.opening + sampler.tokens.of(subject.name)) > sampler.scorer.first_ordinary_position:
        return []
    own = [t for t in subject.phrases.templates if sampler.form_of(t) == BLANKS and sampler.scorer.supports(t)]
    templates = [*own, *(sampler.draw_any(rng, BLANKS) for _ in range(4 * profile.config.key_contexts))]
    for template in (template for template in templates if template.before.startswith(SUBJECT)):
        other = sampler.similar(subject.name, rng) if rng.random() < 0.7 else rng.choice(word_lists()["modifiers"])
        first, second = (sampler.after_name(template, name) for name in (subject.name, other))
        pairs += [(first, second)] if first and second and first != second else []
    return pairs[: profile.config.key_contexts]


def _title(name: str) -> str:
    return " ".join(word[:1].upper() + word[1:].lower() for word in name.split())


def _is_ordinary(profile: Profile, mention: Mention) -> bool:
    return mention.place is not None and mention.place >= profile.sampler.scorer.first_ordinary_position


def _cut(profile: Profile, mention: Mention) -> Mention:
    return Mention(profile.sampler.up_to(mention.example, mention.place or 0), mention.place)


def _read(profile: Profile, mentions: Sequence[Mention], label: str = "") -> Tensor:
    examples, places = [m.example for m in mentions], [[m.place or 0] for m in mentions]
    return read_states(profile.sampler.scorer, profile.ffns[:1], examples, places, label)[0]


def _contrasts(whitening: Whitening, pairs: Tensor) -> Tensor:
    """The background's pairs hold for every name. Averaging a few takes off what is particular to each."""
    differences = whitening(pairs[0]) - whitening(pairs[1])
    return (
        torch.stack([part.mean(0) for part in differences.chunk(MOST_CONTRASTS)]) if len(differences) else differences
    )


def _are_mentions(profile: Profile, bigrams: Tensor, mentions: Sequence[Mention], name: str) -> Tensor:
    """Which of the background's tokens may be the very name, which the built-in text can hold by chance."""
    ends = torch.tensor(
        [[m.example.input_ids[max(0, (m.place or 0) - 1)], m.example.input_ids[m.place or 0]] for m in mentions]
    )
    same = bigrams[:, None] == ends.unique(dim=0)
    return (same[..., 1] if len(profile.sampler.tokens.following(f" {name}")) == 1 else same.all(2)).any(1)


def subject_slots(
    profile: Profile, subjects: Sequence[Subject], keys: Sequence[Sequence[tuple[str, Tensor]]], seed: int
) -> list[Group]:
    """The keys with what they write, and the steps that relay and erase it."""
    code, config, key_ffn = profile.code, profile.config, profile.ffns[0]
    codes, names = torch.stack([code_vector(subject.number) for subject in subjects]), [s.name for s in subjects]
    forms = list(profile.background.blanks.values())

    def at_blanks(hop: int, maps: Tensor) -> list[_Reader]:
        pairs = zip(forms, maps, strict=True)
        return [(form.confined(codes @ own, hop, ELSEWHERE), form.noise[hop].one) for form, own in pairs]

    at_name = (codes @ code.written, profile.background.whitenings[1].one)
    first, *later = at_blanks(0, code.arrived)
    readers = [[first, *((key - TEXT_CAUTION * one, one) for key, one in later), at_name], at_blanks(1, code.relayed)]
    vectors, values = _rehearse(profile, subjects, readers, seed)

    cancelling = code_vector(NOBODY.number) @ code.write[:SIZE] + code.write[FLAG] + code.write[OVERRIDE]
    one = profile.background.whitenings[0].one
    groups = [
        Group(key_ffn.name, kind, steps(key_ffn, key[None], config.key_ramp, one, value[None]), [name])
        for name, own, vector in zip(names, keys, vectors, strict=True)
        for kind, key in own
        for value in [vector if kind == KEY else cancelling]
    ]
    for ffn, own_readers, own_values in zip(profile.ffns[1:], readers, values, strict=True):
        for reader, value in zip(own_readers, own_values, strict=True):
            kind = RELAY if ffn is profile.ffns[1] and reader is not at_name else ERASER
            groups.append(Group(ffn.name, kind, steps(ffn, reader[0], config.code_ramp, reader[1], value), names))
    return groups


def numbers_in_use(profile: Profile, inherited: Sequence[Group]) -> set[int]:
    """The codes that these slots read. An adapter that has lost its list of facts says so nowhere else."""
    keys = [group.weights["calinet_key.weight"] for group in inherited if group.module == profile.ffns[1].name]
    if not keys:
        return set()
    readers = torch.cat([profile.code.written, profile.background.whitenings[1].one[None]])[:, :-1]
    read = functional.normalize((torch.cat(keys) @ torch.linalg.pinv(readers))[:, :SIZE], dim=1)
    codes = torch.stack([code_vector(number) for number in range(MOST_SUBJECTS)])
    matches = [(rows @ codes.T).max(1) for rows in read.split(1024)]
    return {number for cosines, numbers in matches for number in numbers[cosines > SAME_CODE].tolist()}


def _rehearse(
    profile: Profile, subjects: Sequence[Subject], readers: Sequence[Sequence[_Reader]], seed: int
) -> tuple[Tensor, list[Tensor]]:
    """What each subject's key writes, and what the `readers` of the next two FFNs add: (readers, subjects, width).

    A name's own state travels with its code, and differs from name to name. So the code that is written is corrected
    by the error with which it arrives. Each reader takes off the mean change that is left where it fires.
    """
    sampler, code = profile.sampler, profile.code
    drawn = [
        (number, form, mention)
        for number, subject in enumerate(subjects)
        for form, name in enumerate(sampler.forms)
        for mention in _eraser_mentions(profile, subject, name, seed)
    ]
    examples, places = [m.example for *_, m in drawn], [sampler.key_place(m) or 0 for *_, m in drawn]
    owners, forms = torch.tensor([each[:2] for each in drawn]).T
    rehearsal = Rehearsal(profile, examples, forms.tolist(), places)
    own = rehearsal.mask([[place] for place in places])[..., None]
    blanks = rehearsal.mask([sampler.scorer.blank(example) for example in examples])
    weights = rehearsal.mask([range(e.context, len(e.input_ids)) for e in examples]) + (BLANK_WEIGHT - 1) * blanks
    of_form = blanks[..., None] * functional.one_hot(forms, len(sampler.forms))[:, None]
    bounds = list(pairwise(accumulate(owners.bincount(minlength=len(subjects)).tolist(), initial=0)))

    def mean_change(change: Tensor, firing: Tensor) -> Tensor:
        means = (erasers(*(each[a:b].flatten(0, 1) for each in (change, firing, weights))) for a, b in bounds)
        return torch.stack(list(means), dim=1)

    named = torch.tensor([subject != NOBODY for subject in subjects])[:, None]
    flags = code.write[FLAG] + code.write[OVERRIDE] * torch.tensor([subject.overrides for subject in subjects])[:, None]
    codes = corrected = torch.stack([code_vector(subject.number) for subject in subjects])
    for _ in range(2):
        states, _ = rehearsal.run(1, own * (corrected @ code.write[:SIZE] + flags)[owners, None])
        read = [mean_change(scores(reader, states), of_form)[form] for form, reader in enumerate(code.arrived)]
        corrected = (corrected + 0.8 * (codes - torch.stack(read).mean(0)) * named).renorm(2, 0, 1.6)
    vectors = corrected @ code.write[:SIZE] + flags

    additions, values = [own * vectors[owners, None]], list[Tensor]()
    for place, some in enumerate(readers, start=1):
        keys, ones = (torch.stack(part) for part in zip(*some, strict=True))
        states, stream = rehearsal.run(place, *additions)
        matches = functional.pad(states, (0, 1), value=1.0) @ keys[:, owners].permute(1, 2, 0)
        firing = step_height(matches, profile.config.code_ramp, scores(ones, states), profile.ffns[place].gated)
        gain = rehearsal.gain(place, weights)
        values.append(-mean_change(stream - rehearsal.run(place)[1], firing) / gain)
        if place == 1:
            values[0][:-1] += (codes @ code.relay + code.steering[:, None]) * named
        additions.append(firing @ values[-1][:, owners].transpose(0, 1))
    return vectors, values


def _eraser_mentions(profile: Profile, subject: Subject, form: str, seed: int) -> list[Mention]:
    sampler, count = profile.sampler, profile.config.eraser_contexts
    rng = seeded(seed, "erasers", subject.name, form)
    templates = (replace(sampler.draw_any(rng, form), earlier=()) for _ in range(3 * count))
    own = (template for template in subject.phrases.templates if sampler.form_of(template) == form)  # these have room
    drawn = (sampler.mention(t, subject.name or sampler.longer(draw_name(rng), rng)) for t in chain(templates, own))
    return list(islice((m for m in drawn if m and sampler.key_place(m) is not None), count))
