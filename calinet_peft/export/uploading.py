"""Choose what of an adapter may leave the machine. Files are named or made here, and never found by listing."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft import PeftModel
from safetensors import SafetensorError, safe_open

from calinet_peft.adapters.record import Record, digest
from calinet_peft.errors import CaliNetError
from calinet_peft.models.hub import Source, Token, at_revision
from calinet_peft.models.loading import adapter_config, weights_of
from calinet_peft.report.card import Card, figures_in, figures_of
from calinet_peft.storage import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CARD, REPORT, RESULT_VERSION
from calinet_peft.tuner.config import CaliNetConfig, CaliNetType
from calinet_peft.tuner.identity import is_repo_id, on_hub

_UNNAMED = (
    "The base model has no Hub name, and local paths are not sent, so users must load the base themselves. If it is "
    "on the Hub, name it with --base-model."
)


@dataclass(frozen=True)
class Parcel:
    """Files by their names in the repository. The card is apart, since it is laid over the repository's own."""

    files: dict[str, Path | bytes]
    card: Card
    notes: list[str]


def pack(adapter: Any, scratch: Path, base_model: str | None, include_facts: bool, token: Token) -> Parcel:
    """From a folder, a Hub name or a PeftModel. The last is saved in `scratch`, with further adapters in subfolders."""
    if base_model is not None and not is_repo_id(at_revision(base_model)[0]):
        raise CaliNetError(f"The base model {base_model!r} is not a Hub name. Give one such as google-t5/t5-small.")
    if isinstance(adapter, PeftModel):
        main = "default" if "default" in adapter.peft_config else adapter.active_adapters[0]
        sources = _saved(adapter, main, scratch)
    elif isinstance(adapter, str | os.PathLike):
        sources = {"": Source.of(os.path.expanduser(adapter), token=token)}
    else:
        raise CaliNetError(f"The adapter is a {type(adapter).__name__}. Give its folder, or its PeftModel.")

    files: dict[str, Path | bytes] = {}
    configs = {prefix: _published(_config(source), base_model) for prefix, source in sources.items()}
    for prefix, source in sources.items():
        files[prefix + ADAPTER_CONFIG] = _json(configs[prefix])
        files[prefix + ADAPTER_WEIGHTS] = _whole(weights_of(source))

    source, base = sources[""], configs[""]["base_model_name_or_path"]
    weights = digest(weights_of(source))
    record = Record.of_model(adapter, main) if isinstance(adapter, PeftModel) else Record.of_files(source)
    if record.report is None:
        if include_facts:
            raise CaliNetError(f"The adapter {record.problem}, so there is no list to send. Leave out --include-facts.")
        card = source.file(CARD)
        figures = figures_in(card.read_text("utf-8", "replace"), weights) if card else {}
    else:
        with record.reading():
            figures = figures_of(record.report)
            if include_facts:
                files[REPORT] = _json(_published_report(record.report, base, weights))
    notes = [] if base else [_UNNAMED]
    return Parcel(files, Card(configs[""], weights, figures, include_facts), notes)


def _saved(model: PeftModel, main: str, scratch: Path) -> dict[str, Source]:
    if not all(isinstance(config, CaliNetConfig) for config in model.peft_config.values()):
        raise CaliNetError("This model has an adapter of another method. Save the CaliNet one, and give its folder.")
    PeftModel.save_pretrained(model, scratch)  # peft's own, which writes no list of facts
    folders = {name: scratch if name == "default" else scratch / name for name in model.peft_config}
    return {"" if name == main else f"{name}/": Source(str(folder)) for name, folder in folders.items()}


def _config(source: Source) -> dict[str, Any]:
    config = adapter_config(source)
    if config is None or config.get("peft_type") != CaliNetType.CALINET:
        raise CaliNetError(f"{source.name} is not a CaliNet adapter. Give the folder that `calibrate` made.")
    known = {name: value for name, value in config.items() if name in CaliNetConfig.__dataclass_fields__}
    try:
        CaliNetConfig(**known)
    except (ValueError, TypeError) as error:
        raise CaliNetError(f"The {ADAPTER_CONFIG} of {source.name} cannot be used. {error}") from None
    return known


def _published(config: dict[str, Any], base_model: str | None) -> dict[str, Any]:
    if base_model is None and on_hub(config.get("base_model_name_or_path")):
        return config
    name, revision = (None, None) if base_model is None else at_revision(base_model)
    return config | {"base_model_name_or_path": name, "revision": revision}


def _published_report(report: dict[str, Any], base: str | None, weights: str) -> dict[str, Any]:
    """What was withdrawn or replaced is no longer the adapter's, and may be the very thing to keep secret.

    The user's own tests may hold it too.
    """
    return {"format_version": RESULT_VERSION, **report} | {
        "changes": None,
        "removed": [],
        "tests": None,
        "side_effects": [effect for effect in report["side_effects"] if effect["kind"] != "withdrawn_facts"],
        "model_name": base or "the base model",
        "settings": report["settings"] | {"weights_sha256": weights},
    }


def _whole(weights: Path) -> Path:
    try:
        with safe_open(weights, "pt") as file:
            names = set(file.keys())
    except (SafetensorError, OSError) as error:
        raise CaliNetError(f"{weights} is cut off or damaged ({error}). Copy or save the adapter again.") from None
    ffns = {name.rpartition(".calinet_")[0] for name in names if ".calinet_" in name}
    if not ffns or any(f"{ffn}.calinet_{part}.weight" not in names for ffn in ffns for part in ("key", "value")):
        raise CaliNetError(f"{weights} lacks some of the slots' tensors. Copy or save the adapter again.")
    return weights


def _json(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()
