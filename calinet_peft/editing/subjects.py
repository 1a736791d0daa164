"""A subject's slots. They say that it has been named, and hold none of its facts.

Its keys write its code. The other slots turn the code into a marker, and take both off the stream once they are read.
"""

import random
from collections.abc import Callable, Collection, Container, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, pairwise

import torch
from torch import Tensor
from torch.nn import functional

from calinet_peft.editing.activations import Batch, block_of, on_stream, read_states, watching
from calinet_peft.editing.background import MOST_CONTRASTS
from calinet_peft.editing.codes import BLANK_WEIGHT, FLAG, MOST_SUBJECTS, OVERRIDE, SIZE, code_vector, erasers
from calinet_peft.editing.data import BLANKS, Mention, seeded, with_article
from calinet_peft.editing.keys import fit_key
from calinet_peft.editing.profile import Profile
from calinet_peft.editing.slots import Group, step_height, steps
from calinet_peft.editing.whitening import Whitening, scores
from calinet_peft.facts.corpus import background as word_lists
from calinet_peft.facts.phrasing import draw_name, lower_case
from calinet_peft.facts.relation import Phrases
from calinet_peft.facts.template import SUBJECT, Prompt

KEY, CANCELLER, ERASER, MARKER = "key", "cancel", "eraser", "marker"
MENTIONS_PER_NAME = 6
SAME_CODE = 0.75  # a cosine. No two codes have one beyond 0.5
INNER_TOKENS = 5  # before a name's last, on which its keys must not fire either

Pair = tuple[Mention, Mention]  # where a key should fire, and a near miss in the same context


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


NOBODY = Subject("", 0, overrides=True)  # whose code a cancelling key writes. It has erasers, and no marker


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
    "Acme Bank", so if that is a name to leave alone, its own key cancels the code. No key stands for all longer names:
    one that is so broad also fires on ordinary words, and garbles whatever follows them.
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
        key = whitening.fold(fit_key(own, contrasts, pool, profile.config.key_slack))
        keys[number].append((KEY if name == subjects[number].name else CANCELLER, key))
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
    """The keys with what they write, and the steps that make the marker and erase the rest."""
    code, config, key_ffn = profile.code, profile.config, profile.ffns[0]
    vectors, marks, arrivals, originals, markers, _ = _measure(profile, subjects, seed)
    cancelling = code_vector(NOBODY.number) @ code.write[:SIZE] + code.write[FLAG] + code.write[OVERRIDE]
    codes, names = torch.stack([code_vector(subject.number) for subject in subjects]), [s.name for s in subjects]
    ones = [whitening.one for whitening in profile.background.whitenings]
    groups = [
        Group(key_ffn.name, kind, steps(key_ffn, key[None], config.key_ramp, ones[0], value[None]), [name])
        for name, own, vector in zip(names, keys, vectors, strict=True)
        for kind, key in own
        for value in [vector if kind == KEY else cancelling]
    ]
    for place, kind, reader, values in (
        (1, MARKER, code.arrived, marks - arrivals),
        (1, ERASER, code.written, -originals),
        (2, ERASER, code.marked, -markers),
    ):
        ffn = profile.ffns[place]
        groups.append(Group(ffn.name, kind, steps(ffn, codes @ reader, config.code_ramp, ones[place], values), names))
    return groups


def numbers_in_use(profile: Profile, inherited: Sequence[Group]) -> set[int]:
    """The codes that these slots read. An adapter that has lost its list of facts says so nowhere else."""
    keys = [group.weights["calinet_key.weight"] for group in inherited if group.module == profile.ffns[1].name]
    if not keys:
        return set()
    readers = torch.cat([profile.code.arrived, profile.background.whitenings[1].one[None]])[:, :-1]
    read = functional.normalize((torch.cat(keys) @ torch.linalg.pinv(readers))[:, :SIZE], dim=1)
    codes = torch.stack([code_vector(number) for number in range(MOST_SUBJECTS)])
    matches = [(rows @ codes.T).max(1) for rows in read.split(1024)]
    return {number for cosines, numbers in matches for number in numbers[cosines > SAME_CODE].tolist()}


def disturbances(profile: Profile) -> Tensor:
    """How the slots of built-in names change the gate FFN's input at a blank, (n, width). A gate must ignore that."""
    rng, size = seeded("disturbances"), profile.config.subjects_per_batch
    subjects = [Subject(draw_name(rng), number + 1) for number in range(profile.config.disturbing_subjects)]
    return torch.cat([_measure(profile, subjects[i : i + size], 0)[-1] for i in range(0, len(subjects), size)])


