"""A causal model has written Acme's code before it reads on to "Acme Bank". A key on the next token cancels it.

That token's state tells surely whether it has a capital, and only faintly which name came before it. So the key is a
sum of two: the background's key for capitals, and one that is fitted among capitalised tokens alone.
"""

import math
import random
from collections.abc import Iterator, Sequence

from torch import Tensor

from calinet_peft.editing.data import Mention, Sampler, recased
from calinet_peft.editing.linear.solvers import Lot, fit_lots
from calinet_peft.editing.linear.whitening import scores
from calinet_peft.editing.prefix_trees import read_branching
from calinet_peft.editing.profiling.profile import Profile
from calinet_peft.facts.phrasing import draw_answer, draw_name
from calinet_peft.facts.template import Prompt
from calinet_peft.scoring.base import Example

SAME_NAME = 2  # so many of the background's tokens may score higher, since it can hold the name by chance
LOGITS_PER_UNIT = 3.0  # of a key's score
LISTED_CONTEXTS = 6
MOST_IN_NAMES = 2048  # states of the table's names, against which a key is fitted
ORDINARY_TOKENS, NAME_TOKENS = 14, 8  # in each context, so many are put after the name

_Read = tuple[Example, Sequence[int]]


def cancelling_key(
    profile: Profile,
    name: str,
    number: int,
    templates: Sequence[Prompt],
    listed: Sequence[str],
    in_names: Tensor,
    rng: random.Random,
) -> tuple[Tensor, Tensor] | None:
    """A key for raw states that fires where this name goes on as another, and some such states. None if no template
    has room for that.

    A key that fired by mistake would cancel any subject's code, so this one errs on the side of silence. The mistakes
    of all subjects add up, so each later subject's key is the more cautious.

    Args:
        number: That of the subject's code.
        listed: Longer names that have keys of their own, and on which this one must not fire as well.
        in_names: States at the tokens of the table's names.
    """
    sampler, tokens, whitening = profile.sampler, profile.background.tokens, profile.background.whitenings[0]

    def unlisted() -> Iterator[list[int]]:
        """How longer names go on, up to their first capital. A space may be a token of its own."""
        for longer in (sampler.longer(name, rng) for _ in range(NAME_TOKENS)):
            if longer[len(name) :][:1] == " " and not any(o.startswith(longer) or longer.startswith(o) for o in listed):
                ids = sampler.tokens.following(longer.removeprefix(name))
                yield from [ids[:count] for count in (1, 2) if ids and sampler.has_capital(ids[:count][-1])][:1]

    positives, negatives = list[_Read](), list[_Read]()
    for template in templates:
        going_on = list(unlisted())
        positives += _spliced(sampler.mention(template, name), going_on)
        if (stranger := draw_name(rng)) != name:
            negatives += _spliced(sampler.mention(template, stranger), going_on[:3])
        if whole := sampler.mention(*recased(template, name, rng, 0.3), draw_answer(rng)):
            followers = rng.choices(sampler.followers, k=ORDINARY_TOKENS)
            negatives += _spliced(whole, [[token] for token in followers if not sampler.has_capital(token)])
            negatives.append((whole.example, range(max(1, whole.example.context), len(whole.example.input_ids))))
    for other in listed:
        negatives += [read for t in templates[:LISTED_CONTEXTS] for read in _going_on(sampler, t, name, other)]
    if not (positives and negatives):
        return None

    config, (examples, places) = profile.config, zip(*positives, *negatives, strict=True)
    read = read_branching(sampler.scorer, profile.ffns[0], examples, places)
    own, others = read[: len(positives)], read[len(positives) :]
    capitals = [sampler.has_capital(example.input_ids[place]) for example, some in negatives for place in some]
    some_names = in_names[:: 1 + len(in_names) // MOST_IN_NAMES]  # the threshold heeds them all
    lots = [
        Lot(own, 1.0),
        Lot(others[capitals], -1.0),
        Lot(tokens.states[tokens.capitals], -4.0),
        Lot(some_names, -1.0),
    ]
    key = whitening.fold(fit_lots(lots, whitening, config.cancel_decay))
    key = key + config.capital_weight * tokens.capital_key
    key = key + _in_chats(profile, own, others) if sampler.scorer.chats else key
    ordinary = float(scores(key, tokens.states).topk(SAME_NAME + 1).values[-1])
    highest = (float(scores(key, part).max()) for part in (others, *in_names.split(MOST_IN_NAMES)) if len(part))
    threshold = max(0.0, ordinary, *highest) + config.cancel_clearance
    threshold += config.cancel_caution * math.log(max(1, number / config.few_subjects))
    return (key - threshold * whitening.one) / LOGITS_PER_UNIT, own


def _in_chats(profile: Profile, own: Tensor, others: Tensor) -> Tensor:
    """A key that scores 0 on a cancelling key's `own` states, which like the `others` are from chats, and low in text.

    Articles are full of names of several words, on which the keys of several subjects fire at once and spoil the text.
    """
    whitening, plain = profile.background.whitenings[0], profile.plain_text
    lots = [Lot(own, 1.0), Lot(others, 1.0), Lot(plain, -2.0)]
    key = whitening.fold(fit_lots(lots, whitening, profile.config.cancel_decay))
    key = key - scores(key, own).mean() * whitening.one
    return key * profile.config.cancel_text_margin / max(1.0, -float(scores(key, plain).mean()))


def _going_on(sampler: Sampler, template: Prompt, start: str, whole: str) -> Iterator[_Read]:
    """The token with which a name that has this start goes on."""
    mention = sampler.mention(template, whole)
    ends = sampler.find(mention.example, start) if mention else []
    if mention and mention.place and (inside := [end + 1 for end in ends if end < mention.place]):
        yield sampler.up_to(mention.example, inside[-1]), inside[-1:]


def _spliced(mention: Mention | None, endings: Sequence[list[int]]) -> Iterator[_Read]:
    """The last token of each ending, put right after the name. What comes before them is read once."""
    if mention and mention.place is not None:
        head = mention.example.input_ids[: mention.place + 1]
        for ids in (head + ending for ending in endings):
            yield Example(ids, len(ids) - 1, ids[-1:], range(1), context=len(head)), [len(ids) - 1]
