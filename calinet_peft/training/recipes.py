"""Which kinds of slot a run trains, where, and in what order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.wordings import Wordings
from calinet_peft.hardware import resident
from calinet_peft.processes import moved
from calinet_peft.scoring.base import Scorer
from calinet_peft.scoring.causal import CausalScorer
from calinet_peft.training.anchor_states import Background
from calinet_peft.training.anchors import Bystanders
from calinet_peft.training.answer_slots import train_answer_slots
from calinet_peft.training.checking import Checker, spread
from calinet_peft.training.courses import FEW
from calinet_peft.training.groups import VALUES, Activation, Group, by_module, delta_of, running
from calinet_peft.training.lessons import make_lessons
from calinet_peft.training.plain_slots import paper_slots, train_plain_slots
from calinet_peft.training.slots import SHARPNESS
from calinet_peft.training.subject_slots import can_read_subjects, subject_ffn, train_subject_slots
from calinet_peft.training.suitability import check_trainable
from calinet_peft.training.syllabus import Syllabus
from calinet_peft.tuner.config import CaliNetConfig
from calinet_peft.tuner.ffn import FFN, choose_ffns, find_ffns
from calinet_peft.tuner.layer import slot_activation

ATTEMPTS = 3
GUARDED = 400  # wordings of the facts that subject slots have learned, and at least one of each


@dataclass(frozen=True)
class Plan:
    """A recipe, fitted to one model.

    Attributes:
        subject: The FFN for subject slots, if there are to be any.
        answer: The FFNs for answer slots.
        num_slots: Answer slots in each of them. None leaves that to the facts.
    """

    recipe: str
    subject: FFN | None
    answer: Sequence[FFN]
    activation: Activation
    num_slots: int | None
    mask_subject: bool


@dataclass(frozen=True)
class Trained:
    """An adapter's slots, the steps that this run took, and whether its answer slots trained on cached states."""

    groups: Sequence[Group] = ()
    steps: int = 0
    cached: bool = False

    def to_dict(self) -> dict[str, Any]:
        """For a result's settings. `num_slots` counts those of the FFN that has the most."""
        most = max((weights[VALUES].shape[1] for weights in by_module(self.groups).values()), default=1)
        slots = [group.to_dict() for group in self.groups]
        return {"num_slots": most, "slots": slots, "steps": self.steps, "cached_states": self.cached}


def make_plan(scorer: Scorer, recipe: str, config: CaliNetConfig, num_slots: int | None, mask_subject: bool) -> Plan:
    """Place the slots. `config` holds the user's own choice of FFNs and activation, if any."""
    ffns, activation = find_ffns(scorer.model), partial(slot_activation, config=config)
    subject = subject_ffn(ffns) if recipe in ("auto", "subject") else None
    if recipe == "subject" and (config.layers is not None or config.target_modules or config.stack == "decoder"):
        named = replace(config, stack=config.stack or "encoder") if config.target_modules is None else config
        subject, *more = choose_ffns(scorer.model, named)
        if more or not can_read_subjects(subject, ffns):
            raise CaliNetError("Subject slots go in one FFN: of the encoder, or else any but the last. Choose another.")
    if subject is not None and not _is_ramp(activation, subject):
        subject = None
    if recipe == "subject" and subject is None:
        raise CaliNetError(
            "Subject slots need a model of two layers or more, and an activation like relu, gelu or silu. "
            "Use --recipe answer."
        )
    answer = [] if recipe == "subject" else choose_ffns(scorer.model, config)
    check_trainable(scorer, [*answer, subject] if subject else answer)
    return Plan(recipe, subject, answer, activation, num_slots, mask_subject)


