"""Slots for a masked model's answer of several tokens, where each mask needs a value of its own.

A fact's slot fires on all the masks of a blank alike, so it adds only a tag: a random vector that no other fact has. In
the next FFN, each token of the answer has a slot whose key reads that tag, and fires from that token's mask onwards.
That is easier to read than one place alone. Each slot adds the difference between its token's value and the one before.

Whoever asks may not know the answer's length. Spare masks repeat its last token, and so give themselves away.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from calinet_peft.editing.activations import read_states
from calinet_peft.editing.config import EditingConfig
from calinet_peft.editing.data import seeded, torch_generator
from calinet_peft.editing.linear.solvers import level_key, logistic_regression, nearness
from calinet_peft.editing.linear.whitening import Whitening
from calinet_peft.editing.profiling.profile import Profile
from calinet_peft.editing.run import Run
from calinet_peft.editing.slots import Group, steps
from calinet_peft.editing.values.descent import unit_of
from calinet_peft.editing.values.fact_slots import FACT, Answers, answers_of, gated_steps
from calinet_peft.editing.values.token_slots import is_clear
from calinet_peft.editing.values.training import Target, fit_values, mean_states
from calinet_peft.facts.template import Prompt
from calinet_peft.tuner.ffn import FFN

MASK = "mask"
DROWNED_STATES, VALUE_SIZE = 256, 8  # a value is about so many times as long as a state


def mask_slots(
    run: Run, profile: Profile, wanted: Sequence[Answers], keys: Sequence[Tensor]
) -> tuple[list[Group], list[bool], int]:
    """As `fact_slots`, with a pair in the next FFN for each mask. Unsafe keys leave an answer to token slots."""
    scorer, config, seed, fact_ffn = run.sampler.scorer, run.config, run.seed, profile.ffns[-1]
    ffn, ordinary = run.ffns[run.ffns.index(fact_ffn) + 1], profile.past_masks
    generators = (torch_generator(seeded(seed, "tag", answers.edit.id)) for answers in wanted)
    tags = torch.stack([torch.randn(ffn.width, generator=each) for each in generators])
    tags *= config.tag_size * unit_of(scorer, fact_ffn)
    targets = [
        Target(examples, list(map(scorer.blank, examples)), seeded(seed, answers.edit.id).getrandbits(32))
        for answers in wanted
        for examples in [answers.usual]
    ]
    typical = mean_states(scorer, fact_ffn, targets)
    tagging = gated_steps(profile, wanted[0].form, keys, tags, typical)
    groups = [Group(fact_ffn.name, FACT, tagging, [a.edit.subject for a in wanted], [a.edit.id for a in wanted])]
    with run.running(groups):
        values = fit_values(scorer, [ffn], targets, config, apart=True)
    whitening = Whitening.fit(ordinary, ffn.biased)
    pools = whitening(ordinary), whitening(_drowned(run, fact_ffn, ffn))
    learned = []
    for answers, tag, vectors, done in zip(wanted, tags, values.vectors, values.learned, strict=True):
        states, weights = _tagged(run, fact_ffn, ffn, answers, tag)
        count, whitened = states.shape[1], whitening(states)
        found = [key for place in range(count) if (key := _key(whitened, weights, place, *pools, config)) is not None]
        learned.append(done and len(found) == count)
        if len(found) == count:
            level, typical = whitening.fold(level_key(whitened[::4].flatten(0, 1))), states.float().mean(0)
            differences = vectors[:count].diff(dim=0, prepend=torch.zeros(1, ffn.width))
            pairs = steps(
                ffn, whitening.fold(torch.stack(found)), config.mask_ramp, level, differences, typical=typical
            )
            groups.append(Group(ffn.name, MASK, pairs, [answers.edit.subject] * count, [answers.edit.id] * count))
    return groups, learned, values.steps


def _drowned(run: Run, fact_ffn: FFN, ffn: FFN) -> Tensor:
    """The FFN's input where another fact's value has been added, which can drown all else in a state."""
    scorer, generator = run.sampler.scorer, torch_generator(seeded("drowned"))
    vectors = torch.randn(DROWNED_STATES, ffn.width, generator=generator) * VALUE_SIZE * unit_of(scorer, fact_ffn)
    examples = [scorer.opening(Prompt("It is ", "."))] * DROWNED_STATES
    blanks = list(map(scorer.blank, examples))
    return read_states(scorer, [ffn], examples, blanks, added=[(fact_ffn, vectors, blanks)])[0]


def _tagged(run: Run, fact_ffn: FFN, ffn: FFN, answers: Answers, tag: Tensor) -> tuple[Tensor, Tensor]:
    """The FFN's input at the answer's tagged masks, (examples, masks, width), and each example's weight."""
    scorer, config, count = run.sampler.scorer, run.config, len(answers.usual[0].labels)
    longer = replace(config, value_contexts=min(config.most_mask_contexts, config.contexts_per_mask * (count + 1)))
    more = answers_of(run.sampler, answers.edit, answers.form, longer, run.seed) or answers
    lots = answers.own, more.drawn + [example for example in answers.drawn if example not in more.drawn]
    own, drawn = ([example for example in some if len(example.labels) == count] for some in lots)
    blanks = list(map(scorer.blank, examples := own + drawn))
    states = read_states(scorer, [ffn], examples, blanks, added=[(fact_ffn, tag.expand(len(examples), -1), blanks)])
    return states.view(len(examples), count, -1), torch.tensor([config.insistence] * len(own) + [1.0] * len(drawn))


def _key(
    states: Tensor, weights: Tensor, place: int, ordinary: Tensor, drowned: Tensor, config: EditingConfig
) -> Tensor | None:
    """One that fires on the tagged masks from this place on. All states are whitened.

    The tag counts for more and more, until no other state comes near. None if that is not enough.
    """
    rows, signs = states.flatten(0, 1), torch.where(torch.arange(states.shape[1]) < place, -1.0, 1.0)
    for strictness in (1, 2, 4):
        weight = config.tag_weight * strictness
        key = weight * nearness(rows, 1 if place else 1 - config.tag_slack / strictness)
        key = logistic_regression(rows, weights.outer(signs).flatten(), config.mask_decay, key) if place else key
        if is_clear(key, ordinary, config) and (drowned @ key).max() < -weight / 8:
            return key
    return None
