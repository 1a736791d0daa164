"""Record what an adapter says, so that its merged model can be compared with it after the adapter has left memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from calinet_peft.evaluation.mentions import Lexicon
from calinet_peft.evaluation.replies import answers_with_room, first_of_each_form, hard_negatives_of, judged
from calinet_peft.facts.corpus import paragraphs
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.revision import right_answers
from calinet_peft.facts.template import Prompt
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.scoring import Answerer
from calinet_peft.scoring.base import Example, Scorer

KEPT_LOGITS = 256  # at each position. All of them would take more memory than the model, for a large table
_ORDINARY_TEXTS, _WORDS = 16, 12


@dataclass(frozen=True)
class _Question:
    fact: Fact
    prompt: Prompt
    right: Sequence[str]
    hard_negatives: Lexicon


@dataclass(frozen=True)
class _Logits:
    """The highest logits of a batch and their tokens, (labels, kept), and each position's largest size, (labels,)."""

    examples: list[Example]
    values: Tensor
    tokens: Tensor
    sizes: Tensor


@dataclass(frozen=True)
class Reference:
    """An adapter's logits and answers. It holds no model.

    Attributes:
        asked: How many questions about its facts it was asked.
        right: Those that it answered rightly.
    """

    asked: int
    right: list[_Question]
    logits: list[_Logits]

    @classmethod
    @torch.no_grad()
    def record(cls, scorer: Scorer, facts: Sequence[Fact], book: Phrasebook) -> "Reference":
        """Slots are silent on other text, so the facts are where a fault would show."""
        sayable = (fact for fact in facts if not scorer.tokens.unspellable(fact.object))
        right, hard_negatives = right_answers(facts, book), hard_negatives_of(facts, book)
        questions = [_Question(f, p, right[f], hard_negatives[f]) for f in sayable for p in _prompts(scorer, book, f)]
        openings = (" ".join(text.split()[:_WORDS]) for text in paragraphs()[:_ORDINARY_TEXTS])
        examples = [scorer.encode(q.prompt, q.fact.object) for q in questions]
        examples += [scorer.opening(Prompt(f"{opening} ")) for opening in openings]
        logits = []
        for batch in scorer.batches(examples, "Reading the adapter"):
            found = scorer.logits(chosen := [examples[i] for i in batch]).cpu()
            values, tokens = found.topk(min(KEPT_LOGITS, found.shape[1]))
            sizes = found.nan_to_num_(neginf=0).abs_().amax(1)  # a model may rule a token out with -inf
            logits.append(_Logits(chosen, values.float(), tokens, sizes.float()))
        faults = _faults(scorer, questions, "Asking the adapter")
        return cls(len(questions), [q for q, fault in zip(questions, faults, strict=True) if not fault], logits)

    @property
    def prompts(self) -> int:
        return sum(len(batch.examples) for batch in self.logits)

    @property
    def said(self) -> list[Fact]:
        return list(dict.fromkeys(question.fact for question in self.right))

    @torch.no_grad()
    def error(self, scorer: Scorer, outliers: float = 0.0) -> float:
        """The largest difference in a kept logit or in the top one, as a share of the largest at its position.

        This share of the positions, the worst, is left out, unless a logit there is not a number.
        """
        found = []
        for batch in self.logits:
            logits = scorer.logits(batch.examples).cpu()
            read = torch.cat([logits.amax(1, keepdim=True), logits.gather(1, batch.tokens)], dim=1).float()
            expected = torch.cat([batch.values[:, :1], batch.values], dim=1)
            gaps = (read - expected).abs().where(read != expected, 0)
            found.append((gaps.amax(1) / batch.sizes).nan_to_num(torch.inf, torch.inf))
        errors = torch.cat(found).sort(descending=True).values
        return float(errors[0 if errors[0].isinf() else int(outliers * len(errors))])

    def lost(self, scorer: Answerer) -> list[Fact]:
        """The facts that another model gets wrong in a prompt in which the adapter had them right."""
        faults = _faults(scorer, self.right, "Checking the facts")
        return list(dict.fromkeys(q.fact for q, fault in zip(self.right, faults, strict=True) if fault))


def _prompts(scorer: Scorer, book: Phrasebook, fact: Fact) -> list[Prompt]:
    """A model that can think gets each question with thinking off and on."""
    firsts = first_of_each_form(scorer, book, fact)
    return [*firsts, *(replace(prompt, thinking=True) for prompt in firsts if prompt.question and scorer.thinks)]


def _faults(scorer: Answerer, questions: Sequence[_Question], label: str) -> list[str | None]:
    prompts, right = [q.prompt for q in questions], [q.right for q in questions]
    answers = answers_with_room(scorer, prompts, right, label)
    return [fault for _, fault in judged(scorer, prompts, answers, right, [q.hard_negatives for q in questions])]
