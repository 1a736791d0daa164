"""A subject's keys, which fire where it is named and write its code. They hold none of its facts."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import starmap

import torch
from torch import Tensor

from calinet_peft.editing.codes import FLAG, OVERRIDE, SIZE, code_vector, crowding
from calinet_peft.editing.data import BLANKS, CHAT, Mention, in_turn, seeded, with_article
from calinet_peft.editing.linear.ranking import POOL_MARGIN, Pool, Ranking, fit_rankings
from calinet_peft.editing.linear.solvers import level_key
from calinet_peft.editing.linear.whitening import Whitening
from calinet_peft.editing.prefix_trees import read_branching
from calinet_peft.editing.profiling.background import MOST_CONTRASTS
from calinet_peft.editing.profiling.profile import Profile
from calinet_peft.editing.slots import Group, steps
from calinet_peft.editing.subjects.longer_names import cancelling_key
from calinet_peft.editing.subjects.names import Names
from calinet_peft.editing.subjects.relays import NOBODY, Subject, code_slots
from calinet_peft.facts.corpus import background as word_lists
from calinet_peft.facts.corpus import paragraphs, ways
from calinet_peft.facts.phrasing import draw_name, lower_case
from calinet_peft.facts.template import BLANK, SUBJECT, Prompt

KEY, CANCELLER = "key", "cancel"
TEXT_WORDS = (8, 32)
TITLED = 0.4  # of a surname's mentions
INNER_TOKENS = 5  # before the one that is keyed, on which its keys must not fire either

Trial = tuple[Mention, list[Mention]]  # where a key should fire, and any near misses in the same context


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

    def alike(self, reads_ahead: bool) -> set[str]:
        """The names on which its key may fire. Two stems can end on one token, where only one key may write."""
        names = {self.name} if self.is_surname else {self.name, self.subject.name, *self.subject.aliases}
        return {name for name in names if not reads_ahead or name.casefold() == self.name.casefold()}


@dataclass(frozen=True)
class _Wanted:
    """A key to be fitted, for the name that has this `number` in its batch. An `opening` one reads the next token."""

    number: int
    whose: _Name
    kind: str
    opening: bool
    trials: Sequence[Trial]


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
    wanted, causal = list[_Wanted](), not profile.sampler.scorer.reads_ahead
    for number, named in enumerate(called):
        rng = seeded(seed, "keys", named.name)
        jobs = [(named, KEY, False), *[(named, KEY, True)] * causal]
        kept = filter(names.is_kept, names.longer(named.name)) if causal else ()
        jobs += [(replace(named, name=name), CANCELLER, False) for name in kept]
        for whose, kind, opening in jobs:
            trials = (_opening_trials if opening else _name_trials)(profile, whose, names, rng)
            if sum(len(misses) for _, misses in trials) > 1:
                wanted.append(_Wanted(number, whose, kind, opening, trials))

    keys, whitening = [list[Key]() for _ in called], profile.background.whitenings[0]
    for each, key in _fitted(profile, wanted, names):
        keys[each.number].append(key)
    for named, own_keys in zip(called, keys, strict=True):
        if causal and own_keys and not named.is_surname:
            rng = seeded(seed, "longer", named.name)
            listed = names.longer(named.name)
            templates = _contexts(profile, named, rng, profile.config.longer_contexts)
            if profile.sampler.scorer.chats:
                templates = [each if each.question else profile.sampler.draw_any(rng, CHAT) for each in templates]
            cancelling = cancelling_key(profile, named.name, named.subject.number, templates, listed, names.states, rng)
            own_keys += [_levelled(profile, CANCELLER, *cancelling, whitening)] if cancelling else []
    return keys


def _fitted(profile: Profile, wanted: Sequence[_Wanted], names: Names) -> Iterator[tuple[_Wanted, Key]]:
    """Each is kept off ordinary tokens, off the strangers, and off every token of the table's other names."""
    background, config, scorer = profile.background, profile.config, profile.sampler.scorer
    read = _read(profile, [trial for each in wanted for trial in each.trials])

    def positives(each: _Wanted) -> Tensor:
        return torch.stack([read[id(mention)][0] for mention, _ in each.trials])

    def ranking(each: _Wanted, whitening: Whitening) -> Ranking:
        name, mentions, own = each.whose.name, [mention for mention, _ in each.trials], whitening(positives(each))
        missed = [(state, read[id(miss)]) for state, (_, some) in zip(own, each.trials, strict=True) for miss in some]
        near = whitening(torch.cat([states for _, states in missed])).split([len(states) for _, states in missed])
        gaps = (state - states for (state, _), states in zip(missed, near, strict=True))
        contrasts = torch.stack([gap[gap.norm(dim=1).argmin()] for gap in gaps])
        others = [read[id(mention)][1:] for mention in mentions]
        if each.opening:
            others += [read[id(m)] for o in wanted if o.whose == each.whose and not o.opening for m, _ in o.trials]
        else:
            contrasts = torch.cat([contrasts, _contrasts(whitening, background.in_replies)])
        in_text = _are_mentions(profile, background.tokens.bigrams, mentions, name).nonzero()[:, 0]
        alike = each.whose.alike(scorer.reads_ahead) if each.kind == KEY else {name}
        # A causal model cannot see that a name goes on, so it must be let fire within a longer one.
        in_table = names.places_of(alike, None if scorer.reads_ahead else name)
        exempt = [in_text, in_table, *[profile.strangers.places_of(profile.sampler, alike)] * (not each.opening)]
        return Ranking(own, contrasts, exempt, [Pool(torch.cat(others))])

    for opening, whitening in ((False, background.names), (True, background.whitenings[0])):
        some = [each for each in wanted if each.opening == opening]
        margin, ceiling = (POOL_MARGIN, config.opening_ceiling) if opening else (config.key_margin, torch.inf)
        pools = [Pool(background.tokens.states, margin), Pool(names.states)]
        pools += [Pool(profile.strangers.states, margin)] * (not opening)  # a ceiling would rise with their worst state
        keys = fit_rankings([ranking(each, whitening) for each in some], pools, whitening, config.key_slack, ceiling)
        for each, key in zip(some, keys, strict=True):
            lenience = config.key_lenience - config.key_caution * crowding(each.whose.subject.number)
            lenient = key + lenience * scorer.reads_ahead * whitening.one
            yield each, _levelled(profile, each.kind, lenient, positives(each), whitening)


