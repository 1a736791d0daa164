"""The functions that send an adapter elsewhere: `merge` into a plain model, and `push` to the Hub."""

import logging
from collections.abc import Sequence
from typing import Any

from calinet_peft.api.choices import Quantization, check_choice
from calinet_peft.errors import CaliNetError, counted
from calinet_peft.export.gguf_file import is_gguf
from calinet_peft.export.merging import QUANTISE_AFTER, MergeJob, merge_into_folder, merge_into_gguf
from calinet_peft.export.uploading import CommitOptions, choose_files, send
from calinet_peft.models.hub import Token
from calinet_peft.report.merged import Merge
from calinet_peft.report.upload import Upload
from calinet_peft.runtime.progress import showing_progress
from calinet_peft.runtime.quantisation import BYTES_PER_WEIGHT
from calinet_peft.storage import CARD, PathLike, scratch
from calinet_peft.tuner.identity import is_repo_id

logger = logging.getLogger(__name__)


def merge(
    adapter: Any,
    output: PathLike,
    *,
    quantize: str | None = None,
    overwrite: bool = False,
    tokenizer: Any = None,
    device: str | None = None,
    dtype: str | None = None,
    progress: bool = True,
) -> Merge:
    """Save an adapter and its base as one model that runs without this package: a folder, or a GGUF file.

    The saved model is loaded back, and compared with the adapter on the adapter's facts and on ordinary text. Only
    if they agree does it appear. A GGUF file is asked its facts in a llama-server on loopback, after quantising.

    Args:
        adapter: An adapter's folder or Hub name, or a PeftModel, whose active adapters are merged. It stays as it is.
        output: The folder to make, or a file that ends in .gguf, which gets a Modelfile for Ollama beside it.
        quantize: "q8_0", "q6_k", "q5_k_m" or "q4_k_m", for a GGUF file.
        overwrite: Write into `output` even if it has files, and replace an earlier merge there.
        dtype: "float32", "bfloat16" or "float16": that of the merged model, for a named adapter. By default, its
            checkpoint's. Without this or `quantize`, a merge that loses a fact to rounding is refused.

    The other arguments are those of `assess`.
    """
    if quantize is not None:
        check_choice("quantize", quantize, Quantization)
        if not is_gguf(output):
            raise CaliNetError(f"--quantize makes a GGUF file, and {output} names a folder. End its name with .gguf.")
    if dtype in BYTES_PER_WEIGHT:
        raise CaliNetError(f"Slots cannot be merged into weights in {dtype}. Leave out --dtype. {QUANTISE_AFTER}")
    job = MergeJob(adapter, tokenizer, device, dtype, quantize, output)
    with showing_progress(progress):
        result = merge_into_gguf(job, overwrite) if is_gguf(output) else merge_into_folder(job, overwrite)
    if result.lost:
        logger.warning("Rounding lost %s in the merge. The result lists them.", counted(len(result.lost), "fact"))
    return result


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
        chosen = choose_files(adapter, folder, base_model, include_facts, token)
        upload = Upload(repo, revision, [*chosen.files, CARD], chosen.notes)
        if dry_run:
            return upload
        options = CommitOptions(private, token, create_pr, commit_message, commit_description, tags or ())
        return send(chosen, upload, options, folder)
