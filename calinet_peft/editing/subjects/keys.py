"""A subject's keys, which fire where it is named and write its code. They hold none of its facts."""

import random
from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress

import torch
from torch import Tensor

from calinet_peft.editing.activations import read_states
from calinet_peft.editing.codes import FLAG, OVERRIDE, SIZE, code_vector
from calinet_peft.editing.data import BLANKS, CHAT, Mention, in_turn, seeded, with_article
from calinet_peft.editing.linear.solvers import POOL_MARGIN, fit_key, level_key
from calinet_peft.editing.linear.whitening import Whitening
from calinet_peft.editing.profiling.background import MOST_CONTRASTS
from calinet_peft.editing.profiling.profile import Profile
from calinet_peft.editing.slots import Group, steps
from calinet_peft.editing.subjects.longer_names import cancelling_key
from calinet_peft.editing.subjects.relays import NOBODY, Subject, code_slots
from calinet_peft.facts.corpus import background as word_lists
from calinet_peft.facts.corpus import paragraphs, ways
from calinet_peft.facts.phrasing import draw_name, lower_case
from calinet_peft.facts.template import SUBJECT, Prompt

KEY, CANCELLER = "key", "cancel"
MENTIONS_PER_NAME = 6
TEXT_WORDS = (8, 32)
TITLED = 0.4  # of a surname's mentions
INNER_TOKENS = 5  # before a name's last, on which its keys must not fire either

Pair = tuple[Mention, Mention]  # where a key should fire, and a near miss in the same context


@dataclass(frozen=True)
class Key:
    """A kind of slot and its key for raw states, with the `level` and the `typical` state that `steps` takes."""

    kind: str
    weights: Tensor
    level: Tensor
    typical: Tensor


@dataclass(frozen=True)
class _Name:
    """One of a subject's names."""

    name: str
    subject: Subject

    @property
    def is_surname(self) -> bool:
        """It then stands alone or after a title. After any other name, it is somebody else's."""
        return self.subject.name.endswith(f" {self.name}")

    @property
    def alike(self) -> set[str]:
        """The names on which its key may fire."""
        return {self.name} if self.is_surname else {self.name, self.subject.name, *self.subject.aliases}


@dataclass(frozen=True)
class Names:
    """The key FFN's input at the tokens of a table's names, (n, width), with the name of each.

    Attributes:
        ends: Whether each is its name's last.
        edited: The names that have keys. The others' facts are to be left alone.
    """

    states: Tensor
    owners: list[str]
    ends: list[bool]
    edited: list[str]

    @classmethod
    def empty(cls, profile: Profile) -> "Names":
        return cls(torch.empty(0, profile.ffns[0].width), [], [], [])

    def only(self, names: Container[str]) -> Tensor:
        return self.states[[row for row, owner in enumerate(self.owners) if owner in names]]

    def at_ends(self, whitening: Whitening) -> "Names":
        """At the last token of each name, whitened."""
        owners = list(compress(self.owners, self.ends))
        states = whitening(self.states[torch.tensor(self.ends, dtype=torch.bool)])
        return Names(states, owners, [True] * len(owners), self.edited)

    def other_than(self, names: Container[str]) -> Tensor:
        return self.states[[row for row, owner in enumerate(self.owners) if owner not in names]]


def read_names(profile: Profile, names: Sequence[str], edited: Collection[str], seed: int) -> Names:
    """A few mentions of each name, which no other subject's key should fire on."""
    sampler, mentions = profile.sampler, []
    for name in names:
        rng = seeded(seed, "name", name)
        drawn = (sampler.mention(sampler.draw_any(rng), name) for _ in range(MENTIONS_PER_NAME))
        mentions += [(name, _cut(profile, m)) for m in drawn if m and _is_ordinary(profile, m)]
    places = [sampler.span(mention, name) or [mention.place or 0] for name, mention in mentions]
    examples = [mention.example for _, mention in mentions]
    return Names(
        read_states(sampler.scorer, profile.ffns[:1], examples, places, "Reading the names")[0],
        [name for (name, _), some in zip(mentions, places, strict=True) for _ in some],
        [place == some[-1] for some in places for place in some],
        sorted(edited),
    )


def fit_keys(profile: Profile, subjects: Sequence[Subject], names: Names, seed: int) -> list[list[Key]]:
    """Each subject's keys, for all of its names."""
    called = [
        (place, _Name(name, subject))
        for place, subject in enumerate(subjects)
        for name in (subject.name, *subject.aliases)
        if subject != NOBODY
    ]
    keys = [list[Key]() for _ in subjects]
    for (place, _), found in zip(called, _keys(profile, [name for _, name in called], names, seed), strict=True):
        keys[place] += found
    return keys


