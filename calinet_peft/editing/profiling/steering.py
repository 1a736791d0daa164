"""A steering vector, which makes a blank attend to the words of its question.

Left alone, a blank attends mostly to the start of the text, and its state tells little of what was asked. A slot adds
this vector, so the fact FFN's gates read the question far better, and only where an edited subject has been named.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from calinet_peft.editing.activations import Batch
from calinet_peft.editing.checkpoint import check_finite
from calinet_peft.editing.config import EditingConfig
from calinet_peft.editing.data import Sampler, recased, seeded, torch_generator
from calinet_peft.editing.profiling.fisher import fisher_information
from calinet_peft.editing.profiling.hop import Hop
from calinet_peft.facts.library import built_in_relations
from calinet_peft.facts.phrasing import draw_name
from calinet_peft.facts.template import SUBJECT, Prompt
from calinet_peft.runtime.progress import progress_bar
from calinet_peft.scoring.base import Example
from calinet_peft.tuner.ffn import FFN

ROWS, BATCHES_PER_STEP, FISHER_BATCHES = 50, 9, 3
RIDGE = 0.3
HEIGHTS = (0.96, 0.98, 1.0, 1.02, 1.04)  # that slot's varies with the state


def height_in(example: Example) -> float:
    """One that the steering slot might have in this example."""
    return HEIGHTS[sum(example.input_ids) % len(HEIGHTS)]


def train_steering(sampler: Sampler, ffns: Sequence[FFN], config: EditingConfig) -> Tensor:
    """A vector for the relay FFN's output in each form, (forms, width), given that FFN and the fact FFN.

    It is 0 where any token may be a blank, since it would spoil all the text after a name.
    """
    found, rng = torch.zeros(len(sampler.forms), ffns[0].width), seeded("steering")
    if not sampler.has_own_token(sampler.forms[0]):
        return found
    examples, meanings = _questions(sampler, rng, config.steering_prompts)
    parts = [slice(start, start + ROWS) for start in range(0, len(examples), ROWS)]
    with progress_bar("Steering attention", len(parts) + config.steering_steps) as bar:
        batches = []
        for part in parts:
            batches.append(_Questions.of(sampler, ffns, examples[part], meanings[part]))
            bar.update()
        sample = [examples[part] for part in rng.sample(parts, min(len(parts), FISHER_BATCHES))]
        (fisher,) = fisher_information(sampler.scorer, ffns[1:], sample, torch_generator(rng))
        below = batches[0].hop.below.fetch()[batches[0].firsts]
        vector, unit = torch.zeros_like(below[0], requires_grad=True), float(below.square().mean(1).sqrt().median())
        optimizer = torch.optim.Adam([vector], betas=(0.8, 0.95))
        for step in range(config.steering_steps):
            optimizer.param_groups[0]["lr"] = (
                config.steering_rate * unit * min(1, 2 * (1 - step / config.steering_steps))
            )
            with torch.enable_grad():
                error, divergence = _losses(vector, rng.sample(batches, min(len(batches), BATCHES_PER_STEP)), fisher)
                check_finite(loss := error + config.steering_change_weight * divergence)
                optimizer.zero_grad()
                loss.backward()
            optimizer.step()
            bar.update()
    found[0] = vector.detach().cpu()
    return found


@dataclass(frozen=True)
class _Questions:
    """A batch, with a mask of its blanks, the index of each row's first, and what each row asks."""

    hop: Hop
    blanks: Tensor
    firsts: tuple[Tensor, Tensor]
    meanings: Tensor

    @classmethod
    def of(cls, sampler: Sampler, ffns: Sequence[FFN], examples: Sequence[Example], meanings: Tensor) -> "_Questions":
        places = [sampler.scorer.blank(example) for example in examples]
        batch = Batch(sampler.scorer, examples, [place.start for place in places], ffns[1].up)
        hop = Hop(batch, *ffns)
        blanks = batch.mask(places, hop.below.fetch())[..., None]
        return cls(hop, blanks, batch.index([place[:1] for place in places]), meanings.to(blanks))


def _losses(vector: Tensor, batches: Sequence[_Questions], fisher: Tensor) -> tuple[Tensor, Tensor]:
    """The error of a ridge regression from the blanks to the meanings, and the divergence that no eraser takes off."""
    runs = [each.hop.run(each.blanks * vector, whole=each is batches[0]) for each in batches]
    states = torch.cat([(b.hop.states.fetch() + moved)[b.firsts] for b, (moved, _) in zip(batches, runs, strict=True)])
    states = functional.normalize(states - states.mean(0), dim=0) * (len(states) / states.shape[1]) ** 0.5
    meanings = torch.cat([each.meanings for each in batches]).to(states)
    kernel = states @ states.T + RIDGE * torch.eye(len(states)).to(states)
    change = runs[0][1][batches[0].firsts]
    change = change - change.mean(0)
    error = RIDGE * (meanings * torch.linalg.solve(kernel, meanings)).sum(1).mean()
    return error, (change @ fisher * change).sum(1).mean() / 2


def _questions(sampler: Sampler, rng: random.Random, count: int) -> tuple[list[Example], Tensor]:
    """Prompts about random names. What each means is the sum of its words' embeddings, and of its relation's."""

    def words(template: Prompt) -> Tensor:
        text = f"{template.before}{template.after}".replace(SUBJECT, "")
        return functional.normalize(sampler.embeddings[sampler.tokens.of(text)].sum(0), dim=0)

    drawn: list[tuple[Example, Tensor]] = []
    while len(drawn) < count:
        relation = rng.choice(built_in_relations())
        if template := sampler.draw(relation.phrases, sampler.forms[0], rng):
            typical = torch.stack([words(each) for each in rng.sample(relation.phrases.templates, 10)]).mean(0)
            if mention := sampler.mention(*recased(template, draw_name(rng, relation.subjects), rng)):
                drawn.append((mention.example, 0.6 * words(template) + typical))
    drawn.sort(key=lambda each: (each[0].input_ids[: each[0].context], len(each[0].input_ids)))  # to share openings
    meanings = torch.stack([meaning for _, meaning in drawn])
    directions, sizes, _ = torch.linalg.svd(meanings - meanings.mean(0), full_matrices=False)
    evened = directions * sizes / (sizes**2 + sizes.square().mean()).sqrt()
    return [example for example, _ in drawn], evened / evened.square().sum(1).mean().sqrt()
