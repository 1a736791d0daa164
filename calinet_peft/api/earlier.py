"""What an adapter that is calibrated again brings with it: its facts, its wordings and its slots."""

import copy
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from peft import PeftModel
from torch import nn

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.relation import Relation
from calinet_peft.facts.template_files import read_templates
from calinet_peft.loading import Loaded, file_of
from calinet_peft.storage import ADAPTER_WEIGHTS, REPORT, RESULT_VERSION
from calinet_peft.training.groups import SLOTS_PER_SUBJECT, VALUES, Group, Weights, some_slots
from calinet_peft.tuner.config import CaliNetConfig
from calinet_peft.tuner.ffn import choose_ffns

_RECORD = "calinet_record"  # on the PeftModel, where `save_pretrained` and `push_to_hub` do not look


@dataclass(frozen=True)
class Earlier:
    """Empty for a model that has no adapter.

    Attributes:
        taught: Those of its facts that were chosen for calibration.
        groups: Its subject slots and inherited ones. Answer slots of known facts are trained afresh.
        notes: What the user should know about it.
    """

    facts: Sequence[Fact] = ()
    taught: Sequence[Fact] = ()
    templates: Mapping[str, Relation] = field(default_factory=dict)
    keep: Sequence[Fact] = ()
    groups: Sequence[Group] = ()
    activation: str | None = None
    notes: Sequence[str] = ()

    @property
    def inherited(self) -> list[Group]:
        return [group for group in self.groups if group.kind == "inherited"]


def digest(path: Path) -> str:
    """Ties a report to the weights that it describes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remember(model: PeftModel, report: dict[str, Any]) -> None:
    """Let a model in memory be calibrated again, as its folder can."""
    setattr(model, _RECORD, (report, _fingerprint(model)))


def _fingerprint(model: PeftModel) -> str:
    """Changes when the slots are trained further, and not when they are moved or cast to bfloat16."""
    slots = (tensor for name, tensor in model.named_parameters() if "calinet_" in name)
    return hashlib.sha256(b"".join(t.detach().bfloat16().float().cpu().numpy().tobytes() for t in slots)).hexdigest()


def take_apart(loaded: Loaded) -> tuple[Loaded, Earlier]:
    """The base model, and what its adapter holds. The model given stays as it is, and shares its weights."""
    configs = getattr(loaded.base, "peft_config", None)
    if not configs:
        return loaded, Earlier()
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
            key.replace(f".{name}.", "."): tensor.detach().float()
            for key, tensor in parameters
            if key.startswith("calinet_")
        }
    earlier = _earlier(loaded, weights)
    shared: dict[int, Any] = {id(buffer): buffer for buffer in loaded.adapted.buffers()}
    # New parameters over the same memory, so that moving or casting one model leaves the other alone.
    shared |= {id(p): nn.Parameter(p.data, p.requires_grad) for p in loaded.adapted.parameters()}
    base = copy.deepcopy(loaded.adapted.base_model, shared).unload()
    return Loaded(base, loaded.tokenizer), replace(earlier, activation=config.activation)


def _earlier(loaded: Loaded, weights: Mapping[str, Weights]) -> Earlier:
    report, fingerprint = getattr(loaded.adapted, _RECORD, (None, None))
    problem = f"came without its {REPORT}, which is read only when its folder is given as the model"
    if report is not None and fingerprint != _fingerprint(loaded.adapted):
        report, problem = None, "has changed since it was calibrated"
    path = file_of(loaded.adapter_name, REPORT) if loaded.adapter_name else None
    try:
        if path is not None:
            report = json.loads(Path(path).read_text("utf-8"))
            if report["format_version"] > RESULT_VERSION:
                raise CaliNetError(f"{path} has format version {report['format_version']}. Upgrade calinet-peft.")
            found = digest(Path(str(file_of(str(loaded.adapter_name), ADAPTER_WEIGHTS))))
            if report["settings"].get("weights_sha256", found) != found:
                report, problem = None, f"has other weights than its {REPORT} describes"
        if report is not None:
            return _from_report(report, weights)
    except CaliNetError:
        raise
    except (ValueError, KeyError, TypeError, IndexError, AttributeError) as error:
        raise CaliNetError(
            f"{path or REPORT} is damaged ({error!r}). Copy it again, or remove it to add facts without checking the "
            "earlier ones."
        ) from None
    note = f"The adapter {problem}. Its slots were kept as they are, and its earlier facts were not checked."
    groups = [Group(module, "inherited", found) for module, found in weights.items() if found[VALUES].any()]
    return Earlier(groups=groups, notes=[note] if groups else [])


def _from_report(report: Mapping[str, Any], weights: Mapping[str, Weights]) -> Earlier:
    def fact(row: Mapping[str, Any], prompt: str | None) -> Fact:
        texts = (row["subject"], row["relation"], row["object"])
        if not all(isinstance(text, str) for text in (*texts, prompt or "")):
            raise TypeError(f"{texts} is not a fact")
        return Fact(*texts, prompt, origin="the adapter")

    settings = report["settings"]
    groups, used = [], dict.fromkeys(weights, 0)
    for entry in settings.get("slots", ()):
        module, count, subjects = entry["module"], entry["count"], entry["subjects"]
        if subjects and count != SLOTS_PER_SUBJECT * len(subjects):
            raise ValueError(f"{count} slots for {len(subjects)} subjects")
        slots = some_slots(weights[module], range(used[module], used[module] + count))
        groups += [Group(module, entry["kind"], slots, subjects)] if entry["kind"] != "answer" else []
        used[module] += count
    return Earlier(
        facts=[fact(row, row["row_prompt"]) for row in report["facts"]],
        taught=[fact(row, row["row_prompt"]) for row in report["facts"] if row["calibrated"]],
        templates=read_templates(settings["templates"]) if settings["templates"] else {},
        keep=[fact(row, row.get("prompt")) for row in settings["keep"]],
        groups=groups,
    )
