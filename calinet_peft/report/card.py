"""The README of an adapter. Of the run it holds numbers alone, so no fact and no local path can get into it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from huggingface_hub import CardData
from huggingface_hub.repocard import RepoCard
from peft import PeftConfig
from yaml import YAMLError

from calinet_peft.errors import counted
from calinet_peft.report.results import Calibration
from calinet_peft.report.text import paragraphs, percent
from calinet_peft.report.verdict import Tally
from calinet_peft.storage import ADAPTER_CONFIG, CARD, REPORT
from calinet_peft.tuner.identity import on_hub

_START, _END = "<!-- calinet: this part is rewritten with the adapter -->", "<!-- end of calinet -->"
_TITLE = "# CaliNet adapter"
_METRICS = {
    "exact_match": "Right in wordings that training did not see",
    "f1": "F1 in those wordings",
    "first_wording_match": "Right in the first wording",
    "false_rate": "False by CKA",
}
_SIDE_EFFECTS = {
    "other_subjects": "About other subjects",
    "similar_names": "About names that share a word with a subject",
    "table_questions": "About the edited subjects, to the table's other questions",
    "unrelated_questions": "About the edited subjects, to unrelated questions",
    "related_questions": "About the edited subjects, to related questions",
    "related_statements": "About the edited subjects, in related plain text",
    "next_turns": "In the turn after a taught answer",
    "ordinary_text": "Words in ordinary text",
    "nearby_facts": "Well-known facts near the edited ones",
    "nearby_guesses": "Such facts that the base model has wrong",
    "known_facts": "Facts that were to be kept",
}
_COUNTS = [count.name for count in fields(Tally)]
_CLASSES = {"CAUSAL_LM": "AutoModelForCausalLM", "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM"}
_LIMITS = """## Limits

- An edit can leak into other questions about its subject, and knows the subject only under the names that were taught.
- The facts are those of whoever made the adapter. Nothing has checked that they are true.
- The weights reveal the facts to anyone who asks the model."""


@dataclass(frozen=True)
class Card:
    """What is known of one adapter.

    Attributes:
        config: Its adapter_config.json.
        weights: The digest of its weights, which ties the figures to them.
        figures: From `figures_of` or `figures_in`. Empty if these weights were never verified.
        with_report: Whether the list of facts lies beside the card.
        repo, revision: Where it is on the Hub.
    """

    config: Mapping[str, Any]
    weights: str
    figures: Mapping[str, float]
    with_report: bool = False
    repo: str | None = None
    revision: str | None = None
    tags: Sequence[str] = ()
    model_class: str | None = None

    def text(self, earlier: str = "") -> str:
        """The README. What its owner added to an `earlier` one stays, such as a licence."""
        header, body = _split(earlier)
        theirs = header["tags"] if isinstance(header.get("tags"), list) else []
        tags = [str(tag) for tag in (*theirs, *self.tags) if not str(tag).startswith("base_model:")]
        header |= {
            "library_name": "peft",
            "base_model": self._base,  # the Hub refuses a card that names a local folder here
            "tags": list(dict.fromkeys(["calinet", "knowledge-editing", *tags])),
            "calinet": {"weights_sha256": self.weights, "figures": dict(self.figures)} if self.figures else None,
        }
        before, start, rest = body.partition(_START)
        if start:
            after = rest.partition(_END)[2]
        else:  # the card of a format 2 adapter has no marks, and is all ours
            before, after = "", "" if body.lstrip().startswith(f"{_TITLE}\n\nMade by calinet-peft from") else body
        own = (_START, _TITLE, self._verdict(), self._summary(), self._tables(), self._loading(), _LIMITS, _END)
        return f"---\n{CardData(**header).to_yaml()}\n---\n\n{paragraphs(before.strip(), *own, after.strip())}\n"

    @property
    def _base(self) -> str | None:
        return name if on_hub(name := self.config.get("base_model_name_or_path")) else None

    def _verdict(self) -> str:
        if "verdict_facts" not in self.figures:
            return ""
        tally = Tally(*(int(self.figures.get(f"verdict_{name}", 0)) for name in _COUNTS))
        advice = "The report of its run names each failure, and what to do about it."
        advice = "They are a sample, so test it on your own questions." if tally.passed else advice
        return " ".join(filter(None, (f"**{tally}**", advice, tally.leak_rate)))

    def _summary(self) -> str:
        base = f"`{self._base}`" if self._base else "a base model that is not named here"
        made = f"Key-value slots that correct facts in {base}, made with calinet-peft."
        if "facts" not in self.figures:
            return f"{made} No verification came with these weights: measure them with `calinet evaluate`."
        listed = f"{REPORT} lists them." if self.with_report else "Their list is not included."
        return f"{made} The adapter holds {counted(int(self.figures['facts']), 'fact')}. {listed}"

    def _tables(self) -> str:
        found = self.figures
        metrics = [
            f"| {label} | {percent(found.get(f'{name}_before'))} | {percent(found[f'{name}_after'])} |"
            for name, label in _METRICS.items()
            if f"{name}_after" in found
        ]
        others = [
            f"| {label} | {found[f'{kind}_prompts']:,} | {percent(found.get(f'{kind}_unchanged'))} |"
            for kind, label in _SIDE_EFFECTS.items()
            if f"{kind}_prompts" in found
        ]
        return paragraphs(
            "## Verification\n\n`calinet calibrate` measured these on the saved adapter." if metrics else "",
            _table("| The facts | Base model | With the adapter |", metrics),
            _table("| Other answers | Prompts | Unchanged |", others),
        )

    def _loading(self) -> str:
        mapped = self.config.get("auto_mapping")
        named = self.model_class or (mapped.get("base_model_class") if isinstance(mapped, dict) else None)
        kind = _CLASSES.get(self.config.get("task_type") or "", "AutoModelForMaskedLM")
        kind = named if isinstance(named, str) and named.isidentifier() else kind
        base = _arguments(self._base, self.config.get("revision")) if self._base else '"path/to/the/base/model"'
        adapter = _arguments(self.repo, self.revision) if self.repo else '"path/to/this/folder"'
        return f"""## How to load it