def train(scorer: Scorer, plan: Plan, syllabus: Syllabus, kept: Sequence[Group]) -> Trained:
    """Train subject slots, then answer slots for the facts that those leave wrong. `kept` slots stay as they are."""
    generator = torch.Generator().manual_seed(syllabus.seed)
    ffns = find_ffns(scorer.model)
    groups, steps = moved(list(kept), scorer.device), 0
    if plan.subject is not None:
        settled = {subject for group in kept for subject in group.subjects}
        with running(groups, ffns, plan.activation):
            added, steps = train_subject_slots(scorer, plan.subject, syllabus, settled, not plan.answer, generator)
        groups += added
    if not plan.answer:
        return Trained(groups, steps)

    checker = Checker(scorer, plan.answer[-1])
    with running(groups, ffns, plan.activation):
        facts = checker.still_wrong(syllabus) if plan.subject else list(syllabus.taught)
        if not facts:
            return Trained(groups, steps)
        if len(facts) > len(syllabus.taught) / 2:  # the few others are cheaper to teach than to guard
            facts = syllabus.representatives()
        background = Background()
        spoilt: list[Fact] = []
        for left in reversed(range(ATTEMPTS)):  # answer slots can spoil a right fact, which must then join them
            with resident(scorer.model.get_output_embeddings()):  # training on cached states reads its weights
                added, more_steps, cached = _train_on_answers(
                    scorer, plan, syllabus, facts, spoilt, background, generator
                )
            steps += more_steps
            if not left:
                break
            covered = set(facts)
            others = {fact: syllabus.taught[fact] for fact in syllabus.representatives() if fact not in covered}
            delta = partial(delta_of, added[-1].weights, plan.activation(checker.last))
            with running(added, ffns, plan.activation):
                spoilt = checker.still_wrong(replace(syllabus, taught=others), delta)
            if not spoilt:
                break
            facts += spoilt
    return Trained([*groups, *added], steps, cached)


def _train_on_answers(
    scorer: Scorer,
    plan: Plan,
    syllabus: Syllabus,
    facts: Sequence[Fact],
    newcomers: Sequence[Fact],
    background: Background,
    generator: torch.Generator,
) -> tuple[list[Group], int, bool]:
    """`newcomers` are those of the facts that an earlier attempt spoilt. It left its anchors in `background`."""
    taught = {fact: syllabus.taught[fact] for fact in facts}
    lessons = make_lessons(scorer, taught, plan.mask_subject)
    if plan.recipe == "paper":
        num_slots = plan.num_slots or paper_slots(len(facts))
        return train_plain_slots(scorer, plan.answer, plan.activation, num_slots, lessons, generator)

    named = [t.about(fact.subject) for fact, wordings in syllabus.spared.items() for t in wordings.taught]
    pending = {(fact.subject, wordings.relation) for fact, wordings in taught.items()}
    learned = {f: w for f, w in syllabus.taught.items() if (f.subject, w.relation) not in pending}
    each = max(1, GUARDED // max(1, len(learned)))
    answered = [(t.about(f.subject), f.object) for f, w in learned.items() for t in spread(w.taught, each)]
    everyone = {**syllabus.spared, **syllabus.taught}
    firm = plan.subject is not None and not learned and _bear_firm_anchors(scorer, taught)
    bystanders = Bystanders(taught, syllabus.everyday, syllabus.seed, besides=everyone)
    anchors = bystanders.anchors(named, answered, firm, syllabus.effort.anchors)
    if newcomers:
        bystanders = Bystanders({f: taught[f] for f in newcomers}, syllabus.everyday, syllabus.seed, besides=everyone)
        anchors = bystanders.further(anchors, syllabus.effort.anchors)
    slots = (plan.answer, plan.activation, plan.num_slots)
    return train_answer_slots(scorer, *slots, lessons, anchors, background, generator)


def _bear_firm_anchors(scorer: Scorer, taught: Mapping[Fact, Wordings]) -> bool:
    """A causal model's answer slots leak most. Other models, and facts with few wordings, can lose accuracy."""
    return isinstance(scorer, CausalScorer) and sum(len(w.taught) > FEW for w in taught.values()) > len(taught) / 2


def _is_ramp(activation: Activation, ffn: FFN) -> bool:
    low, high = activation(ffn)(torch.tensor([-SHARPNESS, SHARPNESS])).tolist()
    return abs(low) < 0.01 and abs(high - SHARPNESS) < 0.01
