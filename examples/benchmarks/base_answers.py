"""Remember what a base model answered, so that it is never asked twice."""

import json
import re
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path
from tempfile import NamedTemporaryFile

from calinet_peft.facts.template import Prompt
from calinet_peft.scoring.answer import Answer
from calinet_peft.scoring.base import Scorer


def cache_file(folder: Path, scorer: Scorer, seed: int) -> Path:
    """Where the answers of this model to this seed's prompts are kept."""
    if not (name := scorer.model.name_or_path):
        raise SystemExit("A model with no name cannot share a cache. Load it from a folder, or leave the cache out.")
    return folder / (re.sub(r"[^\w.-]", "--", name) + f"-{scorer.model.dtype}-seed{seed}.json")


class BaseAnswers:
    """One unedited model's answers by prompt, in memory and optionally in a JSON file."""

    def __init__(self, file: Path | None = None) -> None:
        self.file = file
        stored = json.loads(file.read_text("utf-8")) if file and file.exists() else {}
        self.answers = {prompt: Answer(*fields) for prompt, fields in stored.items()}

    def ask(self, scorer: Scorer, prompts: Sequence[Prompt], max_tokens: int) -> list[Answer]:
        """As `scorer.answer`, but only new prompts reach the model."""
        if new := [prompt for prompt in prompts if str(prompt) not in self.answers]:
            self.answers.update(zip(map(str, new), scorer.answer(new, max_tokens), strict=True))
            if self.file:
                self._save(self.file)
        return [self.answers[str(prompt)] for prompt in prompts]

    def _save(self, file: Path) -> None:
        """Replace the file whole, since a run may be stopped, or share it with another."""
        file.parent.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile("w", encoding="utf-8", dir=file.parent, delete=False) as staged:
            json.dump({prompt: astuple(answer) for prompt, answer in self.answers.items()}, staged)
        Path(staged.name).replace(file)
