"""What the values of all answers have in common, from which each one's training starts.

Most of a value tells the layers above to write an answer at this place, and then to stop. One value meets too few
contexts to learn that for every wording, but the mean of many has met them all.
"""

from itertools import islice

import torch
from torch import Tensor

from calinet_peft.editing.config import EditingConfig
from calinet_peft.editing.data import Sampler, seeded
from calinet_peft.editing.values.training import Target, fit_values
from calinet_peft.facts.phrasing import draw_answer, draw_name
from calinet_peft.tuner.ffn import FFN

MOST_TOKENS = 3  # of an answer. Longer ones take many steps, and add nothing to the mean
DRAWS = 20  # for each answer that is wanted


def common_value(sampler: Sampler, ffn: FFN, config: EditingConfig) -> Tensor:
    """For this FFN's output, (1, width), from short built-in answers in any built-in wordings."""
    scorer, rng = sampler.scorer, seeded("common value")

    def target(answer: str) -> Target:
        drawn = (sampler.mention(sampler.draw_any(rng), draw_name(rng), answer) for _ in range(config.value_contexts))
        examples = [each.example for each in drawn if each and len(scorer.blank(each.example)) == 1]
        return Target(examples, list(map(scorer.blank, examples)), rng.getrandbits(32))

    answers = (draw_answer(rng) for _ in range(DRAWS * config.common_answers))
    drawn = (target(answer) for answer in answers if scorer.length(answer) <= MOST_TOKENS)
    if not (targets := list(islice((each for each in drawn if each.examples), config.common_answers))):
        return torch.zeros(1, ffn.width)
    size = config.batch_size(scorer.reads_ahead)
    batches = (targets[start : start + size] for start in range(0, len(targets), size))
    values = [fit_values(scorer, [ffn], batch, config.for_blanks()).vectors for batch in batches]
    return config.common_weight * torch.cat(values).mean(0)
