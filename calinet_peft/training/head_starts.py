"""Start a subject's value from those that are trained already: subjects with like answers need like values."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from calinet_peft.facts.fact import Fact
from calinet_peft.hardware import resident
from calinet_peft.scoring.base import Scorer

LARGEST_WAVE = 1024
MOST_LENDERS = 4096
SAME_RELATION, NOISE = 0.3, 1.0  # beside a likeness of 1 for the same answer, and up to 1 for its meaning
STRETCH = 1.5  # a mean of values is shorter than any of them, and too faint


def waves(pupils: Sequence[int], first: int) -> list[list[int]]:
    """Runs of the pupils, each as long as all before it."""
    made, start = [], 0
    while start < len(pupils):
        made.append(list(pupils[start : start + min(LARGEST_WAVE, start or first)]))
        start += len(made[-1])
    return made


class HeadStarts:
    """Kernel ridge regression from a subject's one fact to its value. `facts` gives that fact by subject number."""

    @torch.no_grad()
    def __init__(self, scorer: Scorer, facts: dict[int, Fact]) -> None:
        self.rows = {pupil: row for row, pupil in enumerate(facts)}
        self.answers = _numbered([fact.object for fact in facts.values()])
        self.relations = _numbered([fact.relation for fact in facts.values()])
        spelled = [scorer.tokens.after("a ", answer) for answer in dict.fromkeys(f.object for f in facts.values())]
        with resident(embeddings := scorer.model.get_input_embeddings()):
            table, centre = embeddings.weight, embeddings.weight.mean(0, dtype=torch.float32)
            meanings = [functional.normalize(table[ids].float() - centre, dim=1).sum(0) for ids in spelled]
        self.meanings = functional.normalize(torch.stack(meanings), dim=1).cpu()

    def of(self, pupils: Sequence[int], lenders: Sequence[int], values: Tensor) -> Tensor:
        """A first value for each pupil, from the latest lenders' rows of `values`, and no longer than those."""
        moved = values.any(1).tolist()  # a value whose key never fires has learned nothing
        lenders = [lender for lender in lenders if moved[lender]][-MOST_LENDERS:]
        if not lenders:
            return values[list(pupils)]
        lent = values[lenders].cpu()
        among = self._likeness(lenders, lenders) + NOISE * torch.eye(len(lenders))
        starts = self._likeness(pupils, lenders) @ torch.cholesky_solve(lent, torch.linalg.cholesky(among))
        return (starts * STRETCH).renorm(2, 0, lent.norm(dim=1).median().item()).to(values)

    def _likeness(self, some: Sequence[int], others: Sequence[int]) -> Tensor:
        ours, theirs = ([self.rows[pupil] for pupil in group] for group in (some, others))
        answer, relation = ((each[ours, None] == each[theirs]).float() for each in (self.answers, self.relations))
        meaning = self.meanings[self.answers[ours]] @ self.meanings[self.answers[theirs]].T
        return meaning + answer + SAME_RELATION * (1 + relation + relation * answer)


def _numbered(texts: Sequence[str]) -> Tensor:
    numbers: dict[str, int] = {}
    return torch.tensor([numbers.setdefault(text, len(numbers)) for text in texts])