Install calinet-peft, and then:

```python
import calinet_peft  # without this, peft stops with KeyError: 'CALINET'
from peft import PeftModel
from transformers import {kind}

base = {kind}.from_pretrained({base})
model = PeftModel.from_pretrained(base, {adapter})
```"""


def write_card(result: Calibration, model_class: str, folder: Path) -> None:
    """Describe the adapter that `calibrate` has saved in this folder."""
    config = PeftConfig.from_json_file(folder / ADAPTER_CONFIG)
    weights, figures = result.settings["weights_sha256"], figures_of(result.to_dict())
    (folder / CARD).write_text(Card(config, weights, figures, True, model_class=model_class).text(), "utf-8")


def figures_of(report: Mapping[str, Any]) -> dict[str, float]:
    """The numbers of a calibration's report that a card shows."""
    figures = {"facts": len(report["facts"])}
    figures |= {f"verdict_{name}": count for name, count in report.get("verdict", {}).items()}
    for state in ("before", "after"):
        figures |= {f"{name}_{state}": report[state][name] for name in _METRICS}
    for effect in report["side_effects"]:
        figures |= {f"{effect['kind']}_prompts": effect["count"], f"{effect['kind']}_unchanged": effect["unchanged"]}
    return _shown(figures)


def figures_in(card: str, weights: str) -> dict[str, float]:
    """The numbers that a card recorded, if they are about these weights."""
    match _split(card)[0].get("calinet"):
        case {"weights_sha256": described, "figures": dict(figures)} if described == weights:
            return _shown(figures)
    return {}


def _shown(figures: Mapping[str, Any]) -> dict[str, float]:
    names = ["facts", *(f"{name}_{state}" for name in _METRICS for state in ("before", "after"))]
    names += [f"{kind}_{part}" for kind in _SIDE_EFFECTS for part in ("prompts", "unchanged")]
    names += [f"verdict_{name}" for name in _COUNTS]
    return {name: n for name in names if type(n := figures.get(name, "")) in (int, float) and 0 <= n < 1e9}


def _split(text: str) -> tuple[dict[str, Any], str]:
    try:
        card = RepoCard(text if text.lstrip().startswith("---") else f"---\n{{}}\n---\n{text}")
    except (YAMLError, ValueError, TypeError):
        return {}, text
    return card.data.to_dict(), card.text


def _table(header: str, rows: list[str]) -> str:
    return "\n".join([header, "|---|---:|---:|", *rows]) if rows else ""


def _arguments(name: str, revision: str | None) -> str:
    return f'"{name}", revision="{revision}"' if revision and re.fullmatch(r"[\w./-]+", revision) else f'"{name}"'
