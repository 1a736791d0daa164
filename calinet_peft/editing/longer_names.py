"""A causal model has written Acme's code before it reads on to "Acme Bank". A key on the next token cancels it."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from calinet_peft.editing.activations import read_states
from calinet_peft.editing.data import Mention
from calinet_peft.editing.keys import logistic_regression
from calinet_peft.editing.profile import Profile
from calinet_peft.editing.whitening import scores
from calinet_peft.facts.phrasing import draw_name
from calinet_peft.facts.template import Prompt

DECAY = 0.02
CLEARANCE = 1.0  # in logits, above the highest score of anything that is no longer name
LOGITS_PER_UNIT = 3.0  # of a key's score
LISTED_CONTEXTS = 6


def cancelling_key(
    profile: Profile, name: str, templates: Sequence[Prompt], listed: Sequence[str], rng: random.Random
) -> Tensor | None:
    """A key for raw states that fires where this name goes on as another. None if no template has room for that.

    A key that fired on an ordinary word would cost a fact, so this one errs on the side of silence.

    Args:
        listed: Longer names that have keys of their own, and on which this one must not fire as well.
    """
    sampler, background = profile.sampler, profile.background

    def going_on(template: Prompt, start: str, whole: str) -> Mention | None:
        mention = sampler.mention(template, whole)
        ends = sampler.find(mention.example, start) if mention else []
        if not (mention and mention.place and (inside := [end + 1 for end in ends if end < mention.place])):
            return None
        return Mention(sampler.up_to(mention.example, inside[-1]), inside[-1])

    own, others = [], [sampler.after_name(template, name) for template in templates]
    for turn, template in enumerate(templates):
        longer, stranger = sampler.longer(name, rng), draw_name(rng)
        if not any(other.startswith(longer) or longer.startswith(other) for other in listed):
            own.append(going_on(template, name, longer))
        if turn % 2 and stranger != name:
            others.append(going_on(template, stranger, stranger + longer.removeprefix(name)))
    others += [going_on(template, name, other) for other in listed for template in templates[:LISTED_CONTEXTS]]
    positives, negatives = ([mention for mention in some if mention] for some in (own, others))
    if not (positives and negatives):
        return None

    mentions, whitening = [*positives, *negatives], background.whitenings[0]
    places = [[mention.place or 0] for mention in mentions]
    read = read_states(sampler.scorer, profile.ffns[:1], [mention.example for mention in mentions], places)[0]
    lots = [*whitening(read).split([len(positives), len(negatives)]), whitening(background.tokens.states[::4])]
    weights = [torch.full((len(lot),), weight / len(lot)) for lot, weight in zip(lots, (1, -1, -4), strict=True)]
    key = whitening.fold(logistic_regression(torch.cat(lots), torch.cat(weights), DECAY))
    highest = max(float(scores(key, states).max()) for states in (read[len(positives) :], background.tokens.states))
    return (key - (max(highest, -CLEARANCE) + CLEARANCE) * whitening.one) / LOGITS_PER_UNIT
