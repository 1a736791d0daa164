"""A gate says that a relation is being asked about. It is a linear probe at the blank, shared by all subjects."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
from torch import Tensor

from calinet_peft.editing.cache import Cache
from calinet_peft.editing.checkpoint import remembered
from calinet_peft.editing.data import seeded
from calinet_peft.editing.fact_slots import MOST_OWN, Gate
from calinet_peft.editing.probe import Readings, fit_gate, hunt, read_questions
from calinet_peft.editing.profile import Profile, code_name
from calinet_peft.editing.recognition import recognise
from calinet_peft.editing.requests import Edit, Question
from calinet_peft.editing.whitening import scores
from calinet_peft.runtime.processes import moved, shared
from calinet_peft.runtime.progress import progress_bar

RIVAL_SHARE = 0.05  # a gate that nearly opens on more of another question's wordings is fitted against it
ANSWERS_READ = 4  # wordings of each fact, for the states inside its answer
CLOSE = 1.0  # logits from the ramp
REFITS = 3
HUNTED = 0.4  # the weight of each of the hunt's lots, where that of the gate's own wordings is 1
WILDEST = 64  # of the states away from its blanks that a gate keeps
QUESTIONS_PER_BATCH = 24


@dataclass(frozen=True)
class _Demand:
    """Edits that can share a gate.

    Attributes:
        rivals: The names of their subjects' other questions on which the question's own gate would open.
        own: The fact FFN's input at the blanks of their wordings that must work.
        shut: The same where the gate must stay shut: at the blanks of their subjects' other prompts, and within their
            subjects' answers, where it would start its answer again.
        hunted: The same at the blanks of the two lots of prompts from `hunt`.
    """

    question: Question
    form: str
    rivals: tuple[str, ...]
    edits: list[Edit]
    own: Tensor
    shut: Tensor
    hunted: Sequence[Tensor]


class Gates:
    """The gates of a run's edits. A gate depends on its question alone, and is cached, unless it misses a wording that
    must work, or opens on another question about a subject or inside its answer. It is then fitted again with those."""

    def __init__(self, profile: Profile, cache: Cache, edits: Sequence[Edit]) -> None:
        self.profile, self._cache = profile, cache
        self._about: dict[str, list[Edit]] = {}
        for edit in edits:
            self._about.setdefault(edit.subject, []).append(edit)
        self._questions: dict[str, Question] = {}
        self._fitted: dict[tuple[str, str], tuple[Readings, Tensor] | None] = {}

    def prepare(self, subjects: Collection[str]) -> None:
        """Fit the gates of all that is asked about these subjects. Every process must make this call."""
        edits = [edit for subject, some in self._about.items() if subject in subjects for edit in some]
        self._questions = recognise(self.profile, edits)
        distinct = {question.common.name: question.common for question in self._questions.values()}
        missing = []
        for question, form in product(distinct.values(), self.profile.sampler.forms):
            found = None if question.has_prompt else self._cache.read(self._entry(question, form), [Readings])
            self._fitted[question.name, form] = found
            missing += [(question, form)] * (found is None)
        # Those with a row's prompt go in batches of their own, which a resumed run meets again whatever is cached.
        parts = {private: [each for each in missing if each[0].has_prompt == private] for private in (False, True)}
        size = QUESTIONS_PER_BATCH
        batches = [(private, some[i : i + size]) for private, some in parts.items() for i in range(0, len(some), size)]
        with progress_bar("Fitting gates", len(missing)) as bar:
            for private, batch in batches:
                fit = partial(shared, self._fit, batch, torch.device("cpu"))
                fitted = moved(remembered("gates", fit, Readings), "cpu") if private else fit()
                for (question, form), found in zip(batch, fitted, strict=True):
                    self._fitted[question.name, form] = found
                    if found and not question.has_prompt:
                        self._cache.write(self._entry(question, form), found, [Readings])
                bar.update(len(batch))

    def question_of(self, edit: Edit) -> Question:
        return self._questions[edit.id]

    def confuses(self, edit: Edit, others: Sequence[Edit]) -> bool:
        """Whether the edit's gate must be fitted against any of these."""
        others = [other for other in others if other.subject == edit.subject]

        def opens(form: str) -> bool:
            if (fitted := self._fitted[self._questions[edit.id].common.name, form]) is None:
                return False
            states = self._read({edit.id: self._prompted(edit, form, others)}, form)[edit.id]
            return bool((scores(fitted[1], states) > self.profile.config.gate_ramp[0] - CLOSE).any())

        return bool(others) and any(self._rivals(edit, f, others) or opens(f) for f in self.profile.sampler.forms)

    def of(self, edits: Sequence[Edit]) -> dict[tuple[str, str], Gate]:
        """The gates of these edits, by each one's id and form. Every process must make this call."""
        demands = [demand for form in self.profile.sampler.forms for demand in self._demands(edits, form)]
        gates = shared(lambda own: list(map(self._gate, own)), demands, torch.device("cpu"))
        return {(edit.id, each.form): gate for each, gate in zip(demands, gates, strict=True) for edit in each.edits}

    def _demands(self, edits: Sequence[Edit], form: str) -> list[_Demand]:
        sharing: dict[tuple[str, tuple[str, ...]], list[Edit]] = {}
        for edit in edits:
            if self._fitted[name := self._questions[edit.id].common.name, form]:
                sharing.setdefault((name, self._rivals(edit, form, self._about[edit.subject])), []).append(edit)
        edits = [edit for some in sharing.values() for edit in some]
        subjects = [] if self.profile.sampler.has_own_token(form) else dict.fromkeys(edit.subject for edit in edits)
        own = self._read({edit.id: self._own(edit, form) for edit in edits}, form)
        inside = self._read({subject: self._inside(subject, form) for subject in subjects}, form)
        prompted = self._read({e.id: self._prompted(e, form, self._about[e.subject]) for e in edits}, form)
        lots = ((some[0].id, self._hunted(some, form)) for some in sharing.values())
        hunted = self._read({f"{name}{n}": lot for name, both in lots for n, lot in enumerate(both)}, form)
        none = torch.empty(0, self.profile.ffns[-1].width).bfloat16()
        return [
            _Demand(
                self._questions[some[0].id].common,
                form,
                rivals,
                some,
                torch.cat([own[edit.id] for edit in some]),
                torch.cat([lot for edit in some for lot in (inside.get(edit.subject, none), prompted[edit.id])]),
                [hunted[f"{some[0].id}{n}"] for n in range(2)],
            )
            for (_, rivals), some in sharing.items()
        ]

    def _fit_of(self, name: str, form: str) -> tuple[Readings, Tensor]:
        found = self._fitted[name, form]
        assert found is not None
        return found

    def _gate(self, demand: _Demand) -> Gate:
        (readings, key), (low, high) = self._fit_of(demand.question.name, demand.form), self.profile.config.gate_ramp
        rivals = [(self._fit_of(name, demand.form)[0].asked, -1.0) for name in demand.rivals]
        wrong, right = demand.hunted
        if (scores(key, wrong) > low).any():  # a prompt that is followed through its answer gives many states
            rivals += [(wrong, -HUNTED * max(1, len(wrong) / self.profile.config.gate_hunt / 2)), (right, HUNTED)]
        missed, opened = demand.own[:0], demand.shut[:0]
        for turn in range(REFITS):
            own, shut = scores(key, demand.own), scores(key, demand.shut)
            if not ((own < high).any() or (shut > low).any() or (rivals and not turn)):
                break
            missed = torch.cat([missed, demand.own[own < high + CLOSE]])
            opened = torch.cat([opened, demand.shut[shut > low - CLOSE]])
            insisted = [(missed, 0.25 * 3**turn), (opened, -0.5 * 2**turn), *rivals]
            key = fit_gate(self.profile, demand.question, demand.form, readings, insisted)
        blanks = torch.cat([readings.asked, demand.own, self.profile.background.blanks[demand.form].unsteered])
        wildest = scores(key, readings.early).argsort(descending=True)[:WILDEST]
        return Gate(key, float(scores(key, blanks).max()), readings.early[wildest])

    def _rivals(self, edit: Edit, form: str, others: Sequence[Edit]) -> tuple[str, ...]:
        own, *names = (self._questions[each.id].common.name for each in (edit, *others))
        if (fitted := self._fitted[own, form]) is None:
            return ()
        asked = {name: found[0].asked for name in sorted(names) if name != own and (found := self._fitted[name, form])}
        near = self.profile.config.gate_ramp[0] - CLOSE
        return tuple(name for name, s in asked.items() if (scores(fitted[1], s) > near).float().mean() > RIVAL_SHARE)

    def _own(self, edit: Edit, form: str) -> list[tuple]:
        sampler, fact = self.profile.sampler, edit.facts[0]
        templates = [template for template in edit.question.own if sampler.form_of(template) == form][:MOST_OWN]
        found = (
            sampler.mention(t, fact.subject, fact.object if sampler.scorer.reads_ahead else None) for t in templates
        )
        return [(mention, sampler.scorer.blank(mention.example)) for mention in found if mention]

    def _prompted(self, edit: Edit, form: str, others: Sequence[Edit]) -> list[tuple]:
        """The rows' own prompts among these. A gate that is fitted to a relation's usual wordings has not met them."""
        prompted = (each for each in others if each.question.has_prompt and each.topic != edit.topic)
        return [found for each in prompted for found in self._own(each, form)]

    def _hunted(self, edits: Sequence[Edit], form: str) -> list[list[tuple]]:
        question, names = self._questions[edits[0].id].common, sorted({edit.facts[0].subject for edit in edits})
        return hunt(self.profile, question, form, self._fit_of(question.name, form)[1], names)

    def _inside(self, subject: str, form: str) -> list[tuple]:
        sampler, mentions = self.profile.sampler, []
        for edit in self._about[subject]:
            question, rng = self._questions[edit.id], seeded("inside", edit.id)
            drawn = (sampler.draw(question.phrases, form, rng, question.unseen) for _ in range(ANSWERS_READ))
            mentions += [sampler.mention(t, edit.facts[0].subject, edit.objects[0]) for t in drawn if t]
        return [(m, range(m.example.start + 1, len(m.example.input_ids))) for m in mentions if m]

    def _read(self, wanted: dict[str, list[tuple]], form: str) -> dict[str, Tensor]:
        """The fact FFN's input at some places of some mentions, for each owner."""
        flat = [each for some in wanted.values() for each in some]
        states = self.profile.stand_in.read([m for m, _ in flat], [p for _, p in flat], [form] * len(flat))
        sizes = [sum(len(places) for _, places in some) for some in wanted.values()]
        return dict(zip(wanted, states.split(sizes) if wanted else (), strict=True))

    def _fit(self, batch: Sequence[tuple[Question, str]]) -> list[tuple[Readings, Tensor] | None]:
        found = zip(batch, read_questions(self.profile, batch), strict=True)
        return [(read, fit_gate(self.profile, *asked, read)) if read else None for asked, read in found]

    def _entry(self, question: Question, form: str) -> object:
        return "gate", self.profile.config, code_name(self.profile.code), question.name, form
