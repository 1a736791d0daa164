"""What `merge` returns."""

import shlex
from dataclasses import dataclass
from typing import Any

from calinet_peft.errors import counted
from calinet_peft.report.base import Result
from calinet_peft.report.text import noted, paragraphs, printable, table


@dataclass(frozen=True)
class Merge(Result):
    """A merged model's folder or GGUF file, and how it compares with the adapter.

    Attributes:
        error: The largest difference in a logit, as a share of the largest logit at that position. In half
            precision, the worst tenth of the positions is left out.
        tolerance: The error past which this dtype's merge is refused.
        prompts: How many were compared.
        facts_said: How many of its facts the adapter says in their first wording. None if it lists none.
        lost: Those of them that the merged model does not say.
        gguf_type: Such as "bf16" or "q4_k_m". None for a folder, like the next.
        modelfile: The path of Ollama's Modelfile.
    """

    model_name: str
    folder: str
    base_parameters: int
    parameters: int
    error: float
    tolerance: float
    prompts: int
    facts_said: int | None
    lost: list[dict[str, str]]
    settings: dict[str, Any]
    notes: list[str]
    gguf_type: str | None = None
    modelfile: str | None = None

    def __str__(self) -> str:
        lines = [
            f"Merged {printable(self.model_name)} and its adapter into {printable(self.folder)}: "
            f"{self.parameters:,} parameters ({self.parameters / self.base_parameters - 1:+.1%}), "
            f"in {self.gguf_type or self.settings['dtype']}.",
            f"On {counted(self.prompts, 'prompt')}, its logits {'before conversion were' if self.gguf_type else 'are'} "
            f"within {self.error:.1e} of the adapter's (the limit is {self.tolerance:.0e}).",
        ]
        if self.facts_said is not None:
            kept = self.facts_said - len(self.lost)
            who = "In llama-server, it" if self.gguf_type else "It"
            lines.append(f"{who} says {kept:,} of the {counted(self.facts_said, 'fact')} that the adapter says.")
        if self.modelfile is not None:
            lines.append(f"For Ollama, run: ollama create NAME -f {printable(shlex.quote(self.modelfile))}")
        rows = [(fact["subject"], fact["relation"], fact["object"]) for fact in self.lost]
        lost = table(("Lost to rounding", "Relation", "Object"), rows) if rows else ""
        return paragraphs("\n".join(lines), lost, noted(self.notes))
