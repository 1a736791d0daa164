"""The user's cache of what depends only on a model, or on a model and a relation. It never holds a fact."""

import hashlib
import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from platformdirs import user_cache_path
from safetensors import SafetensorError, safe_open

from calinet_peft.editing.serialization import load_nested, save_nested
from calinet_peft.runtime.processes import by_main, is_main

VARIABLE = "CALINET_CACHE"

logger = logging.getLogger(__name__)


@dataclass
class Cache:
    """One model's entries. One that is damaged, or was made by other code or settings, counts as missing.

    Args:
        model: The fingerprint of its weights, config and tokenizer.
        maker: That of this package and its settings.
    """

    model: str
    maker: str
    writable: bool = True

    def read(self, name: object, classes: Iterable[type]) -> Any:
        return by_main(lambda: load_nested(self._path(name), {"maker": self.maker}, classes))

    def has(self, name: object) -> bool:
        """Whether this process would find an entry, if it is not damaged. Nothing is loaded."""
        with suppress(OSError, SafetensorError), safe_open(self._path(name), "pt") as file:
            return (file.metadata() or {}).get("maker") == self.maker
        return False

    def write(self, name: object, value: Any, classes: Iterable[type]) -> None:
        """Whole or not at all, so that runs may share the folder. A run that cannot write goes on."""
        if not (self.writable and is_main()):
            return
        path = self._path(name)
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with TemporaryDirectory(dir=path.parent) as drafts:
                save_nested(draft := Path(drafts, path.name), value, {"maker": self.maker}, classes)
                draft.replace(path)
        except OSError as error:
            self.writable = False
            logger.warning(
                "Nothing can be cached in %s (%s). To speed up later runs, set %s.", path.parent, error, VARIABLE
            )

    def _path(self, name: object) -> Path:
        root = Path(os.environ.get(VARIABLE) or user_cache_path("calinet-peft")).expanduser()
        return root / self.model[:32] / f"{hashlib.sha256(repr(name).encode()).hexdigest()[:32]}.safetensors"
