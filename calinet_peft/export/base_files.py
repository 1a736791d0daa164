"""Carry what a base model has beside its weights into the folder of a model that was made from it."""

import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING
from transformers.utils import CONFIG_NAME

from calinet_peft.models.hub import NotFoundError, Source
from calinet_peft.storage import CARD

BASE_CARD = "README.base.md"  # under its own name it would pass for the new model's card
_LEGAL = ("licen[cs]e", "licen[cs]e-apache", "licen[cs]e-mit", "licen[cs]e-model", "copying", "notice")
LICENCES = tuple(name + ending for name in _LEGAL for ending in ("", ".txt", ".md", ".rst"))

# Files are chosen by kind, since a user's folder may also hold facts, credentials, code, pickles and older weights.
_VOCABULARIES = ("*.model", "*.model.v*", "*.spm", "*.tiktoken", "tekken.json")
_TOKENIZER = (
    *_VOCABULARIES,
    *("tokenizer*.json", "*vocab*.json", "vocab*.txt", "merges.txt", "bpe.codes"),
    *("special_tokens_map.json", "added_tokens.json"),
    *("*.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
_OTHERS = (*LICENCES, "readme.md", "*processor_config.json", "*use_policy.md")
_OF_THE_FILE = ("transformers_version", "torch_dtype", "_name_or_path")  # these describe the base's own files


def carry_files(base: str, commit: str | None, folder: Path, tokenizer: str | None) -> list[str]:
    """Copy them as they are, over what transformers saved: other tools read the originals best. Returns notes.

    Args:
        tokenizer: The name of a tokenizer that the user gave. Its saved files stay, since it may have been changed.
    """
    try:
        source = Source.of(base, commit) if base else None
    except NotFoundError:
        source = None
    if source is None or not (source.commit or os.path.isdir(base)):
        return ["The base model has no folder or Hub name, so no licence or processor file was carried over."]
    own = _TOKENIZER if tokenizer is None else _VOCABULARIES if _same_place(tokenizer, base) else ()
    missing = []
    for name in (name for name in source.names() if is_among(name, (*own, *_OTHERS))):
        if (file := source.optional_file(name)) is None:
            missing.append(name)
            continue
        target = folder / (BASE_CARD if name == CARD else name)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, target)
    if (config := source.optional_file(CONFIG_NAME)) is not None:
        _respell(folder / CONFIG_NAME, json.loads(Path(config).read_text("utf-8")))
    if missing:
        return [f"These files of the base model were not downloaded, and are left out: {', '.join(missing)}."]
    return []


def _respell(file: Path, original: dict[str, Any]) -> None:
    """Write a saved config's fields as the base's has them, where transformers reads both alike.

    It saves them in its newest spelling, such as "full_attention" for "attention", which other tools may not know.
    """
    saved = json.loads(file.read_text("utf-8"))
    if saved.get("model_type") not in CONFIG_MAPPING:
        return

    def write(fields: dict[str, Any]) -> None:
        file.write_text(json.dumps(fields, indent=2, sort_keys=True) + "\n", "utf-8")

    def read(fields: dict[str, Any]) -> dict[str, Any]:
        write(fields)
        return CONFIG_MAPPING[saved["model_type"]].from_pretrained(file).to_dict()

    meant = read(saved)
    for name, value in original.items():
        if name not in _OF_THE_FILE and saved.get(name) != value:
            with suppress(Exception):  # an outdated value can fail in any way
                saved |= {name: value} if read(saved | {name: value}) == meant else {}
    write(saved)


def is_among(name: str, patterns: Sequence[str]) -> bool:
    """Whether a file's path fits one of the patterns, in any case and at the same depth."""
    fits = any(fnmatchcase(name.lower(), each) and name.count("/") == each.count("/") for each in patterns)
    return fits and not name.startswith(".") and not name.endswith(".py")


def _same_place(one: str, other: str) -> bool:
    return one == other or (os.path.isdir(one) and os.path.isdir(other) and os.path.samefile(one, other))
