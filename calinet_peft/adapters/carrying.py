"""Carry a fact's checks over from the adapter's last run, where asking again could only give the same answers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import torch

from calinet_peft.adapters.previous import PreviousAdapter
from calinet_peft.editing.activations import calls_of, read_states
from calinet_peft.editing.slots import Activation, Group, differing, heights, running
from calinet_peft.errors import CaliNetError
from calinet_peft.evaluation.evaluation_set import Checked, EvaluationSet
from calinet_peft.evaluation.mentions import Lexicon
from calinet_peft.evaluation.replies import described, in_context
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.template import Prompt
from calinet_peft.runtime.progress import progress_bar
from calinet_peft.scoring.base import Example, Scorer
from calinet_peft.scoring.masked import MaskedScorer
from calinet_peft.tuner.ffn import FFN, find_ffns

FACTS_AT_ONCE = 128
STIRRING = 1e-4  # the share of its value from which a pair counts as firing


def unrevised(scorer: Scorer, previous: PreviousAdapter, eval_set: EvaluationSet) -> list[Fact]:
    """The facts that are asked and judged as they were in the last run, which must have had the same maker.

    The judge reads the subject's other rows, and looks for other rows' objects in an answer. A masked model's answers
    depend on the longest object that is asked with them, so none of its facts qualifies.
    """
    if isinstance(scorer, MaskedScorer):
        return []
    rows = [
        {repr(fact.to_dict()): fact for fact in table}
        for table in ([*previous.facts, *previous.keep], [*eval_set.facts, *eval_set.keep])
    ]
    either = rows[0] | rows[1]
    revised = [either[row] for row in rows[0].keys() ^ rows[1].keys()]
    subjects, objects = {fact.subject.casefold() for fact in revised}, Lexicon(fact.object for fact in revised)
    # In a chat, a row's place in the table decides which conversation it is asked in.
    asked = dict(zip(previous.facts, in_context(scorer, eval_set.book.unseen_prompts(previous.facts)), strict=True))

    def qualifies(fact: Fact, prompts: Sequence[Prompt]) -> bool:
        if fact not in previous.checked or fact.subject.casefold() in subjects or asked[fact] != prompts:
            return False
        before, after = previous.checked[fact]
        held = (found for each in (before, after) for trial in each.trials for found in objects.held_by(trial.answer))
        worded = [str(eval_set.book.first_prompt(fact)), *map(described, prompts)]
        return worded == [each.prompt for each in after.trials] and all(found == fact.object for found in held)

    return [fact for fact, prompts in zip(eval_set.facts, eval_set.prompts, strict=True) if qualifies(fact, prompts)]


def undisturbed(
    scorer: Scorer,
    previous: PreviousAdapter,
    groups: Sequence[Group],
    activation: Activation,
    eval_set: EvaluationSet,
    facts: Sequence[Fact],
) -> dict[Fact, Checked]:
    """The last checks of those `facts` in whose prompts and answers no pair fires that has been added or removed.

    That takes one pass as far as the highest such pair, and no decoding. A thought is not stored, so it cannot be read.
    """
    if not facts or scorer.thinks:
        return {}
    ffns, changed = find_ffns(scorer.model), differing(previous.groups, groups)
    holding = [ffn for ffn in ffns if any(group.module == ffn.name for group in changed)]
    if any(calls_of(scorer, ffn) > 1 for ffn in holding):
        return {}
    prompts, found = dict(zip(eval_set.facts, eval_set.prompts, strict=True)), dict[Fact, Checked]()
    with running(groups, ffns, activation), progress_bar("Looking for disturbed facts", len(facts)) as bar:
        for start in range(0, len(facts), FACTS_AT_ONCE):
            some = {fact: previous.checked[fact][1] for fact in facts[start : start + FACTS_AT_ONCE]}
            examples = {fact: _examples(scorer, eval_set, fact, prompts[fact], last) for fact, last in some.items()}
            for _, stack in groupby(holding, lambda ffn: ffn.stack):
                examples = dict(_silent(scorer, list(stack), changed, activation, examples))
            found |= {fact: some[fact] for fact, own in examples.items() if own}
            bar.update(len(some))
    return found


def _examples(
    scorer: Scorer, eval_set: EvaluationSet, fact: Fact, prompts: Sequence[Prompt], last: Checked
) -> list[Example]:
    """The statements that CKA scores, and each prompt with its last answer. Empty if one is too long to be read."""
    first, negatives = eval_set.book.first_prompt(fact), eval_set.book.of(fact).negatives
    stated = [(prompt, fact.object) for prompt in (first, *(each.about(fact.subject) for each in negatives))]
    said = [(replace(p, lead=""), trial.answer or "a") for p, trial in zip((first, *prompts), last.trials, strict=True)]
    try:
        return [scorer.encode(*each) for each in (*stated, *said)]
    except CaliNetError:
        return []


def _silent(
    scorer: Scorer,
    ffns: Sequence[FFN],
    groups: Sequence[Group],
    activation: Activation,
    examples: Mapping[Fact, list[Example]],
) -> Iterator[tuple[Fact, list[Example]]]:
    """The facts on none of whose examples a pair of these groups fires in these FFNs, which lie in one stack."""

    def tokens(example: Example) -> list[int]:
        return example.decoder_ids if ffns[0].stack == "decoder" and example.decoder_ids else example.input_ids

    distinct = [list({(*e.input_ids, -1, *tokens(e)): e for e in own}.values()) for own in examples.values()]
    flat = [example for own in distinct for example in own]
    read = read_states(scorer, ffns, flat, [range(len(tokens(example))) for example in flat])
    counts = [sum(len(tokens(example)) for example in own) for own in distinct]
    for (fact, own), states in zip(examples.items(), read.split(counts, dim=1), strict=True):
        found = (
            heights(group, activation(ffn), some)
            for ffn, some in zip(ffns, states, strict=True)
            for group in groups
            if group.module == ffn.name
        )
        if not any(torch.any(each.abs() > STIRRING) for each in found):
            yield fact, own
