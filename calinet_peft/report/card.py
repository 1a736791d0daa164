"""The README of a saved adapter. It holds figures and no facts."""

from pathlib import Path

from huggingface_hub import ModelCard, ModelCardData

from calinet_peft.report.results import Calibration
from calinet_peft.report.text import counted, percent


def write_card(result: Calibration, model_class: str, folder: Path) -> None:
    """Say what the adapter is, how well it works and how to load it."""
    header = ModelCardData(library_name="peft", tags=["calinet", "knowledge-editing"])
    if not Path(result.model_name).exists():
        header.base_model = result.model_name  # the Hub refuses a card that names a local folder here
    before = percent(result.before.exact_match if result.before else None)
    ModelCard(f"""---
{header.to_yaml()}
---

# CaliNet adapter

Made by calinet-peft from {counted(len(result.facts), "fact")}. On prompts that training did not see, right answers
went from {before} to {percent(result.after.exact_match)}. calibration.json has the full report, with the facts.

```python
import calinet_peft  # without this, peft stops with KeyError: 'CALINET'
from peft import PeftModel
from transformers import {model_class}

base = {model_class}.from_pretrained({result.model_name!r})
model = PeftModel.from_pretrained(base, "path/to/this/folder")
```
""").save(folder / "README.md")
