"""The two pairs that all subjects share. One steers a blank to which a flag has come, and the other erases that.

If each subject's relay did the steering, a prompt that set off two relays would be steered twice. Every fact's key
counts the steering in its favour, so all of them would then fire.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from calinet_peft.editing.checkpoint import DeadEndError
from calinet_peft.editing.codes import FLAG, erasers
from calinet_peft.editing.data import Mention, recased, seeded
from calinet_peft.editing.linear.vetoes import Veto
from calinet_peft.editing.linear.whitening import scores
from calinet_peft.editing.profiling.profile import Profile
from calinet_peft.editing.profiling.stand_in import about_anyone
from calinet_peft.editing.slots import Activation, Group, by_module, output_of, steps
from calinet_peft.editing.subjects.relays import ERASER, NOBODY
from calinet_peft.facts.phrasing import draw_name

STEERING = "steering"
LOGITS_PER_FLAG = 20.0
ALIKE = 0.25  # the share of the steering vector at which other slots count as steering too
ON_NAMES = -1.0  # the most that the steering's key may score on a token that holds a flag itself


def steering_slots(profile: Profile) -> list[Group]:
    """There are none where any token may be a blank."""
    code, config, (_, relay_ffn, fact_ffn) = profile.code, profile.config, profile.ffns
    blanks, questions = profile.background.blanks[form := profile.sampler.forms[0]], profile.questions[form]
    if blanks.veto is None or questions.veto is None or questions.presence is None:
        return []
    mentions = _mentions(profile)
    key, value = _flag_key(profile, mentions, blanks.veto), code.steering[0] + profile.stand_in.erasers[0]
    typical, one = _flagged_blanks(profile, mentions).mean(0, keepdim=True), blanks.noise[0].one
    steering = steps(relay_ffn, key[None], config.flag_ramp, one, value[None], questions.level, typical)

    intervention, names, by_form = about_anyone(profile.sampler, profile.ffns, config)
    steered = by_form[..., :1]
    relayed = steered * value + names * profile.stand_in.erasers[-1]
    change = intervention.run(2, names * code.write[FLAG], relayed)[1] - intervention.run(2)[1]
    mean = erasers(change.flatten(0, 1), steered.flatten(0, 1), steered.flatten())
    value = -mean / intervention.gain(2, steered[..., 0], float(code.write.std()))
    key = questions.veto.confined(questions.presence[None], config.code_ramp[0])
    typical = questions.states.float().mean(0, keepdim=True)
    erasing = steps(fact_ffn, key, config.code_ramp, blanks.noise[1].one, value, typical=typical)
    owners = [NOBODY.name]
    return [Group(relay_ffn.name, STEERING, steering, owners), Group(fact_ffn.name, ERASER, erasing, owners)]


def check_unsteered(profile: Profile, inherited: Sequence[Group], activation: Activation) -> None:
    """Refuse inherited slots that answer this model's flag with a steering of their own, but have other codes."""
    ffn, steering = profile.ffns[1], profile.code.steering[0]
    if steering.any() and (weights := by_module(inherited).get(ffn.name)):
        added = output_of(weights, activation(ffn), _flagged_blanks(profile, _mentions(profile)))
        if (added @ steering).median() > ALIKE * steering @ steering:
            raise DeadEndError(
                "The adapter came without its calibration.json, and was made with other settings or on another "
                "machine, so new slots would set off its old ones. Put that file back, or start from the base model."
            )


def _mentions(profile: Profile) -> list[Mention]:
    sampler, rng = profile.sampler, seeded("flag")
    templates = (sampler.draw_any(rng, sampler.forms[0]) for _ in range(profile.config.other_prompts // 8))
    drawn = (sampler.mention(*recased(template, draw_name(rng), rng)) for template in templates)
    return [mention for mention in drawn if mention and mention.place is not None]


def _flagged_blanks(profile: Profile, mentions: Sequence[Mention]) -> Tensor:
    return profile.stand_in.flagged(mentions, [profile.sampler.scorer.blank(m.example)[:1] for m in mentions]).float()


def _flag_key(profile: Profile, mentions: Sequence[Mention], veto: Veto) -> Tensor:
    """The flag's reader, kept off the name itself and off the other tokens to which attention carries the flag."""
    sampler, whitening = profile.sampler, profile.background.whitenings[1]
    places = [sampler.key_place(mention) or 0 for mention in mentions]
    others = [
        sorted({*range(m.example.context, len(m.example.input_ids))} - {place, *sampler.scorer.blank(m.example)})
        for m, place in zip(mentions, places, strict=True)
    ]
    logits, more = LOGITS_PER_FLAG * profile.code.flagged, profile.stand_in.flagged(mentions, others)
    key = veto.fitted_to(logits, profile.config.veto_margin / 4, more) / LOGITS_PER_FLAG

    names = profile.stand_in.flagged(mentions, [[place] for place in places])
    offset = functional.pad(whitening(names)[:, :-1].mean(0), (0, 1))
    on_names = whitening.fold(offset / offset.square().sum())
    return key - ((scores(key, names) - ON_NAMES) / scores(on_names, names)).max().clamp(min=0) * on_names
