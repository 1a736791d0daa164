"""A fact slot's key: its gate, the test for its subject's code, and a veto."""

from dataclasses import dataclass

import torch
from torch import Tensor

from calinet_peft.editing.codes import code_vector
from calinet_peft.editing.linear.solvers import least_correction
from calinet_peft.editing.linear.whitening import scores
from calinet_peft.editing.profiling.profile import Profile

REACHED = 0.65  # of the loudness that a relayed code should have
FAINTEST_GAIN = 0.4
WILDEST = 256  # of a lot of states away from its blanks, on which a fact's key is held down


@dataclass(frozen=True)
class Gate:
    """A key for raw states that scores a relation's wordings.

    Attributes:
        blanks: States on which it may score highest.
        early: States at the wordings' other tokens. Its own words are those on which a gate scores wildest.
    """

    key: Tensor
    blanks: Tensor
    early: Tensor


def reached(profile: Profile, form: str, number: int, states: Tensor) -> Tensor:
    """Those of the fact FFN's inputs that hold the code of this number. On no other can that subject's facts fire."""
    reader = code_vector(number) @ profile.code.relayed[profile.sampler.forms.index(form)]
    return states[scores(reader - REACHED * profile.questions[form].gain, states) > 0]


def wildest(key: Tensor, states: Tensor) -> Tensor:
    """The states on which a key scores highest."""
    return states[scores(key, states).argsort(descending=True)[:WILDEST]]


def fact_key(profile: Profile, form: str, gate: Gate, number: int, asked: Tensor) -> Tensor:
    """A key that scores as the gate does where the code of this number is relayed, and is far below its ramp elsewhere.

    Args:
        asked: States of the gate's wordings, which the code has reached.
    """
    config, questions, own_token = profile.config, profile.questions[form], profile.sampler.has_own_token(form)
    low, one = config.gate_ramp[0], profile.background.blanks[form].noise[1].one
    reader = code_vector(number) @ profile.code.relayed[profile.sampler.forms.index(form)]
    excess = scores(gate.key, gate.blanks) - low + config.gate_clearance + config.text_clearance * (not own_token)
    weight = (
        max(0, float((excess / scores(questions.gain, gate.blanks).clamp(FAINTEST_GAIN, 1)).max())) / config.code_lead
    )
    test = weight * (reader - questions.gain)
    key = gate.key + test
    if questions.veto and own_token:
        # A step is as high as `presence`, or in a gated FFN as its square, and there a mistake hardly counts.
        wild = torch.cat([gate.early, wildest(key, profile.passages)])
        key = questions.veto.fitted_to(key, config.veto_margin / (1 + profile.ffns[-1].gated), wild)
    elif questions.veto:  # the code is relayed at most tokens after a name, in a chat too, so its test is no help
        key = questions.veto.fitted_to(gate.key, config.veto_margin / 2, gate.early) + test
        key = questions.veto.fitted_to(key, config.veto_margin / 2, asked[:0])  # the test itself is wild on a flag
    if not len(asked):
        return key
    return key + (scores(gate.key - key, asked) / scores(one, asked)).median().clamp(max=weight / 4) * one


def corrected(profile: Profile, form: str, key: Tensor, own: Tensor, shut: Tensor) -> Tensor:
    """The nearest key that fires on its `own` states and not on those. A veto and the test for a code blur any gate."""
    config, whitening = profile.config, profile.questions[form].whitening
    (low, high), margin = config.gate_ramp, config.gate_closeness
    amounts = torch.cat([high + margin - scores(key, own), scores(key, shut) - low + margin])
    amounts = amounts.clamp(max=config.gate_correction)
    return key + whitening.fold(least_correction(whitening(own), whitening(shut), amounts))
