"""Slots in the last FFN for single tokens that a fact's value does not bring about.

One value can seldom carry a very long answer, or a masked model's answer of many tokens. And a model with too few
layers for a subject code has no fact slots at all. A token's key then reads the model's own state where the token is
due, and is fitted against the same wording about other subjects.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from calinet_peft.editing.activations import read_states
from calinet_peft.editing.config import EditingConfig
from calinet_peft.editing.data import Sampler, seeded
from calinet_peft.editing.fact_slots import Answers
from calinet_peft.editing.keys import fit_key
from calinet_peft.editing.slots import Group, steps
from calinet_peft.editing.values import Target, fit_values
from calinet_peft.editing.whitening import Whitening
from calinet_peft.facts.corpus import paragraphs
from calinet_peft.facts.phrasing import draw_name
from calinet_peft.scoring.base import Example, Scorer
from calinet_peft.tuner.ffn import FFN

TOKEN = "token"
OTHER_SUBJECTS, OTHER_QUESTIONS = 4, 32  # for each wording, and for each edit
OWN_SCORE = 0.5  # the least that a wording which must work gets


def unsaid_labels(scorer: Scorer, examples: Sequence[Example]) -> list[list[int]]:
    """For each example, the labels that the model is not sure of, when it is given those before them."""
    whole = [replace(example, answer=range(len(example.labels))) for example in examples]
    return [[i for i, log_prob in enumerate(score.log_probs) if log_prob < -0.6] for score in scorer.score(whole)]


def token_slots(
    sampler: Sampler, ffn: FFN, wanted: Sequence[Answers], names: Sequence[str], config: EditingConfig, seed: int
) -> tuple[list[Group], int]:
    """A pair for each token that is unsaid in any of these examples, and the steps taken. All other slots must run.

    Args:
        names: The table's subjects.
    """
    scorer, rng = sampler.scorer, seeded("tokens")
    ordinary = [
        m.example
        for _ in range(config.other_prompts // 3)
        if (m := sampler.mention(sampler.draw_any(rng), draw_name(rng), draw_name(rng)))
    ]
    texts = [
        scorer.passage(sampler.tokens.of(text)[: scorer.max_length // 2], rng)
        for text in paragraphs()[: config.text_tokens // 160]
    ]
    everywhere = [range(len(e.decoder_ids or e.input_ids)) for e in texts]
    pool = torch.cat([*_at_labels(scorer, ffn, ordinary), read_states(scorer, [ffn], texts, everywhere)[0]])
    whitening = Whitening.fit(pool, ffn.biased)
    pool = whitening(pool)

    groups, taken = [], 0
    for answers in wanted:
        keys, targets = _keys(sampler, ffn, answers, names, whitening, pool, config, seed)
        for start in range(0, len(targets), config.subjects_per_batch):
            part = slice(start, start + config.subjects_per_batch)
            values = fit_values(scorer, ffn, targets[part], config)
            weights = steps(
                ffn, whitening.fold(torch.stack(keys[part])), config.key_ramp, whitening.one, values.vectors
            )
            count, taken = len(values.vectors), taken + values.steps
            groups.append(Group(ffn.name, TOKEN, weights, [answers.edit.subject] * count, [answers.edit.id] * count))
    return groups, taken


def _keys(
    sampler: Sampler,
    ffn: FFN,
    answers: Answers,
    names: Sequence[str],
    whitening: Whitening,
    pool: Tensor,
    config: EditingConfig,
    seed: int,
) -> tuple[list[Tensor], list[Target]]:
    scorer, name, rng = sampler.scorer, answers.edit.facts[0].subject, seeded(seed, "tokens", answers.edit.id)
    examples, strangers = [*answers.own, *answers.drawn], [other for other in names if other != name]

    def stranger(turn: int) -> str:
        return (
            rng.choice(strangers)
            if strangers and turn % 4 == 0
            else sampler.similar(name, rng)
            if turn % 2
            else draw_name(rng)
        )

    misses = [
        (row, mention.example)
        for row, template in enumerate(answers.templates)
        for turn in range(OTHER_SUBJECTS)
        if (mention := sampler.mention(template, stranger(turn), answers.answer))
        and mention.example != examples[row]
        and len(mention.example.labels) == len(examples[row].labels)
    ]
    unasked = (
        t for _ in range(OTHER_QUESTIONS) if (t := sampler.draw_any(rng)) not in answers.edit.question.phrases.templates
    )
    others = [mention.example for template in unasked if (mention := sampler.mention(template, name))]
    own, near, other = (
        [whitening(s) for s in _at_labels(scorer, ffn, some)] for some in (examples, [e for _, e in misses], others)
    )

    keys, targets = [], []
    unsaid = {(i, e.labels[i]) for e, some in zip(examples, unsaid_labels(scorer, examples), strict=True) for i in some}
    for place, label in sorted(unsaid):
        rows = [row for row, example in enumerate(examples) if example.labels[place : place + 1] == [label]]
        positives = torch.stack([own[row][place] for row in rows])
        paired = [own[row][place] - states[place] for (row, _), states in zip(misses, near, strict=True) if row in rows]
        elsewhere = [states[[token != label for token in e.labels]] for e, states in zip(examples, own, strict=True)]
        negatives = torch.cat([pool, *other, *elsewhere])
        key = fit_key(positives, torch.stack(paired) if paired else pool[:0], negatives, config.key_slack)
        for row in (row for row in rows if row < len(answers.own)):
            state = own[row][place]
            key[:-1] += (OWN_SCORE - state @ key).clamp(min=0) * state[:-1] / state[:-1].square().sum()
        keys.append(key)
        alone = [_only(examples[row], place) for row in rows]
        targets.append(Target(alone, [[example.start] for example in alone], rng.getrandbits(32)))
    return keys, targets


def _only(example: Example, place: int) -> Example:
    return replace(example, start=example.start + place, labels=[example.labels[place]], answer=range(1))


def _at_labels(scorer: Scorer, ffn: FFN, examples: Sequence[Example]) -> Sequence[Tensor]:
    places = [range(example.start, example.start + len(example.labels)) for example in examples]
    return read_states(scorer, [ffn], examples, places)[0].split(list(map(len, places)))
