"""Have a chat model write wordings for a table, or a table from a text."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

from calinet_peft.errors import CaliNetError
from calinet_peft.evaluation.replies import chats
from calinet_peft.facts.readers.inputs import Inputs
from calinet_peft.facts.readers.passages import read_sentences
from calinet_peft.facts.readers.reading import FactSource
from calinet_peft.facts.readers.template_files import TemplateSource
from calinet_peft.models.endpoints import connect
from calinet_peft.models.loading import load
from calinet_peft.runtime.progress import showing_progress
from calinet_peft.scoring import make_scorer
from calinet_peft.writer.asking import Writer
from calinet_peft.writer.extraction import extract
from calinet_peft.writer.results import Extraction, WrittenTemplates
from calinet_peft.writer.wordings import as_file_rows, lacking, write_wordings

logger = logging.getLogger(__name__)


def write_templates(
    writer: Any,
    facts: FactSource,
    *,
    templates: TemplateSource | None = None,
    language: str | None = None,
    endpoint: str | None = None,
    tokenizer: Any = None,
    device: str | None = None,
    dtype: str | None = None,
    progress: bool = True,
) -> WrittenTemplates:
    """Have a chat model write paraphrases, near misses and a reply for each relation that the library lacks.

    Args:
        writer: A chat model: its name, its folder, or the loaded model. With `endpoint`, the server's name for it.
        facts: As in `read_facts`. The writer sees one fact of each of those relations.
        templates: Your wordings, which the result keeps. A relation that has been written already is passed over.
        language: Such as "German". By default, that of each relation's name.
        endpoint: The address of an OpenAI-compatible server. Without it, nothing leaves this machine.

    The other arguments are those of `assess`.
    """
    inputs = Inputs.read(facts, templates)
    if not lacking(inputs.facts, inputs.templates):
        logger.warning("There is nothing to write: each row's relation is built in, written already, or empty.")
        return WrittenTemplates(as_file_rows(inputs.templates), [], [])
    with opened(writer, endpoint, tokenizer, device, dtype) as model, showing_progress(progress):
        return write_wordings(model, inputs.facts, inputs.templates, language)


def extract_facts(
    writer: Any,
    path: str | os.PathLike[str],
    *,
    endpoint: str | None = None,
    tokenizer: Any = None,
    device: str | None = None,
    dtype: str | None = None,
    progress: bool = True,
) -> Extraction:
    """Have a chat model turn a text or Markdown file into facts to review, each with its source sentence.

    A row whose answer is not in its sentence is dropped, and listed in the result. The arguments other than `path` are
    those of `write_templates`.
    """
    if not isinstance(path, str | os.PathLike):
        raise CaliNetError(f"`path` is a {type(path).__name__}. Give the writer first, and then the path of a file.")
    sentences = read_sentences(path)
    with opened(writer, endpoint, tokenizer, device, dtype) as model, showing_progress(progress):
        return extract(model, sentences)


@contextmanager
def opened(
    writer: Any, endpoint: str | None, tokenizer: Any, device: str | None, dtype: str | None
) -> Iterator[Writer]:
    """Load the writer, or connect to it. Its name has no folder or address, since it goes into the user's files."""
    if isinstance(writer, str) and writer.startswith(("http://", "https://")):
        raise CaliNetError(
            "The writer is an address. Give that as --endpoint, and the server's name for the model here."
        )
    if endpoint is not None:
        with connect(writer, endpoint, tokenizer=tokenizer, device=device, dtype=dtype) as server:
            yield Writer(_public(server.name), server)
        return
    loaded = load(writer, tokenizer, device, dtype)
    if not chats(scorer := make_scorer(loaded.base, loaded.tokenizer)):
        raise CaliNetError(f"{loaded.name} has no chat template, so it cannot be the writer. Give a chat model.")
    with loaded.at_rest():
        yield Writer(_public(loaded.name), scorer)


def _public(name: str) -> str:
    return PurePath(name).name if os.path.isabs(name) else name
