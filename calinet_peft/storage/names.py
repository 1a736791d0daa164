"""The names of stored files, and the version of stored results."""

import os

RESULT_VERSION = 1
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
REPORT = "calibration.json"
CARD = "README.md"
CONFIGS = (ADAPTER_CONFIG, "config.json")  # no loader opens a folder that has neither
HIDDEN = ".calinet-"  # begins the name of all that is not yet a result

PathLike = str | os.PathLike[str]
