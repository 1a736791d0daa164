"""Find the promised answers that go unsaid while all slots run.

Facts are trained apart, but in running text another fact's slot can fire on the way to an answer. A fact may then be
disturbed by a slot that is made later, or come to lean on one that is taken out.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from calinet_peft.editing.requests import Edit
from calinet_peft.editing.run import Run
from calinet_peft.editing.slots import Group
from calinet_peft.editing.values.fact_slots import Answers, answers_of

WORSE = 0.1  # a fall in a token's log-probability that is more than rounding


def lost_answers(run: Run, edits: Sequence[Edit], lasting: Collection[str], before: Sequence[Group]) -> list[Answers]:
    """These edits' promised wordings, where a token is unsaid while all slots run.

    Args:
        lasting: The ids of those that this run has not taught. Such a token must have been surer with the slots from
            `before`, or every change would try again what has failed once.
    """
    scorer, own_only = run.sampler.scorer, replace(run.config, value_contexts=0)
    found = (answers_of(run.sampler, edit, form, own_only, run.seed) for edit in edits for form in run.sampler.forms)
    promised = [replace(a, own=a.own[: a.promised], templates=a.templates[: a.promised]) for a in found if a]
    rows = [(answers, replace(e, answer=range(len(e.labels)))) for answers in promised for e in answers.own]

    def log_probs(groups: Sequence[Group], chosen: Sequence[int]) -> dict[int, Sequence[float]]:
        with run.running(groups):
            scores = scorer.score([rows[row][1] for row in chosen])
        return {row: score.log_probs for row, score in zip(chosen, scores, strict=True)}

    now, unsure = log_probs(run.groups, range(len(rows))), run.config.token_unsure
    unsaid = [row for row in now if min(now[row]) < unsure]
    then = log_probs(before, [row for row in unsaid if rows[row][0].edit.id in lasting])

    def is_lost(row: int) -> bool:
        worse = (new < min(old - WORSE, unsure) for old, new in zip(then.get(row, ()), now[row], strict=True))
        return row not in then or any(worse)

    return list({id(rows[row][0]): rows[row][0] for row in filter(is_lost, unsaid)}.values())
