"""The files of a dataset on the Hub.

They go through the same readers as files on disk: `datasets` would turn a CSV's NA into None, and its 007 into 7.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.readers.folders import Entry, choose_files, is_table
from calinet_peft.facts.readers.text import File, check_size, read_file

_ADDRESS = re.compile(r"(hf|https?):/+")  # a Path folds the two slashes into one
_FORM = "hf://datasets/OWNER/NAME"


def is_address(location: str) -> bool:
    return _ADDRESS.match(location) is not None


def read_dataset(
    address: str, split: str | None, choose: Callable[[Iterator[Entry]], list[Entry]] | None = None
) -> Iterator[File]:
    """Yield the tables of a dataset, of a folder in it, or the one file that the address names.

    `choose` picks a folder's files, where they are not tables of facts.
    """
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError, HfUriError, RepositoryNotFoundError, RevisionNotFoundError
    from huggingface_hub.utils import httpx

    address = _ADDRESS.sub(r"\1://", address, count=1).rstrip("/")
    api = hub.HfApi()
    try:
        uri = hub.parse_hf_uri(address, api.endpoint)
    except HfUriError:
        uri = None
    if uri is None or uri.type != "dataset":
        raise CaliNetError(f"{address} is not a dataset on the Hub. Write {_FORM}, or download the file.")
    path = PurePosixPath(uri.path_in_repo)
    folder = path.parent if is_table(path.name) else path
    try:
        inside = str(folder) if folder.parts else None
        tree = api.list_repo_tree(uri.id, inside, recursive=folder == path, revision=uri.revision, repo_type="dataset")
        files = (item for item in tree if isinstance(item, hub.RepoFile))
        entries = (Entry(PurePosixPath(file.path).relative_to(folder), file.size) for file in files)
        if folder != path:
            chosen = _one_file(address, entries, path, split)
        else:
            chosen = choose(entries) if choose else choose_files(address, entries, split)
        for entry in chosen:
            saved = api.hf_hub_download(uri.id, str(folder / entry.path), revision=uri.revision, repo_type="dataset")
            yield read_file(saved, str(entry.path))
    except RepositoryNotFoundError:
        raise CaliNetError(
            f"The dataset {uri.id} was not found, or is not open to you. Check its name, or run `hf auth login`."
        ) from None
    except (RevisionNotFoundError, EntryNotFoundError, httpx.HTTPError, OSError) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise CaliNetError(
            f"Cannot fetch {address} ({cause}). Check the address and the connection, or give a downloaded copy."
        ) from None


def _one_file(address: str, entries: Iterator[Entry], path: PurePosixPath, split: str | None) -> list[Entry]:
    if split is not None:
        raise CaliNetError(f"{address} is one file, and has no splits. Leave out --split.")
    for entry in entries:
        if str(entry.path) == path.name:
            check_size(entry.size, address)
            return [entry]
    raise CaliNetError(f"There is no file {address}. Check the address.")
