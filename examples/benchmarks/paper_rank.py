"""The paper's Table 1: four facts on which rank and CKA disagree."""

import argparse

import torch
from editors import pristine
from paper_cells import authors_book
from paper_printing import header, row
from paper_published import RANK_AND_CKA

from calinet_peft.evaluation.cka import assess_facts
from calinet_peft.facts.template import Prompt
from calinet_peft.scoring.base import Scorer


def table1(args: argparse.Namespace) -> None:
    """CKA against rank, on the unedited model."""
    scorer = pristine(args.model, args.dtype).scorer
    facts, book = list(RANK_AND_CKA), authors_book(args.data, scorer)
    first, whole = (assess_facts(scorer, facts, book, first_token) for first_token in (True, False))
    header("Fact", "Paper: first by rank", "Paper: CKA", "Rank", "Top tokens", "CKA", "CKA, whole answer")
    for fact, one, every in zip(facts, first, whole, strict=True):
        by_rank, cka = RANK_AND_CKA[fact]
        top = _top_tokens(scorer, book.first_prompt(fact))
        scores = ("-" if found.cka is None else f"{found.cka:.2f}" for found in (one, every))
        row(fact, "yes" if by_rank else "no", cka, one.rank, top, *scores)
    control = book.of(facts[-1]).negatives[0].about(facts[-1].subject)
    print(f"\nTop tokens in the last fact's first negative template: {_top_tokens(scorer, control)}")


@torch.no_grad()
def _top_tokens(scorer: Scorer, prompt: Prompt) -> str:
    top = scorer.logits([scorer.opening(prompt)])[-1].topk(3).indices.tolist()
    return ", ".join(scorer.tokens.text([token]).strip() or "(space)" for token in top)
