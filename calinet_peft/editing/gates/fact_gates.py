"""A gate says that a relation is being asked about. It is a linear probe at the blank."""

from collections import Counter
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, product

import torch
from torch import Tensor

from calinet_peft.editing.activations import read_states
from calinet_peft.editing.cache import Cache
from calinet_peft.editing.checkpoint import checkpointed
from calinet_peft.editing.data import CHAT, seeded
from calinet_peft.editing.gates.fact_keys import Gate, corrected, fact_key, reached, wildest
from calinet_peft.editing.gates.probe import Probe, Read, Readings, fit_gate, fresh_wordings, hunt, read_questions
from calinet_peft.editing.gates.recognition import recognise
from calinet_peft.editing.linear.solvers import Lot
from calinet_peft.editing.linear.whitening import scores
from calinet_peft.editing.profiling.profile import Profile, code_name
from calinet_peft.editing.requests import Edit, Question
from calinet_peft.editing.run import Run
from calinet_peft.editing.values.fact_slots import MOST_OWN
from calinet_peft.runtime.processes import moved, shared
from calinet_peft.runtime.progress import progress_bar

ANSWERS_READ = 4  # wordings of each fact, for the states inside its answer
QUESTIONS_PER_BATCH = 24


@dataclass(frozen=True)
class _Asked:
    """The fact FFN's input in prompts about one edit's subject, at those places that its code has reached.

    Attributes:
        own: At the blanks of the edit's wordings that must work.
        right: At the blanks of fresh wordings of its question, which have this `weight`.
        wrong: In the prompts from `hunt`, which have this `wrong_weight`.
        siblings: At the blanks of the subject's other questions, with the weight of each lot.
        shut: Where the gate must stay shut: at the blanks of the subject's other rows' own wordings, and within the
            subject's answers, where it would start its answer again.
    """

    edit: Edit
    form: str
    number: int
    own: Tensor
    right: Tensor
    weight: float
    wrong: Tensor
    wrong_weight: float
    siblings: list[Lot]
    shut: Tensor