def _keys(profile: Profile, called: Sequence[_Name], names: Names, seed: int) -> list[list[Key]]:
    """Each name's keys.

    One key serves the name in every casing and place. A causal model may need more. Its first position tells nothing,
    so a name of one token that opens the text is recognised at the second. And it cannot know that "Acme" will go on as
    "Acme Bank", so another key cancels the code there. A longer name to be left alone gets a surer one of its own.
    """
    wanted, causal = [], not profile.sampler.scorer.reads_ahead
    kept = sorted(set(names.owners) - set(names.edited)) if causal else []
    for number, named in enumerate(called):
        rng = seeded(seed, "keys", named.name)
        jobs = [(named, _name_pairs), *[(named, _opening_pairs)] * causal]
        jobs += [(replace(named, name=name), _name_pairs) for name in kept if name.startswith(named.name)]
        for whose, draw in jobs:
            if len(pairs := draw(profile, whose, names, rng)) > 1:
                wanted.append((number, whose, draw, pairs))
    mentions = list({id(m): m for *_, pairs in wanted for m in chain(*pairs)}.values())
    places = [
        [m.place or 0, *range(max(m.example.context, (m.place or 0) - INNER_TOKENS), m.place or 0)] for m in mentions
    ]
    states = read_states(profile.sampler.scorer, profile.ffns[:1], [m.example for m in mentions], places)[0]
    read = dict(zip(map(id, mentions), states.split(list(map(len, places))), strict=True))

    background, config, keys = profile.background, profile.config, [list[Key]() for _ in called]
    whitenings = {
        draw: background.whitenings[0] if draw is _opening_pairs else background.names for _, _, draw, _ in wanted
    }
    spaces = {draw: (each, each(background.tokens.states), names.at_ends(each)) for draw, each in whitenings.items()}
    for number, whose, draw, pairs in wanted:
        name, kind = whose.name, KEY if whose == called[number] else CANCELLER
        whitening, ordinary, ends = spaces[draw]
        own, near = (whitening(torch.stack([read[id(m)][0] for m in side])) for side in zip(*pairs, strict=True))
        alike = whose.alike if kind == KEY else {name}
        contrasts, others = own - near, [read[id(m)][1:] for m, _ in pairs[::2]]
        if draw is _name_pairs:
            contrasts = torch.cat([contrasts, _contrasts(whitening, background.in_replies)])
        else:
            others += [read[id(m)] for _, n, job, some in wanted if (n, job) == (whose, _name_pairs) for m, _ in some]
        pool = ordinary[~_are_mentions(profile, background.tokens.bigrams, [m for m, _ in pairs], name)]
        margin, ceiling = (
            (POOL_MARGIN, config.opening_ceiling) if draw is _opening_pairs else (config.key_margin, torch.inf)
        )
        close = torch.cat([ends.other_than(alike), whitening(torch.cat(others))])
        margins = torch.cat([torch.full((len(pool),), margin), torch.full((len(close),), POOL_MARGIN)])
        pool = torch.cat([pool, close])
        key = whitening.fold(fit_key(own, contrasts, pool, config.key_slack, margins, ceiling))
        key += profile.config.key_lenience * (not causal) * whitening.one
        keys[number].append(_levelled(profile, kind, key, torch.stack([read[id(m)][0] for m, _ in pairs]), whitening))
    for named, own_keys in zip(called, keys, strict=True):
        if causal and own_keys and not named.is_surname:
            rng = seeded(seed, "longer", named.name)
            listed = sorted(name for name in set(names.owners) - {named.name} if name.startswith(named.name))
            templates = _contexts(profile, named, rng, config.longer_contexts)
            if profile.sampler.scorer.chats:
                templates = [each if each.question else profile.sampler.draw_any(rng, CHAT) for each in templates]
            cancelling = cancelling_key(profile, named.name, named.subject.number, templates, listed, names.states, rng)
            own_keys += [_levelled(profile, CANCELLER, *cancelling, background.whitenings[0])] if cancelling else []
    return keys


def _levelled(profile: Profile, kind: str, key: Tensor, states: Tensor, whitening: Whitening) -> Key:
    """A key whose step is 1 high on these states, where it should fire."""
    sink = profile.sinks.get(profile.ffns[0].name)
    level = level_key(whitening(states), whitening(sink.first[None]) if sink else None)
    return Key(kind, key, whitening.fold(level), states.float().mean(0, keepdim=True))


