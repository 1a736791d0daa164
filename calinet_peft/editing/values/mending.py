"""Keep an adapter's earlier facts when others are added, replaced or withdrawn.

Facts are trained apart, but in running text another fact's slot can fire on the way to an answer. A fact may then come
to lean on a slot that is taken out, or be disturbed by a new one.
"""

from collections.abc import Sequence
from dataclasses import replace

from calinet_peft.editing.requests import Edit
from calinet_peft.editing.run import Run
from calinet_peft.editing.slots import Group
from calinet_peft.editing.values.fact_slots import Answers, answers_of

WORSE = 0.1  # a fall in a token's log-probability that is more than rounding


def lost_answers(run: Run, edits: Sequence[Edit], before: Sequence[Group]) -> list[Answers]:
    """These edits' promised wordings, where a token is now unsaid that was surer with the slots from `before`."""
    scorer, own_only = run.sampler.scorer, replace(run.config, value_contexts=0)
    found = (answers_of(run.sampler, edit, form, own_only, run.seed) for edit in edits for form in run.sampler.forms)
    promised = [replace(a, own=a.own[: a.promised], templates=a.templates[: a.promised]) for a in found if a]
    rows = [(answers, replace(e, answer=range(len(e.labels)))) for answers in promised for e in answers.own]

    def log_probs(groups: Sequence[Group]) -> list[Sequence[float]]:
        with run.running(groups):
            return [score.log_probs for score in scorer.score([example for _, example in rows])]

    def is_lost(then: Sequence[float], now: Sequence[float]) -> bool:
        return any(new < min(old - WORSE, run.config.token_unsure) for old, new in zip(then, now, strict=True))

    marks = map(is_lost, log_probs(before), log_probs(run.groups)) if rows else ()
    return list({id(answers): answers for (answers, _), lost in zip(rows, marks, strict=True) if lost}.values())