class Gates:
    """The gates of a run's edits.

    A question's gate is first fitted to random names, and cached. But a blank's state holds something of the name too,
    so each edit gets a copy, which is fitted again with prompts about its own subject.

    Subjects that are asked one question alone, and the same one, are peers. A gate learns new wordings from its peers'
    prompts too, so a subject that has many peers in its batch needs few of its own.
    """

    def __init__(self, profile: Profile, cache: Cache, edits: Sequence[Edit]) -> None:
        self.profile, self._cache = profile, cache
        self._about: dict[str, list[Edit]] = {}
        for edit in edits:
            self._about.setdefault(edit.subject, []).append(edit)
        self._questions: dict[str, Question] = {}
        self._fitted: dict[tuple[str, str], Probe | None] = {}

    def prepare(self, subjects: Collection[str]) -> None:
        """Fit the gates of all that is asked about these subjects. Every process must make this call."""
        edits = [edit for subject, some in self._about.items() if subject in subjects for edit in some]
        self._questions = recognise(self.profile, edits)
        distinct = {question.common.name: question.common for question in self._questions.values()}
        missing = []
        for question, form in product(distinct.values(), self.profile.sampler.forms):
            found = None if question.has_prompt else self._cache.read(self._entry(question, form), [Probe, Readings])
            self._fitted[question.name, form] = found
            missing += [(question, form)] * (found is None)
        # Those with a row's prompt go in batches of their own, which a resumed run meets again whatever is cached.
        parts = {private: [each for each in missing if each[0].has_prompt == private] for private in (False, True)}
        size = QUESTIONS_PER_BATCH
        batches = [(private, some[i : i + size]) for private, some in parts.items() for i in range(0, len(some), size)]
        with progress_bar("Fitting gates", len(missing)) as bar:
            for private, batch in batches:
                fit = partial(shared, self._fit, batch, torch.device("cpu"))
                fitted = moved(checkpointed("gates", fit, Probe, Readings), "cpu") if private else fit()
                for (question, form), found in zip(batch, fitted, strict=True):
                    self._fitted[question.name, form] = found
                    if found and not question.has_prompt:
                        self._cache.write(self._entry(question, form), found, [Probe, Readings])
                bar.update(len(batch))

    def question_of(self, edit: Edit) -> Question:
        return self._questions[edit.id]

    def confuses(self, edit: Edit, settled: Container[str]) -> bool:
        """Whether the edit's gate must be fitted again, as it may open on a question whose topic is not `settled`."""
        others = [other for other in self._about[edit.subject] if other.topic not in settled and not other.overrules]
        config = self.profile.config
        low = config.gate_ramp[0] - config.gate_closeness

        def opens(form: str) -> bool:
            if (fitted := self._fit_of(edit, form)) is None:
                return False
            asked = (
                found.readings.asked for each in self._siblings(edit, others) if (found := self._fit_of(each, form))
            )
            if any((scores(fitted.key, states) > low).float().mean() > config.confused_share for states in asked):
                return True
            prompted = self._prompted(edit, form, others)
            states = self.profile.stand_in.read(
                [m for m, _ in prompted], [p for _, p in prompted], [form] * len(prompted)
            )
            return bool((scores(fitted.key, states) > low).any())

        return bool(others) and any(map(opens, self.profile.sampler.forms))

    def keys(self, run: Run, edits: Sequence[Edit], numbers: Mapping[str, int]) -> dict[tuple[str, str], Tensor]:
        """The keys of these edits' fact slots, by each one's id and form. Every process must make this call."""
        batches, size = list[list[Edit]](), run.batch_size(len(edits))
        ordered = sorted(edits, key=lambda edit: (self._shared_question(edit), edit.subject))
        for _, own in groupby(ordered, lambda edit: edit.subject):
            if not batches or len(batches[-1]) >= size:
                batches.append([])
            batches[-1] += own  # together, since each of a subject's gates reads all its questions

        def fit(batch: Sequence[Edit]) -> dict[tuple[str, str], Tensor]:
            about = [edit for subject in {edit.subject for edit in batch} for edit in self._about[subject]]
            with run.running(run.subject_slots(about)):
                asked = [each for form in self.profile.sampler.forms for each in self._ask(batch, form, numbers)]
            return {(each.edit.id, each.form): self._key(each, self._peers(each, asked)) for each in asked}

        return {
            name: key for keys in run.results("Refitting gates to subjects", batches, fit) for name, key in keys.items()
        }

    def _ask(self, edits: Sequence[Edit], form: str, numbers: Mapping[str, int]) -> list[_Asked]:
        profile, gates = self.profile, {edit.id: found.key for edit in edits if (found := self._fit_of(edit, form))}
        edits = [edit for edit in edits if edit.id in gates]
        subjects = dict.fromkeys(edit.subject for edit in edits)
        lots: dict[tuple[str, str, str], list[Read]] = {}
        sharing = Counter(map(self._shared_question, edits))

        def count(edit: Edit) -> int:
            return profile.config.hunt_for(len(self._about[edit.subject]), sharing[self._shared_question(edit)])

        for edit in (edit for subject in subjects for edit in self._about[subject]):
            question = self._questions[edit.id]
            lots[edit.subject, edit.id, "right"] = fresh_wordings(profile, question, form, edit, count(edit))
            lots[edit.subject, edit.id, "own"] = self._own(edit, form)
        hunted = [(self._questions[e.id].common, gates[e.id], e.facts[0].subject, count(e)) for e in edits]
        for edit, wrong in zip(edits, hunt(profile, form, hunted), strict=True):
            lots[edit.subject, edit.id, "wrong"] = wrong
            lots[edit.subject, edit.id, "prompted"] = self._prompted(edit, form, self._about[edit.subject])
        for subject in subjects:
            lots[subject, "", "inside"] = [] if profile.sampler.has_own_token(form) else self._inside(subject, form)

        flat = [each for some in lots.values() for each in some]
        states = read_states(
            profile.sampler.scorer, profile.ffns[2:], [m.example for m, _ in flat], [p for _, p in flat]
        )
        parts = states[0].split([sum(len(places) for _, places in some) for some in lots.values()]) if lots else ()
        read = {name: reached(profile, form, numbers[name[0]], part) for name, part in zip(lots, parts, strict=True)}

        def asked(edit: Edit) -> _Asked:
            own, right, wrong, prompted = (
                read[edit.subject, edit.id, n] for n in ("own", "right", "wrong", "prompted")
            )
            others = self._siblings(edit, self._about[edit.subject])
            rows = [each for each in others if not each.question.derived]
            taught = (read[edit.subject, each.id, "own"] for each in rows if not each.question.has_prompt)
            shut = torch.cat([prompted, *taught, read[edit.subject, "", "inside"]])
            siblings = [Lot(read[edit.subject, e.id, "right"], self._weight(edit, e, len(rows))) for e in others]
            derived = [s.weight for e, s in zip(others, siblings, strict=True) if e.question.derived and form == CHAT]
            followed = max(1, len(wrong) / count(edit) / 2)  # a prompt then gives many states
            weight, against = self._own_weight(edit, derived), -profile.config.subject_weight * followed
            return _Asked(edit, form, numbers[edit.subject], own, right, weight, wrong, against, siblings, shut)

        return list(map(asked, edits))

    def _shared_question(self, edit: Edit) -> str:
        """The name of the edit's question if its subject is asked no other, and else nothing."""
        return self._questions[edit.id].common.name if len(self._about[edit.subject]) == 1 else ""

    def _peers(self, asked: _Asked, batch: Sequence[_Asked]) -> list[Lot]:
        """The states of the same question about the batch's other subjects, and those of their hunts."""
        name, others = self._shared_question(asked.edit), (o for o in batch if o is not asked and o.form == asked.form)
        if not name or not (peers := [other for other in others if self._shared_question(other.edit) == name]):
            return []
        share = self.profile.config.peers_weight * len(peers) / (len(peers) + 1)
        return [
            Lot(torch.cat([peer.right for peer in peers]), share * asked.weight),
            Lot(torch.cat([peer.wrong for peer in peers]), share * asked.wrong_weight),
        ]

    def _key(self, asked: _Asked, peers: Sequence[Lot]) -> Tensor:
        profile, question, form = self.profile, self._questions[asked.edit.id].common, asked.form
        fitted, (low, high) = self._fit_of(asked.edit, form), (config := profile.config).gate_ramp
        assert fitted is not None
        refitted, readings, missed, opened = fitted, fitted.readings, asked.own[:0], asked.shut[:0]
        lots = [Lot(asked.right, asked.weight), Lot(asked.wrong, asked.wrong_weight), *asked.siblings, *peers]
        if asked.edit.question.affirms:  # the common readings offer wrong objects
            readings = replace(readings, asked=asked.right, near=torch.cat([readings.near, readings.asked]))
        for turn in range(config.gate_refits + 1):
            insisted = [Lot(missed, 0.25 * 3 ** (turn - 1)), Lot(opened, -0.5 * 2 ** (turn - 1))]
            refitted = fit_gate(profile, question, form, readings, [*lots, *insisted], refitted)
            gate = refitted.key
            own, shut = scores(gate, asked.own), scores(gate, asked.shut)
            if (own >= high).all() and (shut <= low).all():
                break
            missed = torch.cat([missed, asked.own[own < high + config.gate_closeness]])
            opened = torch.cat([opened, asked.shut[shut > low - config.gate_closeness]])
        unvetoed = [] if profile.sampler.has_own_token(form) else [profile.background.blanks[form].unsteered]
        blanks = torch.cat([fitted.readings.asked, asked.right, asked.own, *unvetoed])
        early = wildest(gate, readings.early)
        key = fact_key(profile, form, Gate(gate, blanks, early), asked.number, torch.cat([asked.own, asked.right]))
        return corrected(profile, form, key, asked.own, asked.shut)

    def _own_weight(self, edit: Edit, derived: Sequence[float]) -> float:
        """That of an edit's fresh wordings. A row's balance the weights of its subject's many `derived` questions."""
        config = self.profile.config
        if edit.question.derived:
            return config.offer_weight if edit.overrules else config.subject_weight
        return config.subject_weight - sum(min(0, weight) for weight in derived)

    def _weight(self, edit: Edit, other: Edit, rows: int) -> float:
        """That of another question about the subject in an edit's gate, given how many rows ask other questions.

        A derived question must never take a row's, whatever that costs it. A row's gate opens on its own yes or no.
        """
        config = self.profile.config
        if edit.overrules and edit.overrules == other.overrules:
            return -config.offer_weight
        if edit.question.derived:
            return -(config.subject_weight if other.question.derived else config.against_rows_weight)
        if not other.question.derived:
            return -config.siblings_weight / rows
        if other.overrules == edit.id:
            return config.confirmed_weight
        return -(config.confirmed_weight if other.overrules else config.against_derived_weight)

    def _fit_of(self, edit: Edit, form: str) -> Probe | None:
        return self._fitted[self._questions[edit.id].common.name, form]

    def _siblings(self, edit: Edit, others: Sequence[Edit]) -> list[Edit]:
        def meaning(each: Edit) -> tuple[str, bool]:
            return self._questions[each.id].common.name, each.question.affirms

        return [other for other in others if meaning(other) != meaning(edit)]

    def _own(self, edit: Edit, form: str) -> list[Read]:
        sampler, fact = self.profile.sampler, edit.facts[0]
        own = () if edit.overrules else edit.question.own  # a yes and a no that were forced open might fire together
        given, usual = ([t for t in some if sampler.form_of(t) == form] for some in (own, edit.question.usual))
        templates = (given or usual)[:MOST_OWN]
        found = (
            sampler.mention(t, fact.subject, fact.object if sampler.scorer.reads_ahead else None) for t in templates
        )
        return [(mention, sampler.scorer.blank(mention.example)) for mention in found if mention]

    def _prompted(self, edit: Edit, form: str, others: Sequence[Edit]) -> list[Read]:
        """The rows' own prompts among these. A gate that is fitted to a relation's usual wordings has not met them."""
        prompted = (each for each in others if each.question.has_prompt and each.topic != edit.topic)
        return [found for each in prompted for found in self._own(each, form)]

    def _inside(self, subject: str, form: str) -> list[Read]:
        sampler, mentions = self.profile.sampler, []
        for edit in self._about[subject]:
            question, rng = self._questions[edit.id], seeded("inside", edit.id)
            drawn = (sampler.draw(question.phrases, form, rng, question.unseen) for _ in range(ANSWERS_READ))
            mentions += [sampler.mention(t, edit.facts[0].subject, edit.objects[0]) for t in drawn if t]
        return [(m, range(m.example.start + 1, len(m.example.input_ids))) for m in mentions if m]

    def _fit(self, batch: Sequence[tuple[Question, str]]) -> list[Probe | None]:
        found = zip(batch, read_questions(self.profile, batch), strict=True)
        return [fit_gate(self.profile, *asked, read) if read else None for asked, read in found]

    def _entry(self, question: Question, form: str) -> object:
        return "probe", self.profile.config, code_name(self.profile.code), question.name, form
