"""A gate says that a relation is being asked about. It is a linear probe at the blank, shared by all subjects.

A fact's slot fires where the gate's score, plus a weight times the match with its subject's marker, is high enough.
"""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import product

import torch
from torch import Tensor

from calinet_peft.editing.activations import read_states
from calinet_peft.editing.cache import Cache
from calinet_peft.editing.checkpoint import remembered
from calinet_peft.editing.codes import code_vector
from calinet_peft.editing.data import CHAT, Mention, recased, seeded, with_article
from calinet_peft.editing.keys import logistic_regression
from calinet_peft.editing.profile import Profile
from calinet_peft.editing.recognition import recognise
from calinet_peft.editing.requests import Edit, Question
from calinet_peft.editing.shelves import raw
from calinet_peft.editing.subjects import disturbances
from calinet_peft.editing.whitening import Whitening, scores
from calinet_peft.facts.kinship import kin_of
from calinet_peft.facts.library import built_in_relations, find_relation
from calinet_peft.facts.phrasing import draw_answer, draw_name, reserved, with_other_words
from calinet_peft.facts.relation import Phrases
from calinet_peft.processes import by_main, moved, shared
from calinet_peft.progress import progress_bar

OWN_SHARE = 0.2  # of a gate's positives are in the user's own wordings
# The weight of each kind of negative, where that of the positives is 1.
OTHER_RELATIONS, NEAR_MISSES, OTHER_POSITIONS, ELSEWHERE, RIVALS = 2.0, 0.5, 0.5, 2.0, 1.0
RIVAL_SHARE = 0.03  # a gate that nearly opens on more of another question's wordings is fitted against it
ANSWERED_SHARE = 0.6  # of a causal model's statements go on past their blank
ANSWERS_READ = 8  # wordings of each fact, for the states inside its answer
CLOSE = 1.0  # logits below the ramp
QUESTIONS_PER_BATCH = 24
RIVAL_MATCH = 0.3  # the most that another subject's marker matches


@dataclass(frozen=True)
class Readings:
    """The gate FFN's input on one form of a question, each (n, width).

    Attributes:
        asked: At the blanks of its wordings.
        near: At the blanks of its near misses.
        early: At other positions of its wordings, where the answer is not yet due or has begun.
    """

    asked: Tensor
    near: Tensor
    early: Tensor


@dataclass(frozen=True)
class Gate:
    """A key for raw states, (width + 1,), and the highest score that a wording of its question is likely to get."""

    key: Tensor
    highest: float


