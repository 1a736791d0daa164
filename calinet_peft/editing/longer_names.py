"""A causal model has written Acme's code before it reads on to "Acme Bank". A key on the next token cancels it."""

import random
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from calinet_peft.editing.activations import read_states
from calinet_peft.editing.data import Mention, Sampler, recased
from calinet_peft.editing.keys import logistic_regression
from calinet_peft.editing.profile import Profile
from calinet_peft.editing.whitening import scores
from calinet_peft.facts.phrasing import draw_answer, draw_name
from calinet_peft.facts.template import Prompt
from calinet_peft.scoring.base import Example

DECAY = 0.02
ROUNDS, MINED = 3, 32  # the ordinary tokens that score highest count for more in the next round
CLEARANCE = 0.8  # in logits, above the highest score of anything that is no longer name
LOGITS_PER_UNIT = 3.0  # of a key's score
LISTED_CONTEXTS = 6
SPLICED_CONTEXTS, ORDINARY_TOKENS, NAME_TOKENS = 12, 20, 6  # in each such context, so many are put after the name

_Read = tuple[Example, Sequence[int]]


def cancelling_key(
    profile: Profile, name: str, templates: Sequence[Prompt], listed: Sequence[str], rng: random.Random
) -> Tensor | None:
    """A key for raw states that fires where this name goes on as another. None if no template has room for that.

    A key that fired on an ordinary word would cost a fact, so this one errs on the side of silence.

    Args:
        listed: Longer names that have keys of their own, and on which this one must not fire as well.
    """
    sampler, background = profile.sampler, profile.background

    def unlisted() -> str | None:
        longer = sampler.longer(name, rng)
        return None if any(other.startswith(longer) or longer.startswith(other) for other in listed) else longer

    positives, negatives = list[_Read](), list[_Read]()
    for template in templates:
        positives += _going_on(sampler, template, name, longer) if (longer := unlisted()) else ()
    for template in rng.sample(list(templates), min(len(templates), SPLICED_CONTEXTS)):
        endings = [longer.removeprefix(name) for longer in (unlisted() for _ in range(NAME_TOKENS)) if longer]
        tokens = [token for ending in endings if ending[0] == " " for token in sampler.tokens.following(ending)[:1]]
        followers = [token for token in rng.choices(sampler.followers, k=ORDINARY_TOKENS) if token not in tokens]
        positives += _spliced(sampler.mention(template, name), tokens)
        if (stranger := draw_name(rng)) != name:
            negatives += _spliced(sampler.mention(template, stranger), tokens)
        if whole := sampler.mention(*recased(template, name, rng, 0.3), draw_answer(rng)):
            negatives += _spliced(whole, followers)
            negatives.append((whole.example, range(max(1, whole.example.context), len(whole.example.input_ids))))
    negatives += [(m.example, [m.place or 0]) for t in templates if (m := sampler.after_name(t, name))]
    for other in listed:
        negatives += [read for t in templates[:LISTED_CONTEXTS] for read in _going_on(sampler, t, name, other)]
    if not (positives and negatives):
        return None

    (examples, places), whitening = zip(*positives, *negatives, strict=True), background.whitenings[0]
    read = read_states(sampler.scorer, profile.ffns[:1], examples, places)[0]
    own, others = read[: len(positives)], read[len(positives) :]
    ordinary = background.tokens.states
    lots = [(own, 1.0), (others, -4.0), (ordinary[::4], -4.0)]
    for _ in range(ROUNDS):
        weights = torch.cat([torch.full((len(lot),), weight / len(lot)) for lot, weight in lots])
        key = whitening.fold(logistic_regression(whitening(torch.cat([lot for lot, _ in lots])), weights, DECAY))
        lots.append((ordinary[scores(key, ordinary).argsort(descending=True)[:MINED]], -0.5))
    threshold = max(0.0, float(scores(key, others).max()) + CLEARANCE, float(scores(key, ordinary).max()) + CLEARANCE)
    return (key - threshold * whitening.one) / LOGITS_PER_UNIT


def _going_on(sampler: Sampler, template: Prompt, start: str, whole: str) -> Iterator[_Read]:
    """The token with which a name that has this start goes on."""
    mention = sampler.mention(template, whole)
    ends = sampler.find(mention.example, start) if mention else []
    if mention and mention.place and (inside := [end + 1 for end in ends if end < mention.place]):
        yield sampler.up_to(mention.example, inside[-1]), inside[-1:]


def _spliced(mention: Mention | None, tokens: Sequence[int]) -> Iterator[_Read]:
    """Each of these tokens right after the name. What comes before them is read once."""
    if mention and mention.place is not None:
        head = mention.example.input_ids[: mention.place + 1]
        for token in tokens:
            yield Example([*head, token], len(head), [token], range(1), context=len(head)), [len(head)]