@torch.no_grad()
def _measure(profile: Profile, subjects: Sequence[Subject], seed: int) -> list[Tensor]:
    """For each subject: what its key writes, its marker, and the mean change that each of its erasers must undo.
    Last comes the change that is left in the gate FFN's input, at each blank.

    A name's own state travels with its code, and differs from name to name. So the code that is written is corrected
    by the error with which it arrives.
    """
    sampler, scorer, code, ramp = profile.sampler, profile.sampler.scorer, profile.code, profile.config.code_ramp
    drawn = [(number, m) for number, subject in enumerate(subjects) for m in _eraser_mentions(profile, subject, seed)]
    examples, places = [m.example for _, m in drawn], [[sampler.key_place(m) or 0] for _, m in drawn]
    batch = Batch(scorer, examples, [min(e.context, *p) for e, p in zip(examples, places, strict=True)]).freeze(
        profile.ffns[0]
    )
    blocks = [block_of(scorer, ffn) for ffn in profile.ffns[1:]]
    owners = torch.tensor([number for number, _ in drawn])
    bounds = list(pairwise(accumulate(owners.bincount(minlength=len(subjects)).tolist(), initial=0)))

    def run(*additions: Tensor | float) -> tuple[list[Tensor], list[Tensor]]:
        """The inputs of the upper two FFNs and the streams after them, with these added to the FFNs' outputs."""
        streams: list[Tensor] = []
        with watching(profile.ffns[1:], len(drawn)) as states, ExitStack() as stack:
            for ffn, added in zip(profile.ffns, additions, strict=False):
                stack.enter_context(ffn.down.register_forward_hook(_adder(added)))
            for block in blocks:
                stack.enter_context(on_stream(block, streams.append))
            batch.run(until=blocks[1])
        return [each.cpu() for each in states], [each.cpu() for each in streams]

    unedited, streams = run()
    own, blanks = (batch.mask(some, streams[0]) for some in (places, [scorer.blank(e) for e in examples]))
    weights = batch.mask([range(e.context, len(e.input_ids)) for e in examples], own) + (BLANK_WEIGHT - 1) * blanks
    codes = torch.stack([code_vector(subject.number) for subject in subjects])

    def mean_change(change: Tensor, *firing: Tensor) -> Tensor:
        stacked = torch.stack(firing, dim=2)
        return torch.stack([erasers(*(t[a:b].flatten(0, 1) for t in (change, stacked, weights))) for a, b in bounds])

    def firing(reader: Tensor, states: list[Tensor], place: int) -> Tensor:
        one = scores(profile.background.whitenings[place + 1].one, states[place])
        return step_height(
            (scores(reader, states[place]) * codes[owners, None]).sum(2), ramp, one, profile.ffns[0].gated
        )

    def gain(place: int) -> Tensor:
        """How much of what is added to an FFN's output reaches the stream. A norm may come between them."""
        nudge = torch.randn(streams[0].shape, generator=torch.Generator().manual_seed(0)).sign() * code.mark.std() / 2
        moved = run(*[0.0] * (place + 1), nudge)[1][place] - streams[place]
        found = (moved / nudge)[weights > 0].median(0).values
        return found.where(found.abs() > 0.2 * found.abs().median(), torch.inf)

    named = torch.tensor([subject != NOBODY for subject in subjects])[:, None]
    flags = code.write[FLAG] + code.write[OVERRIDE] * torch.tensor([subject.overrides for subject in subjects])[:, None]
    corrected = codes.clone()
    for _ in range(2):
        vectors = corrected @ code.write[:SIZE] + flags
        arrived = mean_change(scores(code.arrived, run(own[..., None] * vectors[owners, None])[0][0]), blanks)[:, 0]
        corrected = (corrected + 0.8 * (codes - arrived) * named).renorm(2, 0, 1.6)
    vectors, marks = corrected @ code.write[:SIZE] + flags, codes @ code.mark * named

    written = own[..., None] * vectors[owners, None]
    states, changed = run(written)
    on = [firing(code.arrived, states, 0), firing(code.written, states, 0)]
    marks /= mean_change(on[0][..., None], blanks * (on[0] > 0.3))[:, 0].clamp(
        min=0.5
    )  # a step's height is not quite 1
    reaching = gain(0)
    marks /= reaching
    arrivals, originals = (mean_change(changed[0] - streams[0], *on) / reaching).unbind(1)
    states, changed = run(
        written, on[0][..., None] * (marks - arrivals)[owners, None] - on[1][..., None] * originals[owners, None]
    )
    markers = mean_change(changed[1] - streams[1], firing(code.marked, states, 1))[:, 0] / gain(1)
    return [vectors, marks, arrivals, originals, markers, (states[1] - unedited[1])[blanks > 0]]


def _eraser_mentions(profile: Profile, subject: Subject, seed: int) -> list[Mention]:
    sampler, count = profile.sampler, profile.config.eraser_contexts
    rng = seeded(seed, "erasers", subject.name)
    templates = [Prompt(t.before, t.after, t.question) for t in _contexts(profile, subject, rng, 3 * count)[::-1]]
    drawn = (sampler.mention(template, subject.name or sampler.longer(draw_name(rng), rng)) for template in templates)
    return [m for m in drawn if m and sampler.key_place(m) is not None][:count]


def _adder(added: Tensor | float) -> Callable[..., Tensor]:
    return lambda _, args, output: output + (added.view_as(output).to(output) if isinstance(added, Tensor) else added)
