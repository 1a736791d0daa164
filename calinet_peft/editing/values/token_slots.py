"""Slots in the last FFN for single tokens that a fact's value does not bring about.

One value can seldom carry a very long answer, or a masked model's answer of many tokens. And a model with too few
layers for a subject code has no fact slots at all. A token's key then reads the model's own state where the token is
due, and is fitted against the same wording about other subjects.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor

from calinet_peft.editing.activations import calls_of, read_states
from calinet_peft.editing.config import EditingConfig
from calinet_peft.editing.data import Sampler, seeded
from calinet_peft.editing.linear.ranking import Pool
from calinet_peft.editing.linear.solvers import level_key, logistic_regression, nearness
from calinet_peft.editing.linear.whitening import Whitening
from calinet_peft.editing.requests import Edit
from calinet_peft.editing.run import Run
from calinet_peft.editing.slots import Activation, Group, firing, steps
from calinet_peft.editing.values.fact_slots import MOST_OWN, Answers
from calinet_peft.editing.values.token_values import Due, fit_token_values
from calinet_peft.facts.phrasing import draw_name
from calinet_peft.facts.template import Prompt
from calinet_peft.scoring.base import Example, Scorer
from calinet_peft.scoring.masked import MaskedScorer
from calinet_peft.tuner.ffn import FFN

TOKEN = "token"
NO_LABEL = -1
MINED_PER_ROUND, FAR_BELOW = 128, -4.0


def unsaid_labels(scorer: Scorer, examples: Sequence[Example], config: EditingConfig) -> list[list[int]]:
    """For each example, the labels that the model is not sure of, when it is given those before them."""
    whole = [replace(example, answer=range(len(example.labels))) for example in examples]
    return [
        [i for i, log_prob in enumerate(score.log_probs) if log_prob < config.token_unsure]
        for score in scorer.score(whole)
    ]


@dataclass(frozen=True)
class _States:
    """One edit's examples, with the FFN's whitened input at their labels.

    Attributes:
        near: For each example, the same about other subjects.
        others: At the blanks of other questions about the subject, at masks that are one too many for the answer, and
            in the earlier calls of an FFN that runs again, and at the labels without the fact's value.
        mendable: For each example, the labels that may get a key. Where the fact's slot did not fire, a state tells
            little of who is asked about, and keys there would leak. So only a promised wording gets those.
    """

    answers: Answers
    examples: list[Example]
    own: list[Tensor]
    near: list[list[Tensor]]
    others: Tensor
    mendable: Sequence[Tensor]

    @property
    def needed(self) -> int:
        """How many of the examples must work."""
        return len(self.answers.own) or 1


@dataclass(frozen=True)
class Answered:
    """The last FFN's input at the labels of all the table's answers, (n, width), and those labels, (n,).

    Values make states that are unlike any ordinary one, and much like each other.

    Attributes:
        firm: Which of them are in a first wording or a row's own prompt, (n,).
    """

    states: Tensor
    labels: Tensor
    firm: Tensor

    def nearest(self, key: Tensor, label: int, known: Tensor) -> Tensor:
        """The places at which a key for raw states comes closest to firing, less the `known` and this label's."""
        scored = Pool(self.states).scores(key[None])[0].masked_fill(self.labels == label, -torch.inf)
        scored[known] = -torch.inf
        highest, places = scored.topk(min(MINED_PER_ROUND, len(scored)))
        return places[highest > FAR_BELOW]


@dataclass(frozen=True)
class Guarded:
    """What no token's key may fire on.

    Attributes:
        ordinary: From `ordinary_states`.
        names: Some of the table's subjects, in sorted order.
        kept: Questions that are to be left alone.
    """

    ordinary: Tensor
    answered: Answered
    names: Sequence[str]
    kept: Sequence[Edit]


def token_slots(
    run: Run, wanted: Sequence[Answers], unvalued: Sequence[Tensor | None], guarded: Guarded
) -> tuple[list[Group], int]:
    """A pair for each token that is unsaid in any of these examples, and the steps taken. All other slots must run.

    Args:
        unvalued: For each of `wanted` that has a fact slot, its states from `at_answers` while no fact slot runs.
            Keys that are silent on these wait for the fact's value, and so for its subject and its gate.
    """
    scorer, ffn, config, whitening = run.sampler.scorer, run.ffns[-1], run.config, run.whitening
    read = [_read(run, answers, bare, guarded.names, whitening) for answers, bare in zip(wanted, unvalued, strict=True)]
    pool, groups, taken = whitening(guarded.ordinary), list[Group](), 0
    firm = torch.cat([rows for states in read for rows in states.own[: states.needed]])
    must_work = [example for states in read for example in states.examples[: states.needed]]
    labels = torch.tensor([label for example in must_work for label in example.labels])
    at_kept = whitening(_at_blanks(run.sampler, ffn, guarded.kept))
    firm, labels = torch.cat([firm, at_kept]), torch.cat([labels, torch.full((len(at_kept),), NO_LABEL)])
    for turn in range(config.token_rounds):
        with run.running(groups):
            made = []
            for states in read:
                others = torch.cat([states.others, *(rows for each in read if each is not states for rows in each.own)])
                if found := list(_keys(run, states, pool, others, (firm, labels), guarded.answered, turn)):
                    (keys, ones, due), edit = zip(*found, strict=True), states.answers.edit
                    values, typical = fit_token_values(scorer, ffn, states.examples, due, config)
                    key, one = whitening.fold(torch.stack(keys)), whitening.fold(torch.stack(ones))
                    weights = steps(ffn, key, config.token_ramp, one, values.vectors[:, 0], typical=typical)
                    made.append(Group(ffn.name, TOKEN, weights, [edit.subject] * len(due), [edit.id] * len(due)))
                    taken += values.steps
        if not made and turn > 0:
            break
        groups += made
    return groups, taken


