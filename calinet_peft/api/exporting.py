"""`push`: upload an adapter to the Hub in one commit, with a card and without its list of facts."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo

from calinet_peft.errors import CaliNetError
from calinet_peft.export.uploading import pack
from calinet_peft.models.hub import Token, failure_of, refusal_in
from calinet_peft.report.upload import Upload
from calinet_peft.storage import CARD, REPORT, scratch
from calinet_peft.tuner.identity import is_repo_id

logger = logging.getLogger(__name__)


def push(
    adapter: Any,
    repo: str,
    *,
    private: bool | None = None,
    revision: str | None = None,
    token: Token = None,
    base_model: str | None = None,
    include_facts: bool = False,
    dry_run: bool = False,
    create_pr: bool = False,
    commit_message: str | None = None,
    commit_description: str | None = None,
    tags: Sequence[str] | None = None,
) -> Upload:
    """Upload an adapter's config, its weights and a new card. No other file of its folder and no local path is sent.

    The weights say the facts to anyone who can download them. The files are logged before they are sent.

    Args:
        adapter: An adapter's folder or Hub name, or its PeftModel.
        repo: Such as "your-name/t5-fixed". It is created if need be.
        private: A new repository is private unless this is False. True also refuses one that exists and is public.
        revision: The branch to commit to. It is created if need be.
        token: One that may write. By default HF_TOKEN, or that of `hf auth login`.
        base_model: The Hub name, perhaps with @revision, of a base model that was loaded from a folder.
        include_facts: Also send calibration.json, so that others can read the facts and add to them.
        dry_run: Only say what would be sent.
        create_pr, commit_message, commit_description, tags: As in transformers' `push_to_hub`.
    """
    if not is_repo_id(repo):
        raise CaliNetError(f"{repo!r} is not the name of a repository. Give one such as your-name/t5-fixed.")
    if isinstance(token, str) and not (token.isascii() and token.isprintable() and token.split() == [token]):
        raise CaliNetError("The token is empty, or has a space or an odd character in it. Copy it again.")
    with scratch() as folder:
        parcel = pack(adapter, folder, base_model, include_facts, token)
        upload = Upload(repo, revision, [*parcel.files, CARD], parcel.notes)
        if dry_run:
            return upload
        with _explained(repo):
            hub = HfApi(token=token)
            found = _open(hub, repo, private, revision, create_pr)
            present = _files(found)
            earlier = ""
            if CARD in present:
                path = hub.hf_hub_download(found.id, CARD, revision=found.sha, cache_dir=folder / ".hub")
                earlier = Path(str(path)).read_text("utf-8", "replace")
            card = replace(parcel.card, repo=found.id, revision=revision, tags=tags or ()).text(earlier)
            files = parcel.files | {CARD: card.encode()}
            operations: list[CommitOperation] = [CommitOperationAdd(name, content) for name, content in files.items()]
            notes = list(parcel.notes)
            if REPORT in present and not include_facts:
                operations.append(CommitOperationDelete(REPORT))
                notes.append(f"The {REPORT} of an earlier upload was removed. The repository's history still has it.")
            logger.warning(
                "Sending %s to the %s repository %s. Whoever can read it can get the facts from the weights%s.",
                ", ".join(files),
                "private" if found.private else "public",
                found.id,
                f", and their list from {REPORT}" if include_facts else "",
            )
            commit = hub.create_commit(
                found.id,
                operations,
                commit_message=commit_message or "Upload a CaliNet adapter",
                commit_description=commit_description,
                revision=revision,
                create_pr=create_pr,
            )
    url = commit.pr_url or commit.commit_url
    return replace(upload, repo=found.id, notes=notes, url=url, private=bool(found.private), commit=commit)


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
