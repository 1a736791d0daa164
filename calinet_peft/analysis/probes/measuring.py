"""Score one model on the items of a set."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from calinet_peft.analysis.probes.items import ANSWERS, Choice, Cloze, Event, ProbeSet, Question
from calinet_peft.analysis.probes.models import ProbedModel
from calinet_peft.analysis.probes.rows import Outcome, ProbeRow, summarised
from calinet_peft.errors import CaliNetError
from calinet_peft.models.loading import Loaded
from calinet_peft.scoring import make_scorer
from calinet_peft.scoring.discriminator import DiscriminatorScorer, is_discriminator
from calinet_peft.scoring.masked import MaskedScorer
from calinet_peft.scoring.sentence_scorer import SentenceScorer, Unaskable
from calinet_peft.tuner.layer import CaliNetLayer

_UNSCORED = "a text is too long, or has no token"


@dataclass(frozen=True)
class Scored:
    """One model on some sets. `outcomes` has, for each task, one for each item in the set's order."""

    rows: list[ProbeRow]
    outcomes: dict[str, list[Outcome]]
    notes: list[str]


def score_sets(
    loaded: Loaded, sets: Sequence[ProbeSet], label: str, series: str | None = None, step: int | None = None
) -> Scored:
    """Score one model as it is now. Its mode, its `requires_grad` and torch's random state stay as they were."""
    with loaded.at_rest(), random_state_kept():
        scorer = make_sentence_scorer(loaded.base, loaded.tokenizer)
        outcomes = {probe_set.task: outcomes_of(scorer, probe_set) for probe_set in sets}
    rows = [
        replace(row, series=series, step=step) for task in outcomes for row in summarised(label, task, outcomes[task])
    ]
    notes = [
        f"{series or label} skipped {count:,} of {len(own):,} items of {task}, since {reason}."
        for task, own in outcomes.items()
        for reason, count in Counter(outcome.skipped for outcome in own if outcome.skipped).items()
    ]
    if scorer.needs_candidates and any(each.task == "lama" and each.vocabulary is None for each in sets):
        notes.append(
            f"{series or label} is a discriminator, and ranked only the answers of each subset, which is easier than "
            f"ranking all tokens. To compare it with other models, give them all the vocabulary {ANSWERS!r}."
        )
    return Scored(rows, outcomes, notes)


def wrapper_of(probed: ProbedModel, probed_models: Sequence[ProbedModel]) -> PeftModel | None:
    """A PeftModel's adapter lies inside its base, which is meant without it when both are listed."""
    wrappers = (other.model for other in probed_models if isinstance(other.model, PeftModel))
    around = next((wrapper for wrapper in wrappers if wrapper.get_base_model() is probed.model), None)
    layers = (module for module in around.modules() if isinstance(module, BaseTunerLayer)) if around else ()
    if any(layer.merged and not isinstance(layer, CaliNetLayer) for layer in layers):  # peft would unmerge it for good
        raise CaliNetError(
            f"An adapter is merged into {probed.label}, which cannot be scored without it and stay as it is. Call "
            "unmerge_adapter() first, or give the base model by its name."
        )
    return around


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Some models draw numbers even without dropout. Only the GPU in use is touched, to spare the others' memory."""
    with torch.random.fork_rng(devices=[torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        yield


def make_sentence_scorer(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> SentenceScorer:
    """The sentence scorer for a language model or a discriminator, which may have an adapter inside it."""
    if is_discriminator(model):
        return DiscriminatorScorer(MaskedScorer(model, tokenizer))
    return SentenceScorer(make_scorer(model, tokenizer))


def outcomes_of(scorer: SentenceScorer, probe_set: ProbeSet) -> list[Outcome]:
    """An outcome for each item, in their order."""
    items, label = probe_set.items, f"Probing {probe_set.task}"
    if clozes := [item for item in items if isinstance(item, Cloze)]:
        return _ranked(scorer, clozes, probe_set, label)
    if choices := [item for item in items if isinstance(item, Choice)]:
        return _chosen(scorer, choices, label)
    events = [item for item in items if isinstance(item, Event)]
    scores = scorer.scores([("", [event.sentence]) for event in events], label)
    return [Outcome(e, s[0]) if s else Outcome(e, None, _UNSCORED) for e, s in zip(events, scores, strict=True)]


def _chosen(scorer: SentenceScorer, choices: Sequence[Choice], label: str) -> list[Outcome]:
    scores = iter(scorer.scores([question[:2] for choice in choices for question in choice.questions], label))
    outcomes = []
    for choice in choices:
        verdicts = [_is_right(question, next(scores)) for question in choice.questions]
        outcomes.append(Outcome(choice, None, _UNSCORED) if None in verdicts else Outcome(choice, int(all(verdicts))))
    return outcomes


def _is_right(question: Question, scores: list[float] | None) -> bool | None:
    """A tie is wrong, or a model that scores everything alike would get every item of BLiMP right."""
    return None if scores is None else sum(score >= scores[question.right] for score in scores) == 1


def _ranked(scorer: SentenceScorer, clozes: Sequence[Cloze], probe_set: ProbeSet, label: str) -> list[Outcome]:
    vocabulary = probe_set.vocabulary or (ANSWERS if scorer.needs_candidates else None)

    @cache
    def tokens_of(subset: str | None, before: str) -> Tensor:
        """The words that are one known token after this text."""
        words = (vocabulary or ()) if subset is None else probe_set.answers[subset]
        spelled = (scorer.tokens.after(before, word) for word in words)
        ids = {ids[0] for ids in spelled if len(ids) == 1} - {scorer.tokens.tokenizer.unk_token_id}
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
            blank = scorer.blank(cloze.prompt, cloze.object, cloze.later)
            asked[i] = blank, candidates(cloze, blank.labels[0])
            outcomes.append(Outcome(cloze, None))
        except Unaskable as reason:
            outcomes.append(Outcome(cloze, None, str(reason)))
    ranks = scorer.ranks([blank for blank, _ in asked.values()], [among for _, among in asked.values()], label)
    for i, rank in zip(asked, ranks, strict=True):
        outcomes[i] = Outcome(clozes[i], rank)
    return outcomes
