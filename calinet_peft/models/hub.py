"""Find the files of a model or an adapter, in a folder or on the Hub. Only "no such file" means that one is absent."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, get_cached_repo_tree, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    HfHubHTTPError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
    RevisionResolutionError,
)

from calinet_peft.errors import CaliNetError
from calinet_peft.storage import CONFIGS, recover
from calinet_peft.tuner.identity import is_repo_id

Token = str | bool | None

# transformers goes on without these when the Hub fails to give them, and would then ask or decode in another way.
_MODEL_EXTRAS = ("generation_config.json",)
_TOKENIZER_EXTRAS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_VOCABULARIES = ("vocab.txt", "vocab.json", "merges.txt", "spiece.model", "tokenizer.model", "sentencepiece.bpe.model")


class NotFoundError(CaliNetError):
    """Nothing that the user may read has this name."""


@dataclass(frozen=True)
class Source:
    """A folder, or a repository at one commit, so that all the files read from it belong together.

    Attributes:
        commit: None for a folder.
        options: For the Hub's client: `token`, `cache_dir` and `local_files_only`.
    """

    name: str
    commit: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, name: str, revision: str | None = None, **options: Any) -> "Source":
        """A Hub name may end in @revision. While the Hub does not answer, the commit is the one last downloaded."""
        repo, named = at_revision(name)
        if os.path.isdir(name) or not is_repo_id(repo):
            if not any(os.path.isfile(Path(name, config)) for config in CONFIGS):
                recover(Path(name))
            return cls(name)
        revision = named or revision
        options["local_files_only"] = options.get("local_files_only") or constants.is_offline_mode()
        try:
            return cls(repo, HfApi().resolve_revision(repo, revision=revision, **options).resolved, options)
        except Exception as error:
            if not isinstance(error, RevisionNotFoundError):
                with suppress(RevisionResolutionError):
                    cache = options.get("cache_dir")
                    known = HfApi().resolve_revision(repo, revision=revision, cache_dir=cache, local_files_only=True)
                    return cls(repo, known.resolved, options)
            if options["local_files_only"]:
                raise no_model(name, "Offline mode is on, and it has not been downloaded.") from None
            if isinstance(error, RepositoryNotFoundError | RevisionNotFoundError):
                raise no_model(name, str(error).strip().partition("\n")[0]) from None
            raise CaliNetError(f"{name} could not be looked up: {failure_of(error)}. {_remedy(error)}") from None

    def file(self, filename: str) -> Path | None:
        """The path of a file, which is downloaded if need be. None if it is known not to exist."""
        if self.commit is None:
            return path if os.path.isfile(path := Path(self.name, filename)) else None
        where: dict[str, Any] = {"revision": self.commit, "cache_dir": self.options.get("cache_dir")}
        if (cached := try_to_load_from_cache(self.name, filename, **where)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        with suppress(CachedRepoTreeNotFoundError):
            if filename not in {file.path for file in get_cached_repo_tree(self.name, **where)}:
                return None
        try:
            return Path(hf_hub_download(self.name, filename, revision=self.commit, **self.options))
        except RemoteEntryNotFoundError:
            return None
        except Exception as error:  # the client raises those of its HTTP library too, which differs between releases
            if self._lists_no(filename):  # a mirror may word its answer in another way
                return None
            reason = f"{failure_of(error)}. {_remedy(error)}"
            if self.options["local_files_only"]:
                reason = "offline mode is on, and it has not been downloaded. Run this once online."
            raise CaliNetError(f"{filename} could not be fetched from {self.name}: {reason}") from None

    def optional_file(self, filename: str) -> Path | None:
        """As `file`, but in offline mode the user has said that what was downloaded is all there is."""
        try:
            return self.file(filename)
        except CaliNetError:
            if self.options["local_files_only"]:
                return None
            raise

    def names(self) -> list[str]:
        """The paths of the files, down to one folder deep. In offline mode, those that are known."""
        folder = Path(self.name)
        if self.commit is not None:
            with suppress(CachedRepoTreeNotFoundError):
                tree = get_cached_repo_tree(self.name, revision=self.commit, cache_dir=self.options.get("cache_dir"))
                return sorted(file.path for file in tree if file.path.count("/") < 2)
            if not self.options["local_files_only"]:
                try:
                    listed = HfApi(token=self.options.get("token")).list_repo_files(self.name, revision=self.commit)
                except Exception as error:
                    reason = f"{failure_of(error)}. {_remedy(error)}"
                    raise CaliNetError(f"The files of {self.name} could not be listed: {reason}") from None
                return sorted(name for name in listed if name.count("/") < 2)
            if (config := self.optional_file("config.json")) is None:
                return []
            folder = config.parent
        files = (file for depth in ("*", "*/*") for file in folder.glob(depth) if file.is_file())
        return sorted(file.relative_to(folder).as_posix() for file in files)

    def for_model(self) -> dict[str, Any]:
        """The arguments with which transformers loads a model from here, and from nowhere else.

        Asked for safetensors at a "main" that has none, transformers has a third party's service convert the weights,
        and loads them from a pull request. Given a commit, it does neither. On a GPU, it would also fetch compiled
        kernels from the Hub and run them, and anywhere it would fetch those that the checkpoint's config names.
        """
        if self.file("config.json") is None:
            raise no_model(self.name, "It has no config.json." if self.commit or os.path.isdir(self.name) else "")
        no_kernels = {"use_kernels": False, "attn_implementation": None, "experts_implementation": None}
        return self._arguments(_MODEL_EXTRAS) | {"use_safetensors": True} | no_kernels

    def for_tokenizer(self) -> dict[str, Any]:
        """The same for a tokenizer."""
        return self._arguments(_TOKENIZER_EXTRAS + (() if self.optional_file("tokenizer.json") else _VOCABULARIES))

    def _arguments(self, extras: tuple[str, ...]) -> dict[str, Any]:
        for filename in extras:
            self.optional_file(filename)
        return {"pretrained_model_name_or_path": self.name, "revision": self.commit, "trust_remote_code": False}

    def _lists_no(self, filename: str) -> bool:
        with suppress(Exception):
            if not self.options["local_files_only"]:
                hub = HfApi(token=self.options.get("token"))
                return filename not in hub.list_repo_files(self.name, revision=self.commit)
        return False


def at_revision(name: str) -> tuple[str, str | None]:
    """Split "owner/model@revision". A folder may have an @ in its name."""
    repo, _, revision = name.partition("@")
    return (repo, revision) if revision and is_repo_id(repo) and not os.path.exists(name) else (name, None)


def no_model(name: str, cause: str) -> NotFoundError:
    return NotFoundError(
        f"No model could be loaded from {name!r}. Give a folder with a config.json, or a Hub name such as "
        f"google-t5/t5-small; a private one needs `hf auth login` or HF_TOKEN.{f' ({cause})' if cause else ''}"
    )


def refusal_in(error: BaseException | None) -> HfHubHTTPError | None:
    """The Hub's own answer, if that is what caused an error."""
    while error is not None and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    return error


def failure_of(error: BaseException) -> str:
    """Why a request failed. The text of a refusal is not used, since it has the address, which may be signed."""
    if refusal := refusal_in(error):
        message = refusal.server_message or refusal.response.reason_phrase
        return f"the Hub answered {refusal.response.status_code}, {message}".rstrip(".")
    while error.__cause__ is not None and str(error.__cause__):
        error = error.__cause__
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


def _remedy(error: Exception) -> str:
    refusal = refusal_in(error)
    if refusal is not None and refusal.response.status_code in (401, 403):
        return "Log in with `hf auth login` or HF_TOKEN, as a user who may read it."
    return "Try again when the Hub can be reached, or set HF_HUB_OFFLINE=1 to use only what has been downloaded."
