"""Train the values of token slots. No attention follows the last FFN, so one pass serves all tokens of an answer."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from calinet_peft.editing.activations import Batch, watching
from calinet_peft.editing.config import EditingConfig
from calinet_peft.editing.values.descent import Values, descend
from calinet_peft.scoring.base import Example, Scorer
from calinet_peft.tuner.ffn import FFN

Due = Sequence[tuple[int, int]]  # where one slot fires: the number of an example, and of one of its labels


def fit_token_values(
    scorer: Scorer, ffn: FFN, examples: Sequence[Example], slots: Sequence[Due], config: EditingConfig
) -> tuple[Values, Tensor]:
    """A value in the last FFN for each slot, and that FFN's mean input where each fires."""
    rows = {row: number for number, row in enumerate(sorted({row for due in slots for row, _ in due}))}
    used = [examples[row] for row in rows]
    batch = Batch(scorer, used, [example.start for example in used]).freeze(ffn)
    labels = torch.tensor([label for example in used for label in example.labels])
    index = batch.index([range(example.start, example.start + len(example.labels)) for example in used])
    firsts = torch.tensor([0, *(len(example.labels) for example in used)]).cumsum(0)
    places = [torch.tensor([int(firsts[rows[row]]) + place for row, place in due]) for due in slots]  # among `labels`

    def trial(step: int, training: list[int], vectors: Tensor) -> tuple[Tensor, Tensor]:
        chosen = torch.stack([places[slot][step % len(places[slot])] for slot in training])
        with batch.adding_at(ffn, vectors[training, 0], (index[0][chosen], index[1][chosen])):
            logits = batch.logits_of(chosen).float()
        losses = functional.cross_entropy(logits, labels[chosen].to(logits.device), reduction="none")
        return torch.autograd.grad(losses.sum(), vectors)[0], losses.detach()

    with torch.no_grad(), watching([ffn], len(used)) as states:
        batch.logits_of(places[0])
    typical = torch.stack([states[0][index[0][own], index[1][own]].mean(0) for own in places]).cpu()
    return descend(scorer, [ffn], [int(labels[own[0]]) for own in places], trial, config.value_rate, config), typical
