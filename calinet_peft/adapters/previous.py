"""What an adapter that is calibrated again brings with it: its facts, its wordings and its slots."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from calinet_peft.adapters.record import Record
from calinet_peft.editing.pipeline import Edited
from calinet_peft.editing.slots import SLOTS_PER_STEP, VALUES, Group, Weights, some_slots
from calinet_peft.errors import CaliNetError
from calinet_peft.evaluation.cka import FactAssessment
from calinet_peft.evaluation.evaluation_set import Checked, Prediction
from calinet_peft.facts.fact import ORIGIN, Fact
from calinet_peft.facts.readers.template_files import read_templates
from calinet_peft.facts.relation import Relation
from calinet_peft.models.loading import Loaded, twin_tuner
from calinet_peft.storage import REPORT, PathLike
from calinet_peft.tuner.config import CaliNetConfig
from calinet_peft.tuner.ffn import choose_ffns

STATE = "fact_slots"  # the key of a report's settings that holds `Edited.state`
MAKER = "made_by"  # and that which holds the `maker_fingerprint`


@dataclass(frozen=True)
class PreviousAdapter:
    """What a run takes over from the adapter that it was given. It is empty for a model that has no adapter.

    Attributes:
        taught: Those of its facts that were chosen for calibration.
        groups: Its slots, by kind.
        edited: The same, if they are fact slots. The facts that any others held are taught afresh.
        notes: What the user should know about it.
        said: Those of its facts that it had right in their first wording.
        quantisation: That of the base on which it was trained.
        derives: Unless `derive` was switched off for it.
        abstains: Whether it was made with `abstain`.
        maker: The `maker_fingerprint` of its last run, if that recorded one.
        checked: What that run found of each fact that could be scored, without the adapter and with it.
    """

    facts: Sequence[Fact] = ()
    taught: Sequence[Fact] = ()
    templates: Mapping[str, Relation] = field(default_factory=dict)
    keep: Sequence[Fact] = ()
    groups: Sequence[Group] = ()
    activation: str | None = None
    notes: Sequence[str] = ()
    said: Sequence[Fact] = ()
    edited: Edited = field(default_factory=Edited)
    quantisation: str | None = None
    derives: bool = True
    abstains: bool = False
    maker: str = ""
    checked: Mapping[Fact, tuple[Checked, Checked]] = field(default_factory=dict)

    @property
    def inherited(self) -> list[Group]:
        return [group for group in self.groups if group.kind == "inherited"]

    def check_output(self, output: PathLike | None) -> None:
        """An adapter whose facts are unknown must not take the place of one that lists its own."""
        if self.notes and output is not None and Path(output, REPORT).expanduser().exists():
            raise CaliNetError(
                f"This adapter's facts are unknown, and writing into {output} would lose those that its {REPORT} "
                "lists. Give that folder as the model, or choose another output."
            )


def take_apart(loaded: Loaded) -> tuple[Loaded, PreviousAdapter]:
    """The base model, and what its adapter holds. The model given stays as it is, and shares its weights."""
    configs = getattr(loaded.base, "peft_config", None)
    if not configs:
        return loaded, PreviousAdapter()
    (name, config), *more = configs.items()
    if loaded.adapted is None or more or not isinstance(config, CaliNetConfig) or config.modules_to_save:
        raise CaliNetError(
            "This model has an adapter already, and not one that can be added to. Give the PeftModel or the folder of "
            "a single CaliNet adapter, or the base model: in Python, `unload()` gives that back."
        )
    weights: dict[str, Weights] = {}
    for ffn in choose_ffns(loaded.base, config):
        parameters = loaded.base.get_submodule(ffn.name).named_parameters()
        weights[ffn.name] = {
            key.replace(f".{name}.", "."): tensor.detach().float().cpu()
            for key, tensor in parameters
            if key.startswith("calinet_")
        }
    previous = replace(_previous(loaded, weights), activation=config.activation)
    return Loaded(twin_tuner(loaded.adapted).unload(), loaded.tokenizer), previous


def held_by(loaded: Loaded) -> PreviousAdapter:
    """What the adapter holds, if `calibrate` could have made it. No other has a record of its facts."""
    configs = [] if loaded.adapted is None else list(loaded.adapted.peft_config.values())
    return take_apart(loaded)[1] if len(configs) == 1 and not configs[0].modules_to_save else PreviousAdapter()


def _previous(loaded: Loaded, weights: Mapping[str, Weights]) -> PreviousAdapter:
    record = Record.of(loaded)
    if record.report is not None:
        with record.reading():
            return _from_report(record.report, weights)
    note = f"The adapter {record.problem}. Its slots were kept as they are, and its earlier facts were not checked."
    groups = [Group(module, "inherited", found) for module, found in weights.items() if found[VALUES].any()]
    return PreviousAdapter(groups=groups, notes=[note] if groups else [])


def _from_report(report: Mapping[str, Any], weights: Mapping[str, Weights]) -> PreviousAdapter:
    def fact(row: Mapping[str, Any], prompt: str | None) -> Fact:
        texts = (row["subject"], row["relation"], row["object"])
        aliases, names = (tuple(row.get(key, ())) for key in ("aliases", "subject_aliases"))
        if not all(isinstance(text, str) for text in (*texts, prompt or "", *aliases, *names)):
            raise TypeError(f"{texts} is not a fact")
        return Fact(*texts, prompt, origin=ORIGIN, aliases=aliases, subject_aliases=names)

    settings = report["settings"]
    groups, used = [], dict.fromkeys(weights, 0)
    for entry in settings.get("slots", ()):
        module, count, subjects = entry["module"], entry["count"], entry["subjects"]
        if subjects and count != SLOTS_PER_STEP * len(subjects):
            raise ValueError(f"{count} slots for {len(subjects)} subjects")
        slots = some_slots(weights[module], range(used[module], used[module] + count))
        groups.append(Group(module, entry["kind"], slots, subjects, entry.get("edits", ())))
        used[module] += count
    return PreviousAdapter(
        facts=[fact(row, row["row_prompt"]) for row in report["facts"]],
        taught=[fact(row, row["row_prompt"]) for row in report["facts"] if row["calibrated"]],
        templates=read_templates(settings["templates"]) if settings["templates"] else {},
        keep=[fact(row, row.get("prompt")) for row in settings["keep"]],
        groups=groups,
        said=[fact(row, row["row_prompt"]) for row in report["facts"] if row["first_wording"]["correct"]],
        edited=Edited.from_state(groups, settings[STATE]) if STATE in settings else Edited(),
        quantisation=settings.get("quantization"),
        derives=settings.get("recipe") == "paper" or bool(settings.get("derive", True)),
        abstains=bool(settings.get("abstain")),
        maker=settings.get(MAKER, ""),
        checked={
            fact(row, row["row_prompt"]): (_checked(row, before=True), _checked(row, before=False))
            for row in report["facts"]
            if MAKER in settings and row["problem"] is None
        },
    )


def _checked(row: Mapping[str, Any], before: bool) -> Checked:
    """From a row of a report's facts. It has no rank, and no faults of the base model's."""
    first, *answers = (
        Prediction(trial["prompt"], trial["before"], trial["correct_before"])
        if before
        else Prediction(trial["prompt"], trial["after"], trial["correct"], trial["fault"])
        for trial in (row["first_wording"], *row["answers"])
    )
    named = (row["subject"], row["relation"], row["object"], first.prompt, row["wordings"])
    found = (float(row["cka_before" if before else "cka"]), None, first.answer, bool(first.correct))
    return Checked(FactAssessment(*named, *found, aliases=row["aliases"], fault=first.fault), answers)
