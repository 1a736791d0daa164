"""Enter CaliNet in peft's tables.

`peft.utils.register_peft_method` accepts only names in peft's own `PeftType`, so we fill the tables directly.
"""

import peft
from transformers.integrations import PeftAdapterMixin

from calinet_peft.tuner.config import CaliNetConfig, CaliNetType
from calinet_peft.tuner.other_methods import watch_other_methods
from calinet_peft.tuner.stored import CheckedCaliNetModel, checking_tensors


def register() -> None:
    """Let `get_peft_model`, `PeftModel.from_pretrained` and the rest find the tuner."""
    entries = {
        "PEFT_TYPE_TO_CONFIG_MAPPING": CaliNetConfig,
        "PEFT_TYPE_TO_TUNER_MAPPING": CheckedCaliNetModel,
        "PEFT_TYPE_TO_PREFIX_MAPPING": CheckedCaliNetModel.prefix,
    }
    for name, entry in entries.items():
        table = getattr(peft.mapping, name, None)
        if not isinstance(table, dict):
            raise ImportError(
                f"calinet-peft cannot register with peft {peft.__version__}, which has no peft.mapping.{name}. "
                "Run `pip check`, and install the peft version that it names."
            )
        table[CaliNetType.CALINET] = entry
    PeftAdapterMixin.load_adapter = checking_tensors(PeftAdapterMixin.load_adapter)
    watch_other_methods()