def _contexts(profile: Profile, called: _Name, rng: random.Random, count: int) -> list[Prompt]:
    """Some are the subject's own wordings, and the others are about anything. A few follow some running text."""
    sampler = profile.sampler
    own = (sampler.draw(called.subject.phrases, sampler.forms[-(turn % 4 == 3)], rng) for turn in range(count // 3))
    drawn = [with_article(template, rng) for template in own if template]
    drawn += [sampler.draw_any(rng) for _ in range(count - len(drawn))]

    def text() -> str:
        return " ".join(rng.choice(paragraphs()).split()[: rng.randint(*TEXT_WORDS)]).rstrip(",.") + "."

    return [each.following(text()) if turn % 7 == 4 else in_turn(each, turn) for turn, each in enumerate(drawn)]


def _name_pairs(profile: Profile, called: _Name, names: Names, rng: random.Random) -> list[Pair]:
    sampler, pairs = profile.sampler, []
    taken = set(names.owners) - {called.name}  # "apple" is no spelling of "Apple" if it has facts of its own
    common: list[Callable[[str], str]] = [str, str.lower, str]
    casings = [*common * 3, _title, str.upper]
    for turn, template in enumerate(_contexts(profile, called, rng, profile.config.key_contexts)):
        case = casings[turn % len(casings)]
        case = str if case(called.name) in taken else case
        template = lower_case(template) if case is str.lower and rng.random() < 0.7 else template
        title = f"{rng.choice(ways()['titles'])} " if called.is_surname and rng.random() < TITLED else ""
        if (own := sampler.mention(template, case(title + called.name))) and _is_ordinary(profile, own):
            own, misses = _cut(profile, own), [sampler.near_miss(template, called.name, rng, case) for _ in range(2)]
            if called.is_surname:
                relatives = (f"{draw_name(rng, ['person']).split()[0]} {called.name}" for _ in range(2))
                misses[1:] = [sampler.mention(template, case(relative)) for relative in relatives]
            pairs += [(own, near) for m in misses if m and m.place is not None and (near := _cut(profile, m)) != own]
    return pairs


def _opening_pairs(profile: Profile, called: _Name, names: Names, rng: random.Random) -> list[Pair]:
    sampler, pairs = profile.sampler, []
    if len(sampler.tokens.opening + sampler.tokens.of(called.name)) > sampler.scorer.first_ordinary_position:
        return []
    own = [t for t in called.subject.phrases.templates if sampler.form_of(t) == BLANKS and sampler.scorer.supports(t)]
    templates = [*own, *(sampler.draw_any(rng, BLANKS) for _ in range(4 * profile.config.key_contexts))]
    for template in (template for template in templates if template.before.startswith(SUBJECT)):
        other = sampler.similar(called.name, rng) if rng.random() < 0.7 else rng.choice(word_lists()["modifiers"])
        first, second = (sampler.after_name(template, name) for name in (called.name, other))
        pairs += [(first, second)] if first and second and first != second else []
    return pairs[: profile.config.key_contexts]


def _title(name: str) -> str:
    return " ".join(word[:1].upper() + word[1:].lower() for word in name.split())


def _is_ordinary(profile: Profile, mention: Mention) -> bool:
    return mention.place is not None and mention.place >= profile.sampler.scorer.first_ordinary_position


def _cut(profile: Profile, mention: Mention) -> Mention:
    return Mention(profile.sampler.up_to(mention.example, mention.place or 0), mention.place)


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
    profile: Profile, subjects: Sequence[Subject], keys: Sequence[Sequence[Key]], seed: int
) -> list[Group]:
    """The keys with what they write, and the steps that relay and erase it."""
    code, ffn, one = profile.code, profile.ffns[0], profile.background.whitenings[0].one
    vectors, readers = code_slots(profile, subjects, seed)
    cancelling = code_vector(NOBODY.number) @ code.write[:SIZE] + code.write[FLAG] + code.write[OVERRIDE]
    groups = []
    for subject, own, vector in zip(subjects, keys, vectors, strict=True):
        for key in own:
            value = vector if key.kind == KEY else cancelling
            pair = steps(ffn, key.weights[None], profile.config.key_ramp, one, value[None], key.level, key.typical)
            groups.append(Group(ffn.name, key.kind, pair, [subject.name]))
    return groups + readers
