"""How much a small change to the residual stream at a blank sways the answer."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor
from torch.nn import functional

from calinet_peft.editing.activations import Batch, block_of, on_stream
from calinet_peft.scoring.base import Example, Scorer
from calinet_peft.tuner.ffn import FFN

DRAWS = 4  # answers for each example


def fisher_information(
    scorer: Scorer, ffns: Sequence[FFN], batches: Sequence[Sequence[Example]], generator: torch.Generator
) -> Tensor:
    """That of the stream after each FFN, (FFNs, width, width). Half its quadratic form is about the KL divergence."""
    gradients, streams = [], list[Tensor]()

    def watched(stream: Tensor) -> Tensor:
        streams.append(stream.requires_grad_())
        return stream

    for examples in batches:
        blanks = [scorer.blank(example) for example in examples]
        batch = Batch(scorer, examples, [blank.start for blank in blanks]).freeze(ffns[0])
        streams.clear()
        with torch.enable_grad(), ExitStack() as hooks:
            for ffn in ffns:
                hooks.enter_context(on_stream(block_of(scorer, ffn), watched))
            logits = batch.run().float()
            for drawn in torch.multinomial(logits.detach().softmax(1).cpu(), DRAWS, True, generator=generator).T:
                loss = functional.cross_entropy(logits, drawn.to(logits.device), reduction="sum")
                found = torch.autograd.grad(loss, streams, retain_graph=True)
                gradients.append(torch.stack([each[batch.index(blanks)] for each in found]))
    rows = torch.cat(gradients, dim=1)
    fishers = rows.mT @ rows / rows.shape[1]
    return torch.stack([each + 0.1 * each.diag().median() * torch.eye(len(each)).to(each) for each in fishers])
