"""What a run's options come to: which recipe trains the slots, with which activation, and on which facts."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from torch import nn

from calinet_peft.editing.slots import makes_steps
from calinet_peft.errors import CaliNetError
from calinet_peft.evaluation.cka import FactAssessment
from calinet_peft.evaluation.locality import whole_questions
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.revision import apart_from
from calinet_peft.facts.template import SUBJECT
from calinet_peft.facts.wordings import Phrasebook, Wordings
from calinet_peft.runtime.quantisation import is_quantised_layer
from calinet_peft.tuner.config import CaliNetConfig
from calinet_peft.tuner.ffn import FFN
from calinet_peft.tuner.layer import slot_activation


class SelectedFacts(NamedTuple):
    """What training does with each fact.

    Attributes:
        chosen: The facts that need calibration.
        taught: Those, and the facts that are right already, so that they stay right.
        kept: The facts whose answers training must leave as they are.
        known: The subjects of which the base model has a fact right, or of which one is to be kept.
        strangers: The other subjects, less those that their prompts do not name.
    """

    chosen: set[Fact]
    taught: dict[Fact, Wordings]
    kept: dict[Fact, Wordings]
    known: set[str]
    strangers: set[str]


@dataclass(frozen=True)
class Recipe:
    """The options of `calibrate` that say how to train, with their defaults filled in.

    Attributes:
        name: "auto" for fact slots, or "paper".
        derive, abstain: None to do as the adapter that is added to did.
        notes: What the user should know about the choice.
    """

    name: str
    select: str
    mask_subject: bool
    derive: bool | None
    abstain: bool | None
    default_activation: str | None
    notes: Sequence[str]

    @classmethod
    def of(
        cls,
        name: str,
        select: str | None,
        mask_subject: bool | None,
        derive: bool | None,
        abstain: bool | None,
        slot_options: Mapping[str, Any],
    ) -> Self:
        """`slot_options` describe the paper's slots, so any that is given chooses that recipe, but not its defaults."""
        named = name == "paper"
        options = {"mask_subject": mask_subject or None, **slot_options}
        given = [option for option, value in options.items() if value is not None]
        if (derive or abstain) and (named or given):
            raise CaliNetError(
                f"--{'abstain' if abstain else 'derive'} needs fact slots. Leave it out, or else leave out --recipe "
                "paper and the options that describe its slots."
            )
        implied = (
            f"This run used the paper's recipe, which protects no other answer, because it was given {', '.join(given)}"
            ". For fact slots, leave out the options that describe the paper's slots."
        )
        return cls(
            name="paper" if given else name,
            select=select or ("cka" if named else "failing"),
            mask_subject=named if mask_subject is None else mask_subject,
            derive=False if named or given else derive,
            abstain=False if named or given else abstain,
            default_activation="gelu" if named else None,
            notes=[implied] if given and not named else [],
        )

    def settings(self, derived: bool, abstained: bool) -> dict[str, Any]:
        """As a report records them, given whether the adapter that is added to was made to derive and to abstain."""
        chosen = {"recipe": self.name, "select": self.select, "mask_subject": self.mask_subject}
        chosen |= {"derive": derived if self.derive is None else self.derive}
        return chosen | {"abstain": abstained if self.abstain is None else self.abstain}

    def activation(self, wanted: str | None, ffns: Sequence[FFN], inherits: bool, inherited: str | None) -> str | None:
        """An adapter has one activation, so slots that it `inherits` decide it. Fact slots need one that can step."""
        if inherits and wanted not in (None, inherited):
            raise CaliNetError(
                f"The adapter's slots do not use {wanted}, and it has one activation. Leave that option out."
            )
        chosen = inherited if inherits else wanted or self.default_activation
        activations = (slot_activation(ffn, CaliNetConfig(activation=chosen)) for ffn in ffns)
        if self.name == "paper" or all(map(makes_steps, activations)):
            return chosen
        if inherits:
            raise CaliNetError("Fact slots cannot share this adapter's activation. Add to it with --recipe paper.")
        return "relu"

    def select_facts(
        self,
        assessments: Mapping[Fact, FactAssessment],
        book: Phrasebook,
        taught_before: Collection[Fact],
        keep: Sequence[Fact],
        withdrawn: Sequence[Fact],
    ) -> SelectedFacts:
        """Sort the facts by what the base model made of them. The user wants the last two lots left alone."""

        def needs_calibration(fact: Fact, found: FactAssessment) -> bool:
            must_be_said = self.select == "failing" or fact in taught_before  # an adapter must go on saying its facts
            return found.problem is None and (found.is_false or (must_be_said and not found.correct))

        chosen = {fact for fact, found in assessments.items() if needs_calibration(fact, found)}
        taught = {fact: book.of(fact) for fact, found in assessments.items() if fact in chosen or found.correct}
        # Any other fact stays as it is, unless its topic is taught.
        others = apart_from(list(taught), list(assessments), book, strict=False)
        kept = {fact: book.of(fact) for fact in (*keep, *withdrawn, *others)}
        named = {fact.subject for fact in chosen if SUBJECT in str(taught[fact].own[0])} - whole_questions(chosen)
        known = {fact.subject for fact in (*keep, *(fact for fact, found in assessments.items() if found.correct))}
        return SelectedFacts(chosen, taught, kept, known, named - known)


def check_quantisation(model: nn.Module, name: str) -> None:
    """Of the quantised layers, only those of bitsandbytes are known to pass gradients."""
    if getattr(model, "is_quantized", False) and not any(map(is_quantised_layer, model.modules())):
        raise CaliNetError(
            f"{name} is quantised, but not by bitsandbytes, and cannot be calibrated. Give the unquantised "
            "checkpoint, with --dtype int8 or --dtype nf4 if memory is short."
        )
