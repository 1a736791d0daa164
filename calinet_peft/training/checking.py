"""Find the facts that subject slots have left wrong."""

from collections.abc import Sequence

import torch

from calinet_peft.facts.fact import Fact
from calinet_peft.facts.template import Prompt
from calinet_peft.hardware import fast_precision
from calinet_peft.scoring.base import Scorer
from calinet_peft.training.syllabus import Syllabus

TOLERATED = 0.2  # of a fact's wordings: answer slots do more harm than a few wrong ones
SCREENED = 3


def still_wrong(scorer: Scorer, syllabus: Syllabus) -> list[Fact]:
    """The facts that fail in their first wording, or in many. Where several objects are right, one stands for all.

    A fact that is right in its first few wordings is not asked in the rest.
    """
    facts = [fact for fact in syllabus.taught if fact.object == min(syllabus.right[fact])]
    misses = _misses(scorer, syllabus, facts, slice(SCREENED))
    doubtful = [fact for fact in facts if any(misses[fact])]
    for fact, more in _misses(scorer, syllabus, doubtful, slice(SCREENED, None)).items():
        misses[fact] += more
    return [fact for fact in doubtful if misses[fact][0] or sum(misses[fact]) > TOLERATED * len(misses[fact])]


@torch.no_grad()
def _misses(scorer: Scorer, syllabus: Syllabus, facts: Sequence[Fact], which: slice) -> dict[Fact, list[bool]]:
    """One pass tells: greedy decoding gives an answer exactly when each of its tokens leads after the ones before."""
    prompts = {fact: [t.about(fact.subject) for t in syllabus.taught[fact].taught[which]] for fact in facts}
    asked = [(prompt, answer) for fact in facts for prompt in prompts[fact] for answer in syllabus.right[fact]]
    examples = [scorer.encode(*pair) for pair in asked]
    said: set[tuple[Prompt, str]] = set()
    with fast_precision(scorer.model):
        for batch in scorer.batches(examples, "Checking the facts"):
            tops = scorer.logits([examples[i] for i in batch]).argmax(1).split([len(examples[i].labels) for i in batch])
            said |= {asked[i] for i, top in zip(batch, tops, strict=True) if top.tolist() == examples[i].labels}
    return {
        f: [all((prompt, answer) not in said for answer in syllabus.right[f]) for prompt in prompts[f]] for f in facts
    }