def is_clear(key: Tensor, ordinary: Tensor, config: EditingConfig) -> bool:
    """Whether a key's threshold lies many standard deviations above these whitened states.

    Missing every sampled state is not enough, since other people's text varies about twice as much as the sample.
    """
    spread = (ordinary[:, :-1] @ key[:-1]).std()  # the last column only scales the threshold
    return bool(-(ordinary @ key).mean() >= min(config.clearance, config.clearance_share * len(key) ** 0.5) * spread)


def narrowed(key: Tensor, positives: Tensor, ordinary: Tensor, config: EditingConfig) -> Tensor | None:
    """The key, drawn in round its whitened positives until it `is_clear`. None if their centre is too ordinary."""
    closer = config.token_prior * nearness(positives, 1)
    tried = ((key + weight * closer) / (1 + weight) for weight in (0, 0.5, 1, 2, 4))  # no larger, for float16's sake
    return next((found for found in tried if is_clear(found, ordinary, config)), None)


def at_answers(scorer: Scorer, ffn: FFN, answers: Answers) -> Tensor:
    """The FFN's input at every label of these examples."""
    return torch.cat([*_at_labels(scorer, ffn, [*answers.own, *answers.drawn])])


def edits_firing(
    sampler: Sampler, ffn: FFN, activation: Activation, groups: Sequence[Group], asked: Sequence[Edit]
) -> set[str]:
    """The ids of the edits whose token slots, among these groups, answer any of these questions."""
    if not (tokens := [group for group in groups if group.kind == TOKEN]):
        return set()
    return {edit for group in firing(tokens, activation(ffn), _at_blanks(sampler, ffn, asked)) for edit in group.edits}


def _at_blanks(sampler: Sampler, ffn: FFN, asked: Sequence[Edit]) -> Tensor:
    """The FFN's input where the answer is due, in each question's own wordings, with a short and a whole blank."""
    wordings = [(template, edit.facts[0]) for edit in asked for template in edit.question.own[:MOST_OWN]]
    found = (sampler.mention(t, fact.subject, answer) for t, fact in wordings for answer in ("a", fact.object))
    examples = [mention.example for mention in found if mention]
    return read_states(sampler.scorer, [ffn], examples, [[example.start] for example in examples])[0]


def _keys(
    run: Run,
    states: _States,
    ordinary: Tensor,
    others: Tensor,
    firm: tuple[Tensor, Tensor],
    answered: Answered,
    turn: int,
) -> Iterator[tuple[Tensor, Tensor, Due]]:
    """A key for each unsaid token in all the examples that have it, or after the first turn for each place alone.

    Each comes with a key that scores 1 there, on which the height of its step depends, and with where it fires.

    Args:
        firm: The states and the labels of all places that must work. No key may win by spoiling one of them.
    """
    scorer, config, whitening = run.sampler.scorer, run.config, run.whitening
    exact, insistence, firmness = turn > 0, config.insistence, config.insistence ** max(1, turn)
    examples = states.examples[: states.needed] if exact else states.examples
    unsaid = [(row, place) for row, some in enumerate(unsaid_labels(scorer, examples, config)) for place in some]
    unsaid = [(row, place) for row, place in unsaid if states.mendable[row][place]]
    wanted: dict[tuple[int, ...], list[tuple[int, int]]] = {}
    for row, place in unsaid:
        wanted.setdefault((examples[row].labels[place], place, row * exact), []).append((row, place))
    for (label, *_), places in wanted.items():
        if len(places) == 1 and places[0][0] >= states.needed:
            continue  # a key that is fitted to one chance context mends no other, and may fire anywhere
        positives = torch.stack([states.own[row][place] for row, place in places])
        near = [states.own[0][:0], *(rows[place : place + 1] for row, place in places for rows in states.near[row])]
        elsewhere = [rows[[t != label for t in e.labels]] for e, rows in zip(states.examples, states.own, strict=True)]
        kinds = [
            (positives, insistence**turn),
            (_apart(torch.cat([ordinary, others, *near, *elsewhere]), positives), -1.0),
            (_apart(firm[0][firm[1] != label], positives), -firmness),
            (_apart(firm[0][firm[1] == NO_LABEL], positives), -insistence),
        ]
        decay, prior = config.token_decay / (1 + 9 * exact), config.token_prior * nearness(positives, config.token_near)
        key: Tensor | None = prior
        mined = torch.empty(0, dtype=torch.long)
        for again in range(config.token_mining):
            if key is None or (not len(nearest := answered.nearest(whitening.fold(key), label, mined)) and again):
                break
            mined = torch.cat([mined, nearest])
            rows, must_work = whitening(answered.states[nearest]), answered.firm[nearest]
            kinds.append((_apart(rows[must_work], positives), -firmness))
            kinds.append((_apart(rows[~must_work], positives), -1.0))
            weights = torch.cat([torch.full((len(rows),), weight) for rows, weight in kinds])
            fitted = logistic_regression(torch.cat([rows for rows, _ in kinds]), weights, decay, prior)
            key = narrowed(fitted, positives, ordinary, config)
        if key is None:
            continue
        fired = [each for each, score in zip(places, positives @ key, strict=True) if score > config.token_ramp[0]]
        if fired:
            yield key, level_key(positives), fired


