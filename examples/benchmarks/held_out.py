"""Keep a benchmark's test wordings out of training, although the built-in library has some of them."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

from platformdirs import user_cache_path

from calinet_peft.editing.cache import VARIABLE
from calinet_peft.facts import phrasing
from calinet_peft.facts.library import built_in_relations
from calinet_peft.facts.readers.template_files import read_templates
from calinet_peft.facts.template import Prompt, parse_template
from calinet_peft.facts.wordings import Phrasebook, letters_of


class SeenTemplates(dict[str, list[str]]):
    """Templates by relation, as `calibrate` takes them, with none of the held-out patterns among them.

    They are the given ones, and the library's others for each built-in relation that has a held-out pattern.

    Attributes:
        held_out: The letters of those patterns, for `withholding`.
    """

    def __init__(
        self,
        given: Mapping[str, Sequence[str]],
        held_out: Iterable[str],
        usable: Callable[[Prompt], bool] = lambda _: True,
    ) -> None:
        self.held_out = frozenset(letters_of(parse_template(pattern)) for pattern in held_out)
        leaking = {
            relation.wikidata or relation.name: list(map(str, relation.templates))
            for relation in built_in_relations()
            if self.held_out & set(map(letters_of, relation.templates))
        }
        for name, patterns in {**leaking, **given}.items():
            if clean := [pattern for pattern in patterns if letters_of(parse_template(pattern)) not in self.held_out]:
                self[name] = clean
        book = Phrasebook(read_templates(self) if self else {}, usable)
        if leaks := self.held_out & {letters_of(t) for wordings in book.everyday() for t in wordings.taught}:
            raise SystemExit(f"Held-out patterns would reach training: {set(leaks)}. Try another seed.")


@contextmanager
def withholding(templates: object) -> Iterator[None]:
    """Under `SeenTemplates`, no wording that is drawn is a held-out pattern, or quotes one as a sentence to complete.

    That changes the model's background and gates, so they are cached in a folder for these patterns alone.
    """
    with ExitStack() as stack:
        if isinstance(templates, SeenTemplates) and (held_out := templates.held_out):
            reserved = phrasing.reserved() | held_out
            root = Path(os.environ.get(VARIABLE) or user_cache_path("calinet-peft"))
            folder = root / f"held-out-{hashlib.sha256(repr(sorted(held_out)).encode()).hexdigest()[:12]}"
            stack.enter_context(patch.dict(os.environ, {VARIABLE: str(folder)}))
            stack.enter_context(patch.object(phrasing, "reserved", lambda: reserved))
        yield