class Gates:
    """The gates of a run's edits. A gate depends on its question alone, unless it opens on another question that the
    same subject has, or inside one of that subject's answers. It is then fitted again against those."""

    def __init__(self, profile: Profile, cache: Cache, edits: Sequence[Edit]) -> None:
        self.profile, self._cache = profile, cache
        self._about: dict[str, list[Edit]] = {}
        for edit in edits:
            self._about.setdefault(edit.subject, []).append(edit)
        self._spaces: dict[str, Whitening] = {}
        self._code = hashlib.sha256(raw(profile.code.write)).hexdigest()[:12]
        self._questions: dict[str, Question] = {}
        self._fitted: dict[tuple[str, str], tuple[Readings, Gate] | None] = {}
        self._refitted: dict[tuple[str, ...], Gate] = {}
        self._inside_answers = lru_cache(2 * profile.config.subjects_per_batch)(self._read_answers)

    def prepare(self, subjects: Collection[str]) -> None:
        """Fit the gates of all that is asked about these subjects. Every process must make this call."""
        profile = self.profile
        edits = [edit for subject, some in self._about.items() if subject in subjects for edit in some]
        if edits:
            noise, blanks = self._disturbances(), profile.background.blanks
            self._spaces = {form: blanks[form].whitening.damped(noise, profile.config.gate_damping) for form in blanks}
        self._questions = recognise(profile, edits)
        distinct = {question.name: question for question in self._questions.values()}
        missing = []
        for question, form in product(distinct.values(), profile.sampler.forms):
            found = None if question.has_prompt else self._cache.read(self._entry(question, form), [Readings, Gate])
            self._fitted[question.name, form] = found
            missing += [(question, form)] * (found is None)
        # Those with a row's prompt go in batches of their own, which a resumed run meets again whatever is cached.
        parts = {private: [each for each in missing if each[0].has_prompt == private] for private in (False, True)}
        size = QUESTIONS_PER_BATCH
        batches = [(private, some[i : i + size]) for private, some in parts.items() for i in range(0, len(some), size)]
        with progress_bar("Fitting gates", len(missing)) as bar:
            for private, batch in batches:
                fit = partial(shared, self._fit, batch, torch.device("cpu"))
                fitted = moved(remembered("gates", fit, Readings, Gate), "cpu") if private else fit()
                for (question, form), found in zip(batch, fitted, strict=True):
                    self._fitted[question.name, form] = found
                    if found and not question.has_prompt:
                        self._cache.write(self._entry(question, form), found, [Readings, Gate])
                bar.update(len(batch))

    def of(self, edit: Edit, form: str) -> Gate | None:
        """None if the edit has no wording of this form. The subjects' slots must not be running."""
        question = self._questions[edit.id]
        if (fitted := self._fitted[question.name, form]) is None:
            return None
        readings, gate = fitted
        rivals = self._rivals(edit, form, self._about[edit.subject])
        if rivals:
            if (name := (question.name, form, *rivals)) not in self._refitted:
                self._refitted[name] = self._gate(question, form, readings, list(rivals.values()))
            gate = self._refitted[name]
        inside = self._inside_answers(edit.subject, form)
        close = scores(gate.key, inside) - self.profile.config.gate_ramp[0]
        if (close > -CLOSE).any():
            return self._gate(question, form, readings, [*rivals.values(), inside[close > -2 * CLOSE]])
        return gate

    def question_of(self, edit: Edit) -> Question:
        return self._questions[edit.id]

    def confuses(self, edit: Edit, others: Sequence[Edit]) -> bool:
        """Whether the edit's gate must be fitted against any of these."""
        others = [other for other in others if other.subject == edit.subject]
        return bool(others) and any(self._rivals(edit, form, others) for form in self.profile.sampler.forms)

    def _rivals(self, edit: Edit, form: str, others: Sequence[Edit]) -> dict[str, Tensor]:
        own, *names = (self._questions[each.id].name for each in (edit, *others))
        fitted, ramp = self._fitted[own, form], self.profile.config.gate_ramp
        asked = {name: found[0].asked for name in sorted(names) if name != own and (found := self._fitted[name, form])}
        return {
            n: s
            for n, s in asked.items()
            if fitted and (scores(fitted[1].key, s) > ramp[0] - 2 * CLOSE).float().mean() > RIVAL_SHARE
        }

    def _read_answers(self, subject: str, form: str) -> Tensor:
        """The states at the tokens of a subject's answers. A gate that opened there would start its answer again."""
        sampler, mentions = self.profile.sampler, []
        for edit in () if _has_own_token(self.profile, form) else self._about[subject]:
            question, rng = self._questions[edit.id], seeded("inside", edit.id)
            drawn = (sampler.draw(question.phrases, form, rng, question.unseen) for _ in range(ANSWERS_READ))
            mentions += [sampler.mention(t, edit.facts[0].subject, edit.objects[0]) for t in drawn if t]
        examples = [mention.example for mention in mentions if mention]
        places = [range(example.start + 1, len(example.input_ids)) for example in examples]
        return read_states(sampler.scorer, self.profile.ffns[2:], examples, places)[0]

    def _fit(self, batch: Sequence[tuple[Question, str]]) -> list[tuple[Readings, Gate] | None]:
        found = zip(batch, read_questions(self.profile, batch), strict=True)
        return [(read, self._gate(*asked, read)) if read else None for asked, read in found]

    def _gate(self, question: Question, form: str, readings: Readings, rivals: Sequence[Tensor] = ()) -> Gate:
        return fit_gate(self.profile, self._spaces[form], question, form, readings, rivals)

    def _disturbances(self) -> Tensor:
        name = "disturbances", self.profile.config, self._code
        if (found := self._cache.read(name, [])) is None:
            self._cache.write(name, found := by_main(lambda: disturbances(self.profile)), [])
        return found

    def _entry(self, question: Question, form: str) -> object:
        return "gate", self.profile.config, self._code, question.name, form


def read_questions(profile: Profile, questions: Sequence[tuple[Question, str]]) -> list[Readings | None]:
    """Each question in one form, about random names. A question that has no wording of that form gives None."""
    drawn = [_draw(profile, question, form) for question, form in questions]
    flat = [part for parts in drawn for part in parts]
    examples, places = [e for part in flat for e, _ in part], [some for part in flat for _, some in part]
    states = read_states(profile.sampler.scorer, profile.ffns[2:], examples, places)[0]
    rows = iter(states.split(list(map(len, places))))
    found: list[Readings | None] = []
    for asked, near in drawn:
        own, misses = [next(rows) for _ in asked], [next(rows) for _ in near]
        parts = ([each[:1] for each in own], misses, [each[1:] for each in own])
        found.append(Readings(*(torch.cat([states[:0], *part]) for part in parts)) if asked else None)
    return found