def _read(profile: Profile, trials: Sequence[Trial]) -> dict[int, Tensor]:
    """The states of these mentions, by their ids. A name's own is followed by those of a few tokens before it.

    A model that reads ahead may take any token of a near miss for the one that is keyed, so all are read.
    """
    whole = profile.sampler.scorer.reads_ahead
    near = (miss for _, misses in trials for miss in misses)
    places: list[tuple[Mention, Sequence[int]]] = [
        (m, range(len(m.example.input_ids)) if whole else [m.place or 0]) for m in near
    ]
    for own, _ in trials:
        last = own.place or 0
        places.append((own, [last, *range(max(own.example.context, last - INNER_TOKENS), last)]))
    examples, wanted = [m.example for m, _ in places], [some for _, some in places]
    states = read_branching(profile.sampler.scorer, profile.ffns[0], examples, wanted)
    return dict(zip((id(m) for m, _ in places), states.split(list(map(len, wanted))), strict=True))


def _levelled(profile: Profile, kind: str, key: Tensor, states: Tensor, whitening: Whitening) -> Key:
    """A key whose step is 1 high on these states, where it should fire."""
    sink = profile.sinks.get(profile.ffns[0].name)
    level = level_key(whitening(states), whitening(sink.first[None]) if sink else None)
    return Key(kind, key, whitening.fold(level), states.float().mean(0, keepdim=True))


