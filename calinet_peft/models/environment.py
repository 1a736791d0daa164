"""What every result records of the model that ran, and of the packages that ran it."""

from importlib.metadata import version
from typing import Any

from calinet_peft.models.loading import Loaded
from calinet_peft.runtime.quantisation import quantisation_of
from calinet_peft.scoring.server import Server


def adapter_of(loaded: Loaded) -> dict[str, str]:
    return {} if loaded.adapted is None else {"adapter": loaded.adapter_name or "in memory"}


def placing_of(loaded: Loaded) -> dict[str, str]:
    placing = {"device": loaded.base.device.type, "dtype": str(loaded.base.dtype).removeprefix("torch.")}
    return placing | ({"quantization": kind} if (kind := quantisation_of(loaded.base.config)) else {})


def versions() -> dict[str, str]:
    return {name: version(name) for name in ("calinet-peft", "peft", "transformers", "torch")}


def served_by(server: Server) -> dict[str, Any]:
    return {"endpoint": server.url, "versions": {name: version(name) for name in ("calinet-peft", "openai")}}


def environment_of(loaded: Loaded) -> dict[str, Any]:
    return {**placing_of(loaded), "versions": versions()}


def settings_of(loaded: Loaded, **options: Any) -> dict[str, Any]:
    """What it takes to repeat a run that had these options."""
    return {**adapter_of(loaded), **options, **environment_of(loaded)}
