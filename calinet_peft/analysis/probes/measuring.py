"""Score one model on the items of a set."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from calinet_peft.analysis.probes.items import ANSWERS, Choice, Cloze, Event, ProbeSet, Question
from calinet_peft.analysis.probes.rows import Outcome
from calinet_peft.scoring import make_scorer
from calinet_peft.scoring.discriminator import DiscriminatorJudge, is_discriminator
from calinet_peft.scoring.masked import MaskedScorer
from calinet_peft.scoring.sentence_scorer import Judge, Unaskable

_UNSCORED = "a text is too long, or has no token"


def make_judge(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Judge:
    """The judge for a language model or a discriminator, which may have an adapter inside it."""
    if is_discriminator(model):
        return DiscriminatorJudge(MaskedScorer(model, tokenizer))
    return Judge(make_scorer(model, tokenizer))


def outcomes_of(judge: Judge, probe_set: ProbeSet) -> list[Outcome]:
    """An outcome for each item, in their order."""
    items, label = probe_set.items, f"Probing {probe_set.task}"
    if clozes := [item for item in items if isinstance(item, Cloze)]:
        return _ranked(judge, clozes, probe_set, label)
    if choices := [item for item in items if isinstance(item, Choice)]:
        return _chosen(judge, choices, label)
    events = [item for item in items if isinstance(item, Event)]
    scores = judge.scores([("", [event.sentence]) for event in events], label)
    return [Outcome(e, s[0]) if s else Outcome(e, None, _UNSCORED) for e, s in zip(events, scores, strict=True)]


def _chosen(judge: Judge, choices: Sequence[Choice], label: str) -> list[Outcome]:
    scores = iter(judge.scores([question[:2] for choice in choices for question in choice.questions], label))
    outcomes = []
    for choice in choices:
        verdicts = [_is_right(question, next(scores)) for question in choice.questions]
        outcomes.append(Outcome(choice, None, _UNSCORED) if None in verdicts else Outcome(choice, int(all(verdicts))))
    return outcomes


def _is_right(question: Question, scores: list[float] | None) -> bool | None:
    """A tie is wrong, or a model that scores everything alike would get every item of BLiMP right."""
    return None if scores is None else sum(score >= scores[question.right] for score in scores) == 1


def _ranked(judge: Judge, clozes: Sequence[Cloze], probe_set: ProbeSet, label: str) -> list[Outcome]:
    vocabulary = probe_set.vocabulary or (ANSWERS if judge.needs_candidates else None)

    @cache
    def tokens_of(subset: str | None, before: str) -> Tensor:
        """The words that are one known token after this text."""
        words = (vocabulary or ()) if subset is None else probe_set.answers[subset]
        spelled = (judge.tokens.after(before, word) for word in words)
        ids = {ids[0] for ids in spelled if len(ids) == 1} - {judge.tokens.tokenizer.unk_token_id}
        return torch.tensor(sorted(ids), dtype=torch.long)

    def candidates(cloze: Cloze, token: int) -> Tensor | None:
        """Spelled as the answer is: many tokenizers have other tokens for a word that follows no space."""
        if vocabulary is None:
            return None
        for before in ("word ", "") if cloze.prompt.before.endswith(" ") else ("", "word "):
            if token in (among := tokens_of(cloze.subset if vocabulary == ANSWERS else None, before)):
                return among
        raise Unaskable("the answer is not in the vocabulary")

    outcomes, asked = [], {}
    for i, cloze in enumerate(clozes):
        try:
            blank = judge.blank(cloze.prompt, cloze.object, cloze.later)
            asked[i] = blank, candidates(cloze, blank.labels[0])
            outcomes.append(Outcome(cloze, None))
        except Unaskable as reason:
            outcomes.append(Outcome(cloze, None, str(reason)))
    ranks = judge.ranks([blank for blank, _ in asked.values()], [among for _, among in asked.values()], label)
    for i, rank in zip(asked, ranks, strict=True):
        outcomes[i] = Outcome(clozes[i], rank)
    return outcomes