def _draw(profile: Profile, question: Question, form: str) -> list[list[tuple]]:
    sampler, scorer, config = profile.sampler, profile.sampler.scorer, profile.config
    rng = seeded("gate", question.relation, list(map(str, question.own)), form)
    known = find_relation(question.relation)
    near_misses = question.near_misses if known else with_other_words(question.phrases, rng, config.gate_near_misses)

    def mentions(phrases: Phrases, count: int) -> list[Mention]:
        found = []
        for _ in range(count):
            if template := sampler.draw(phrases, form, rng, question.unseen):
                name = draw_name(rng, known.subjects if known else ())
                found.append(sampler.mention(*recased(with_article(template, rng), name, rng), answer()))
        return list(filter(None, found))

    def answer() -> str | None:
        """A masked model needs one for the number of its masks. Plain text goes on, and the gate must shut again."""
        if scorer.reads_ahead:
            return draw_name(rng, ["city", "person"])
        return draw_answer(rng) if form != CHAT and rng.random() < ANSWERED_SHARE else None

    own = mentions(Phrases(templates=question.own), round(OWN_SHARE * config.gate_prompts))
    asked = own + mentions(question.phrases, config.gate_prompts - len(own))
    # Where a wording has the last token of another, it may be a whole wording itself: "was born in the city of".
    ends = {m.example.input_ids[scorer.blank(m.example)[0]] for m in asked}

    def places(mention: Mention) -> list[int]:
        ids, blank = mention.example.input_ids, scorer.blank(mention.example)
        start = mention.example.context if scorer.reads_ahead else mention.place or mention.example.context
        early = [
            place for place in range(start, len(ids)) if place not in blank and (form == CHAT or ids[place] not in ends)
        ]
        late = [] if scorer.reads_ahead else [place for place in early if place > blank[0]]
        early = early[: len(early) - len(late)]
        return [rng.choice(blank), *rng.sample(early, min(3, len(early))), *late]

    near = mentions(near_misses, config.gate_near_misses if asked else 0)
    return [[(m.example, places(m)) for m in asked], [(m.example, places(m)[:1]) for m in near]]


def fit_gate(
    profile: Profile,
    whitening: Whitening,
    question: Question,
    form: str,
    readings: Readings,
    rivals: Sequence[Tensor],
) -> Gate:
    """Logistic regression against every other relation, the near misses, and every position that is no blank.

    Args:
        rivals: The blanks of other questions that must not open this gate, whatever they mean.
    """
    background, config = profile.background, profile.config
    blanks, margin = background.blanks[form], config.gate_margin * _has_own_token(profile, form)
    kin = [i for i, relation in enumerate(built_in_relations()) if relation.name in kin_of(question.relation)]
    terms = [term.casefold() for term in question.phrases.terms]
    same = torch.tensor([any(term in text.casefold() for term in terms) for text in blanks.texts])
    alike = torch.isin(blanks.relations, torch.tensor(kin, dtype=torch.long)) | (same & (not question.relation))
    numbers = [i for i in kin if built_in_relations()[i].name == question.relation and question.unseen <= reserved()]
    own = torch.isin(blanks.relations, torch.tensor(numbers, dtype=torch.long))
    other_forms = [other.states[::4] for name, other in background.blanks.items() if name != form]
    kinds = [
        (torch.cat([readings.asked, blanks.states[own]]), 1.0, 0.0),
        (blanks.states[~alike], -OTHER_RELATIONS, 0.0),
        (readings.near, -NEAR_MISSES, 0.0),
        (readings.early, -OTHER_POSITIONS, margin),
        (torch.cat([background.elsewhere[::2], *other_forms]), -ELSEWHERE, margin),
        *((states, -RIVALS, 0.0) for states in rivals),
    ]
    states = whitening(torch.cat([states for states, *_ in kinds]))
    weights = torch.cat([torch.full((len(states),), weight / max(1, len(states))) for states, weight, _ in kinds])
    margins = torch.cat([torch.full((len(states),), margin) for states, _, margin in kinds])
    key = logistic_regression(states, weights, config.gate_decay, margins=margins)
    return Gate(whitening.fold(key), float((whitening(readings.asked) @ key).quantile(0.98)))


def _has_own_token(profile: Profile, form: str) -> bool:
    """Whether the blank is a mask or the start of a reply. In plain text that is continued, any token may be one."""
    return form == CHAT or profile.sampler.scorer.reads_ahead


def fact_key(profile: Profile, gate: Gate, number: int) -> Tensor:
    """The key that scores as the gate does where this subject's marker is, and below the gate's ramp elsewhere."""
    code, one = profile.code, profile.background.whitenings[2].one
    blind = gate.key - (code.marker_states @ gate.key[:-1]) @ torch.linalg.solve(
        code.marker_states @ code.marked[:, :-1].T, code.marked
    )
    vector = code_vector(number)
    match = vector @ code.marked
    level = vector @ code.marker_states @ match[:-1]
    weight = (max(gate.highest, 0) + 1.5 - profile.config.gate_ramp[0]) / (1 - RIVAL_MATCH)
    return blind + weight * (match / level - one)
