"""Carry what a base model has beside its weights into the folder of a model that was made from it."""

import os
import shutil
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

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
        copy = folder / (BASE_CARD if name == CARD else name)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)
    if missing:
        return [f"These files of the base model were not downloaded, and are left out: {', '.join(missing)}."]
    return []


def is_among(name: str, patterns: Sequence[str]) -> bool:
    """Whether a file's path fits one of the patterns, in any case and at the same depth."""
    fits = any(fnmatchcase(name.lower(), each) and name.count("/") == each.count("/") for each in patterns)
    return fits and not name.startswith(".") and not name.endswith(".py")


def _same_place(one: str, other: str) -> bool:
    return one == other or (os.path.isdir(one) and os.path.isdir(other) and os.path.samefile(one, other))