def _apart(negatives: Tensor, positives: Tensor) -> Tensor:
    """Without those that are a positive but for rounding."""
    return negatives[torch.cdist(negatives, positives).amin(1) > 0.02 * positives.norm(dim=1).mean()]


def neighbours(name: str, names: Sequence[str], config: EditingConfig) -> list[str]:
    """Those that stand around this one among some sorted names."""
    start = max(0, bisect_left(names, name) - config.token_neighbours)
    around = names[start : start + 2 * config.token_neighbours + 1]
    return [other for other in around if other != name][: 2 * config.token_neighbours]


def _read(run: Run, answers: Answers, unvalued: Tensor | None, names: Sequence[str], whitening: Whitening) -> _States:
    sampler, ffn, config, seed = run.sampler, run.ffns[-1], run.config, run.seed
    name, rng = answers.edit.facts[0].subject, seeded(seed, "tokens", answers.edit.id)
    examples, other_names = [*answers.own, *answers.drawn], sorted(other for other in names if other != name)
    alike = neighbours(name, names, config)

    def other_name(turn: int) -> str:
        if other_names and turn % 4 == 0:
            return rng.choice(other_names)
        return sampler.similar(name, rng) if turn % 2 else draw_name(rng)

    def misses(example: Example, template: Prompt) -> list[Example]:
        others = [*map(other_name, range(config.token_other_subjects)), *(alike if example is examples[0] else ())]
        found = (sampler.mention(template, other, answers.answer) for other in others)
        return [m.example for m in found if m and m.example != example and len(m.example.labels) == len(example.labels)]

    near, needed = [misses(*each) for each in zip(examples, answers.templates, strict=True)], len(answers.own) or 1
    for row, unsaid in enumerate(unsaid_labels(sampler.scorer, examples[needed:], config), start=needed):
        # Only the first round mends these, so no more of a long answer is read than that needs.
        cut = (e if sampler.scorer.reads_ahead else e.until(unsaid[-1] + 1) for e in near[row] if unsaid)
        near[row] = list(cut)
    unasked = {sampler.draw_any(rng): None for _ in range(config.token_other_questions)}
    question, masks = answers.edit.question, answers.answer if isinstance(sampler.scorer, MaskedScorer) else None
    unasked |= {
        t: None
        for _ in range(config.token_near_misses)
        if (t := sampler.draw(question.near_misses, answers.form, rng, question.unseen))
    }
    mentions = (sampler.mention(t, name, masks) for t in unasked if t not in question.phrases.templates)
    others = [mention.example for mention in mentions if mention]
    longer = sampler.mention(answers.templates[0], name, f"{answers.answer} a")
    if longer and len(sampler.scorer.blank(longer.example)) > len(sampler.scorer.blank(examples[0])):
        others.append(longer.example)
    rows = map(whitening, _at_labels(sampler.scorer, ffn, [*examples, *(e for some in near for e in some), *others]))
    own, missed = [next(rows) for _ in examples], [[next(rows) for _ in some] for some in near]
    early = [_at_labels(sampler.scorer, ffn, examples, call) for call in range(1, calls_of(sampler.scorer, ffn))]
    negatives, valued = [own[0][:0], *rows, *map(whitening, chain(*early))], torch.cat(own)
    mendable = torch.ones(len(valued), dtype=torch.bool)
    if unvalued is not None:
        mendable = ((bare := whitening(unvalued)) - valued).norm(dim=1) > config.least_change * valued.norm(dim=1)
        negatives.append(bare[mendable])
        mendable[: sum(map(len, own[: answers.promised]))] = True
    return _States(answers, examples, own, missed, torch.cat(negatives), mendable.split(list(map(len, own))))


def label_places(example: Example) -> range:
    return range(example.start, example.start + len(example.labels))


def _at_labels(scorer: Scorer, ffn: FFN, examples: Sequence[Example], call: int = 0) -> Sequence[Tensor]:
    places = list(map(label_places, examples))
    return read_states(scorer, [ffn], examples, places, call=call)[0].split(list(map(len, places)))
