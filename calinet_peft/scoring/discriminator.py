"""ELECTRA's discriminator, which fills no blank. It says of each token how likely that is to be the original one."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from calinet_peft.errors import CaliNetError
from calinet_peft.runtime.progress import progress_bar
from calinet_peft.scoring.base import Example
from calinet_peft.scoring.sentence_scorer import Sentence, SentenceScorer

DISCRIMINATOR = "ElectraForPreTraining"


def is_discriminator(model: PreTrainedModel) -> bool:
    return any(kind.__name__ == DISCRIMINATOR for kind in type(model).__mro__)


def saved_as_discriminator(config: PreTrainedConfig) -> bool:
    return DISCRIMINATOR in (config.architectures or ())


class DiscriminatorScorer(SentenceScorer):
    """Its scorer is a masked one, which only spells the texts."""

    needs_candidates = True  # each costs a forward pass

    @torch.no_grad()
    def ranks(self, blanks: Sequence[Example], candidates: Sequence[Tensor | None], label: str = "") -> list[int]:
        """Put each candidate in the blank, and rank them by how original they look there."""
        ranks = []
        with progress_bar(label, len(blanks)) as bar:
            for blank, among in zip(blanks, candidates, strict=True):
                words = self.scorer.vocabulary if among is None else among.tolist()
                before, after = blank.input_ids[: blank.start], blank.input_ids[blank.start + 1 :]
                filled = [replace(blank, input_ids=[*before, word, *after]) for word in words]
                odds = torch.cat([self._run([filled[i] for i in batch]) for batch in self._batches(filled)])
                ranks.append(int((odds >= odds[words.index(blank.labels[0])]).sum()))
                bar.update()
        return ranks

    def _cost(self, sentences: Sequence[Sentence]) -> int:
        return len(sentences) * max(len(given) + len(scored) for given, scored in sentences)

    def _means(self, sentences: Sequence[Sentence]) -> list[float]:
        """The mean log-probability of being original, from one pass over the unmasked text."""
        opening, closing = self.tokens.opening, self.tokens.closing
        examples = [
            Example(opening + given + scored + closing, len(opening + given), scored, range(len(scored)))
            for given, scored in sentences
        ]
        means = [0.0] * len(examples)
        for batch in self._batches(examples):
            log_probs = torch.nn.functional.logsigmoid(self._forward([examples[i] for i in batch]).float()).cpu()
            for i, own in zip(batch, log_probs.split([len(examples[i].labels) for i in batch]), strict=True):
                means[i] = own.mean().item()
        return means

    def _forward(self, examples: Sequence[Example]) -> Tensor:
        """The log-odds that each label's token is original. The model's own logits say that it was replaced."""
        ids = torch.tensor([example.input_ids for example in examples], device=self.scorer.device)
        replaced = self.scorer.model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits
        odds = -torch.cat([row[e.start : e.start + len(e.labels)] for row, e in zip(replaced, examples, strict=True)])
        if not odds.isfinite().all():
            raise CaliNetError(
                "The discriminator's output is not finite. Run it in float32 (--dtype float32); if it is already, its "
                "weights are damaged."
            )
        return odds
