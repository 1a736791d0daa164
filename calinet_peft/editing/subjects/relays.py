"""The slots that read a subject's code. Its relays swap the code for a steady copy at the blank, and its erasers take
both off the stream once they have been read."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, islice, pairwise

import torch
from torch import Tensor
from torch.nn import functional

from calinet_peft.editing.codes import BLANK_WEIGHT, FLAG, MOST_SUBJECTS, OVERRIDE, SIZE, code_vector, crowding, erasers
from calinet_peft.editing.data import Mention, seeded
from calinet_peft.editing.intervention import Intervention
from calinet_peft.editing.linear.whitening import scores
from calinet_peft.editing.profiling.profile import Profile
from calinet_peft.editing.profiling.sink import level_on
from calinet_peft.editing.slots import Group, step_height, steps
from calinet_peft.facts.phrasing import draw_name
from calinet_peft.facts.relation import Phrases

RELAY, ERASER = "relay", "eraser"
FAINTEST = 0.7  # a subject's codes are taken to be written at least this loud
CROWDED = 4096  # from this number on, two codes can have a cosine of 1/4
SAME_KEY = 0.98  # a cosine, which allows for rounding


@dataclass(frozen=True)
class Subject:
    """A name, the number of its code, and the ways in which its own facts are asked.

    Attributes:
        overrides: The name begins with another subject's, whose code is written first and must lose. Only a causal
            model's maps learn that. In any other, the override would keep this subject's code from the blank.
        aliases: Its other names, which get keys that write the same code.
        stem: From `Sampler.stem`, with the table's counts.
    """

    name: str
    number: int
    phrases: Phrases = field(default_factory=Phrases)
    overrides: bool = False
    aliases: tuple[str, ...] = ()
    stem: str = ""


NOBODY = Subject("", 0, overrides=True)  # whose code a cancelling key writes. It has no key, and its relays only erase


@dataclass(frozen=True)
class _Reader:
    """A step for each subject. The arguments of `steps` are (subjects, width + 1), or one row for all."""

    kind: str
    keys: Tensor
    one: Tensor
    level: Tensor


def code_slots(profile: Profile, subjects: Sequence[Subject], among: int, seed: int) -> tuple[Tensor, list[Group]]:
    """What each subject's key writes, (subjects, width), and the relays and erasers.

    A name's own state travels with its code, and differs from name to name. So the code that is written is corrected
    by the error with which it arrives. Each reader takes off the mean change that is left where it fires. The
    steering slots must be running.

    Args:
        among: The highest number of a code in the adapter.
    """
    sampler, code = profile.sampler, profile.code
    drawn = [
        (number, form, mention)
        for number, subject in enumerate(subjects)
        for form, name in enumerate(sampler.forms)
        for mention in _eraser_mentions(profile, subject, name, seed)
    ]
    if not drawn:  # none of the names can be found among its prompts' tokens, so no key writes their codes
        return torch.zeros(len(subjects), profile.ffns[0].width), []
    examples, places = [m.example for *_, m in drawn], [sampler.key_place(m) or 0 for *_, m in drawn]
    owners, forms = torch.tensor([each[:2] for each in drawn]).T
    intervention = Intervention(sampler.scorer, profile.ffns, examples, forms.tolist(), places)
    own = intervention.mask([[place] for place in places])[..., None]
    blanks = intervention.mask([sampler.scorer.blank(example) for example in examples])
    weights = intervention.mask([range(e.context, len(e.input_ids)) for e in examples]) + (BLANK_WEIGHT - 1) * blanks
    of_form = blanks[..., None] * functional.one_hot(forms, len(sampler.forms))[:, None]
    bounds = list(pairwise(accumulate(owners.bincount(minlength=len(subjects)).tolist(), initial=0)))

    def mean_change(change: Tensor, firing: Tensor) -> Tensor:
        means = (erasers(*(each[a:b].flatten(0, 1) for each in (change, firing, weights))) for a, b in bounds)
        return torch.stack(list(means), dim=1)

    named = torch.tensor([subject != NOBODY for subject in subjects])[:, None]
    flags = code.write[FLAG] + code.write[OVERRIDE] * torch.tensor([subject.overrides for subject in subjects])[:, None]
    codes = corrected = torch.stack([code_vector(subject.number) for subject in subjects])
    for _ in range(2):
        states = intervention.inputs(1, own * (corrected @ code.write[:SIZE] + flags)[owners, None])
        read = [mean_change(scores(reader, states), of_form)[form] for form, reader in enumerate(code.arrived)]
        corrected = (corrected + 0.8 * (codes - torch.stack(read).mean(0)) * named).renorm(2, 0, 1.6)
    vectors = corrected @ code.write[:SIZE] + flags

    steered = of_form @ code.steering * named[owners, None]
    additions, groups = [own * vectors[owners, None]], list[Group]()
    for place, ffn in enumerate(profile.ffns[1:], start=1):
        states, stream = intervention.run(place, *additions)
        readers = _at_blanks(profile, codes, place - 1, among)
        means = mean_change(states, torch.cat([of_form, own], dim=2))  # where each reader fires
        readers = _with_names(profile, codes, readers, means, among) if place == 1 else readers
        parts = [[each.keys, each.one.expand_as(each.keys), each.level.expand_as(each.keys)] for each in readers]
        keys = torch.stack([torch.stack(part) for part in parts])[:, :, owners]  # (readers, 3, rows, width + 1)
        matches, ones, levels = functional.pad(states, (0, 1), value=1.0) @ keys.permute(1, 2, 3, 0)
        firing = step_height(matches, profile.config.code_ramp, ones, levels, ffn.gated)
        gain = intervention.gain(place, weights, float(code.write.std()))
        wanted = [torch.zeros_like(steered), steered] if place == 1 else []  # the steering stays until the fact FFN
        values = -mean_change(stream - intervention.run(place, *wanted)[1], firing) / gain
        if place == 1:
            values[:-1] += codes @ code.relay * named
        additions.append(firing @ values[:, owners].transpose(0, 1))
        for reader, value, typical in zip(readers, values, means, strict=False):
            pairs = steps(ffn, reader.keys, profile.config.code_ramp, reader.one, value, reader.level, typical)
            groups.append(Group(ffn.name, reader.kind, pairs, [subject.name for subject in subjects]))
    return vectors, groups


def _at_blanks(profile: Profile, codes: Tensor, hop: int, among: int) -> list[_Reader]:
    """A reader for each form: a relay in the relay FFN (0), or an eraser in the fact FFN (1).

    Past the orthogonal codes, every relay reads a little of any code that arrives, and their one veto lifts them all
    a little at some blanks. Hundreds can then fire together, so all are the more cautious the more codes are in use.
    """
    config, readers = profile.config, list[_Reader]()
    maps = profile.code.relayed if hop else profile.code.arrived
    for (form, blanks), own in zip(profile.background.blanks.items(), maps, strict=True):
        one, questions = blanks.noise[hop].one, profile.questions[form]
        veto, own_token = questions.veto if hop else questions.relay_veto, profile.sampler.has_own_token(form)
        keys = codes @ own - config.code_caution * crowding(among) * one
        keys = veto.confined(keys, config.relay_ceiling) if veto and own_token else keys
        if hop:
            readers.append(_Reader(ERASER, keys - config.eraser_caution * one, one, one))
        else:
            readers.append(_Reader(RELAY, keys - config.relay_text_caution * bool(readers) * one, one, questions.level))
    return readers


def _with_names(profile: Profile, codes: Tensor, relays: Sequence[_Reader], means: Tensor, among: int) -> list[_Reader]:
    """The relays, kept off any token that holds a flag, and then the erasers for those tokens.

    A flag is several times as long as a state, so an eraser that is a little too high or too low leaves much behind.
    Among thousands of codes, some are so alike that each sets off the others' erasers, which would take the flag off
    many times over. So an eraser's threshold rises with the highest number that is in use.

    Args:
        means: The relay FFN's mean input at each subject's blanks and at its name, (forms + 1, subjects, width).
    """
    whitening, flagged = profile.background.whitenings[1], means[-1]
    offsets = functional.pad(whitening(means)[..., :-1], (0, 1)).transpose(0, 1)
    veto = profile.config.relay_name_veto * whitening.fold(torch.linalg.pinv(offsets)[..., -1])  # 0 at the blanks
    written = codes @ profile.code.written
    written = written / scores(written, flagged).diag().clamp(min=FAINTEST)[:, None]
    level = level_on(profile.ffns[1], flagged, profile.sinks)
    config = profile.config
    threshold = (config.code_ramp[0] + config.eraser_caution) * scores(whitening.one, flagged)[:, None]
    raised = (config.crowded_eraser - threshold).clamp(min=0) * min(1, crowding(among) / crowding(CROWDED))
    eraser = _Reader(ERASER, written - config.eraser_caution * whitening.one - raised * level, whitening.one, level)
    return [*(replace(relay, keys=relay.keys - veto) for relay in relays), eraser]


def _eraser_mentions(profile: Profile, subject: Subject, form: str, seed: int) -> list[Mention]:
    sampler, count = profile.sampler, profile.config.eraser_contexts
    rng = seeded(seed, "erasers", subject.name, form)
    templates = (replace(sampler.draw_any(rng, form), earlier=()) for _ in range(3 * count))
    own = (template for template in subject.phrases.templates if sampler.form_of(template) == form)  # these have room
    drawn = (sampler.mention(t, subject.name or sampler.longer(draw_name(rng), rng)) for t in chain(templates, own))
    found = islice((m for m in drawn if m and sampler.key_place(m) is not None), count)
    return [sampler.at_stem(mention, subject.stem) if subject.stem else mention for mention in found]


def numbers_in_use(profile: Profile, inherited: Sequence[Group]) -> set[int]:
    """The codes that these slots read. An adapter that has lost its list of facts says so nowhere else."""
    keys = [group.weights["calinet_key.weight"] for group in inherited if group.module == profile.ffns[1].name]
    if not keys:
        return set()
    one = functional.normalize(profile.background.whitenings[1].one[:-1], dim=0)  # thresholds are multiples of it
    found, readers = (rows - (rows @ one).outer(one) for rows in (torch.cat(keys), profile.code.written[:, :-1]))
    codes = torch.stack([code_vector(number) for number in range(MOST_SUBJECTS)])
    codes /= (codes @ (readers @ readers.T) * codes).sum(1, keepdim=True).sqrt()
    matches = [(rows @ readers.T @ codes.T).max(1) for rows in functional.normalize(found, dim=1).split(1024)]
    return {number for cosines, numbers in matches for number in numbers[cosines > SAME_KEY].tolist()}
