"""Find the facts that a language model gets wrong, and correct them with a small PEFT adapter.

The names in `__all__` are public, as docs/public.md says, and submodules are private. Importing this package makes peft
know CaliNet adapters. It loads neither torch nor peft itself, so that commands which need no model start at once.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from calinet_peft import _plugin
from calinet_peft.errors import CaliNetError
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.readers.reading import read_facts

if TYPE_CHECKING:
    from calinet_peft.analysis.pruning.reset import IteratedReset
    from calinet_peft.api.calibrating import calibrate
    from calinet_peft.api.explaining import explain
    from calinet_peft.api.exporting import merge, push
    from calinet_peft.api.measuring import ask, assess, evaluate
    from calinet_peft.api.own_training import make_dataset
    from calinet_peft.api.probe_callback import ProbeCallback
    from calinet_peft.api.probing import probe
    from calinet_peft.api.pruning import prune, sweep_pruning
    from calinet_peft.api.testing import test
    from calinet_peft.api.writing import extract_facts, write_templates
    from calinet_peft.editing.paper.trainer_rows import Collator
    from calinet_peft.report.explanation import Explanation
    from calinet_peft.report.merged import Merge
    from calinet_peft.report.probing import Probing
    from calinet_peft.report.pruning import Pruning, PruningSweep
    from calinet_peft.report.results import Assessment, Calibration, Evaluation, Reply
    from calinet_peft.report.testing import TestRun
    from calinet_peft.report.upload import Upload
    from calinet_peft.tuner.config import CaliNetConfig
    from calinet_peft.writer.results import Extraction, WrittenTemplates

__all__ = [
    "Assessment",
    "CaliNetConfig",
    "CaliNetError",
    "Calibration",
    "Collator",
    "Evaluation",
    "Explanation",
    "Extraction",
    "Fact",
    "IteratedReset",
    "Merge",
    "ProbeCallback",
    "Probing",
    "Pruning",
    "PruningSweep",
    "Reply",
    "TestRun",
    "Upload",
    "WrittenTemplates",
    "ask",
    "assess",
    "calibrate",
    "evaluate",
    "explain",
    "extract_facts",
    "make_dataset",
    "merge",
    "probe",
    "prune",
    "push",
    "read_facts",
    "sweep_pruning",
    "test",
    "write_templates",
]
_HOMES = {  # of the names that are imported on first use
    "Assessment": "report.results",
    "CaliNetConfig": "tuner.config",
    "Calibration": "report.results",
    "Collator": "editing.paper.trainer_rows",
    "Evaluation": "report.results",
    "Explanation": "report.explanation",
    "Extraction": "writer.results",
    "IteratedReset": "analysis.pruning.reset",
    "Merge": "report.merged",
    "ProbeCallback": "api.probe_callback",
    "Probing": "report.probing",
    "Pruning": "report.pruning",
    "PruningSweep": "report.pruning",
    "Reply": "report.results",
    "TestRun": "report.testing",
    "Upload": "report.upload",
    "WrittenTemplates": "writer.results",
    "ask": "api.measuring",
    "assess": "api.measuring",
    "calibrate": "api.calibrating",
    "evaluate": "api.measuring",
    "explain": "api.explaining",
    "extract_facts": "api.writing",
    "make_dataset": "api.own_training",
    "merge": "api.exporting",
    "probe": "api.probing",
    "prune": "api.pruning",
    "push": "api.exporting",
    "sweep_pruning": "api.pruning",
    "test": "api.testing",
    "write_templates": "api.writing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


_plugin.install()