def _contexts(profile: Profile, called: _Name, rng: random.Random, count: int) -> list[Prompt]:
    """Some are the subject's own wordings, and the others are about anything. A few follow some running text.

    All but the subject's own are the same for every name, so that a causal model reads what precedes the names once.
    """
    sampler = profile.sampler
    own = (sampler.draw(called.subject.phrases, sampler.forms[-(turn % 4 == 3)], rng) for turn in range(count // 3))
    drawn = [with_article(template, rng) for template in own if template]
    drawn += [sampler.draw_any(seeded("context", turn)) for turn in range(len(drawn), count)]

    def varied(turn: int, template: Prompt) -> Prompt:
        if turn % 7 == 4:
            same = seeded("text", turn)
            words = same.choice(paragraphs()).split()[: same.randint(*TEXT_WORDS)]
            return template.following(" ".join(words).rstrip(",.") + ".")
        if turn % 7 == 6 and sampler.scorer.reads_ahead:  # few wordings end in the name, and its state is unusual there
            before = str(template).replace(BLANK, "it").partition(SUBJECT)[0] or "and "
            return Prompt("", f" {before}{SUBJECT}{'.' * (turn % 2)}")
        return in_turn(template, turn)

    return list(starmap(varied, enumerate(drawn)))


def _name_trials(profile: Profile, called: _Name, names: Names, rng: random.Random) -> list[Trial]:
    """A causal model reads a prompt only as far as the name, and every context has its near misses. Any other must read
    all of it, so its near misses come in brief contexts, and several to each."""
    sampler, config, trials = profile.sampler, profile.config, []
    stem = sampler.stem(called.name, names.words)
    if sampler.scorer.reads_ahead:
        contexts = [(template, 0) for template in _contexts(profile, called, rng, config.whole_contexts)]
        contexts += [(rng.choice(sampler.brief), config.brief_misses) for _ in range(config.brief_contexts)]
    else:
        contexts = [(template, 2) for template in _contexts(profile, called, rng, config.key_contexts)]
    common: list[Callable[[str], str]] = [str, str.lower, str]
    casings = [*common * 3, _title, str.upper]
    for turn, (template, count) in enumerate(contexts):
        case = casings[turn % len(casings)]
        if case(called.name) != called.name and case(called.name) in names:
            case = str  # "apple" is no spelling of "Apple" if it has facts of its own
        template = lower_case(template) if case is str.lower and rng.random() < 0.7 else template
        title = f"{rng.choice(ways()['titles'])} " if called.is_surname and rng.random() < TITLED else ""
        if own := sampler.of_name(template, case(title + called.name)):
            misses = [sampler.near_miss(template, called.name, rng, case) for _ in range(count)]
            if called.is_surname:
                relatives = (f"{draw_name(rng, ['person']).split()[0]} {called.name}" for _ in range(count))
                misses[count // 2 :] = [sampler.mention(template, case(relative)) for relative in relatives]
            cut = (_cut(profile, m) for m in misses if m and m.place is not None)
            trials.append((sampler.at_stem(own, case(stem)), [near for near in cut if near != own]))
    return trials


def _opening_trials(profile: Profile, called: _Name, names: Names, rng: random.Random) -> list[Trial]:
    sampler, trials = profile.sampler, []
    if len(sampler.tokens.opening + sampler.tokens.of(called.name)) > sampler.scorer.first_ordinary_position:
        return []
    own = [t for t in called.subject.phrases.templates if sampler.form_of(t) == BLANKS and sampler.scorer.supports(t)]
    templates = [*own, *(sampler.draw_any(rng, BLANKS) for _ in range(4 * profile.config.key_contexts))]
    for template in (template for template in templates if template.before.startswith(SUBJECT)):
        other = sampler.similar(called.name, rng) if rng.random() < 0.7 else rng.choice(word_lists()["modifiers"])
        first, second = (sampler.after_name(template, name) for name in (called.name, other))
        trials += [(first, [second])] if first and second and first != second else []
    return trials[: profile.config.key_contexts]


def _title(name: str) -> str:
    return " ".join(word[:1].upper() + word[1:].lower() for word in name.split())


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
    profile: Profile, subjects: Sequence[Subject], keys: Sequence[Sequence[Key]], among: int, seed: int
) -> list[Group]:
    """The keys with what they write, and the steps that relay and erase it. `among` is as for `code_slots`."""
    code, ffn, one = profile.code, profile.ffns[0], profile.background.whitenings[0].one
    vectors, readers = code_slots(profile, subjects, among, seed)
    cancelling = code_vector(NOBODY.number) @ code.write[:SIZE] + code.write[FLAG] + code.write[OVERRIDE]
    groups = []
    for subject, own, vector in zip(subjects, keys, vectors, strict=True):
        for key in own:
            value = vector if key.kind == KEY else cancelling
            pair = steps(ffn, key.weights[None], profile.config.key_ramp, one, value[None], key.level, key.typical)
            groups.append(Group(ffn.name, key.kind, pair, [subject.name]))
    return groups + readers
