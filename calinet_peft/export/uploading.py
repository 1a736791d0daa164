"""Choose what of an adapter may leave the machine, and send that to the Hub.

Files are named or made here, and never found by listing a folder.
"""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo
from peft import PeftModel
from safetensors import SafetensorError, safe_open

from calinet_peft.adapters.record import Record, digest
from calinet_peft.errors import CaliNetError
from calinet_peft.models.hub import Source, Token, at_revision, failure_of, refusal_in
from calinet_peft.models.loading import adapter_config, damaged_weights, weights_of
from calinet_peft.report.card import Card, figures_in, figures_of
from calinet_peft.report.upload import Upload
from calinet_peft.storage import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CARD, REPORT, RESULT_VERSION
from calinet_peft.tuner.config import CaliNetConfig, CaliNetType
from calinet_peft.tuner.identity import is_repo_id, on_hub

logger = logging.getLogger(__name__)

_UNNAMED = (
    "The base model has no Hub name, and local paths are not sent, so users must load the base themselves. If it is "
    "on the Hub, name it with --base-model."
)


@dataclass(frozen=True)
class UploadFiles:
    """Files by their names in the repository. The card is apart, since it is laid over the repository's own."""

    files: dict[str, Path | bytes]
    card: Card
    notes: list[str]


@dataclass(frozen=True)
class CommitOptions:
    """The arguments of `push` that say how the files are committed."""

    private: bool | None
    token: Token = field(repr=False)
    create_pr: bool
    message: str | None
    description: str | None
    tags: Sequence[str]


def choose_files(adapter: Any, scratch: Path, base_model: str | None, include_facts: bool, token: Token) -> UploadFiles:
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
    return UploadFiles(files, Card(configs[""], weights, figures, include_facts), notes)


def send(chosen: UploadFiles, planned: Upload, options: CommitOptions, scratch: Path) -> Upload:
    """Carry out the `planned` upload in one commit. The repository's own card is downloaded into `scratch`."""
    revision, with_facts = planned.revision, chosen.card.with_report
    with _explained(planned.repo):
        hub = HfApi(token=options.token)
        found = _open(hub, planned.repo, options.private, revision, options.create_pr)
        present = _files(found)
        their_card = ""
        if CARD in present:
            path = hub.hf_hub_download(found.id, CARD, revision=found.sha, cache_dir=scratch / ".hub")
            their_card = Path(str(path)).read_text("utf-8", "replace")
        card = replace(chosen.card, repo=found.id, revision=revision, tags=options.tags).text(their_card)
        files = chosen.files | {CARD: card.encode()}
        operations: list[CommitOperation] = [CommitOperationAdd(name, content) for name, content in files.items()]
        notes = list(chosen.notes)
        if REPORT in present and not with_facts:
            operations.append(CommitOperationDelete(REPORT))
            notes.append(f"The {REPORT} of an earlier upload was removed. The repository's history still has it.")
        logger.warning(
            "Sending %s to the %s repository %s. Whoever can read it can get the facts from the weights%s.",
            ", ".join(files),
            "private" if found.private else "public",
            found.id,
            f", and their list from {REPORT}" if with_facts else "",
        )
        commit = hub.create_commit(
            found.id,
            operations,
            commit_message=options.message or "Upload a CaliNet adapter",
            commit_description=options.description,
            revision=revision,
            create_pr=options.create_pr,
        )
    url = commit.pr_url or commit.commit_url
    return replace(planned, repo=found.id, notes=notes, url=url, private=bool(found.private), commit=commit)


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
        raise damaged_weights(weights, error) from None
    ffns = {name.rpartition(".calinet_")[0] for name in names if ".calinet_" in name}
    if not ffns or any(f"{ffn}.calinet_{part}.weight" not in names for ffn in ffns for part in ("key", "value")):
        raise CaliNetError(f"{weights} lacks some of the slots' tensors. Copy or save the adapter again.")
    return weights


def _json(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()


def _open(hub: HfApi, repo: str, private: bool | None, revision: str | None, create_pr: bool) -> ModelInfo:
    """Create the repository and the branch if need be, and say what is there."""
    found = hub.model_info(hub.create_repo(repo, private=private is not False, exist_ok=True).repo_id)
    if private and not found.private:
        raise CaliNetError(
            f"{found.id} exists and is public, so nothing was sent. Make it private in its settings, or choose "
            "another name."
        )
    if "config.json" in _files(found):
        raise CaliNetError(f"{found.id} holds a whole model, which an adapter's files would spoil. Choose another.")
    if revision is None:
        return found
    if not create_pr and not revision.startswith("refs/pr/"):
        hub.create_branch(found.id, branch=revision, exist_ok=True)
    return hub.model_info(found.id, revision=revision)


def _files(found: ModelInfo) -> set[str]:
    return {file.rfilename for file in found.siblings or ()}


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except CaliNetError:
        raise
    except Exception as error:  # the client raises those of its HTTP library too, which differs between its releases
        remedy = "Check the connection, and push again."
        if refusal := refusal_in(error):
            remedy = "Push again when that is mended."
            if refusal.response.status_code in (401, 403):
                remedy = "Log in with `hf auth login`, or give a token that may write to it."
        raise CaliNetError(f"The upload to {repo} failed: {failure_of(error)}. {remedy}") from None
