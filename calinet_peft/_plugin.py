"""Join peft. This runs as soon as peft is imported, which may be in the middle of importing any module of ours."""

from importlib import import_module

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook


def join_peft() -> None:
    import_module("calinet_peft.tuner")
    register_module_module_registration_hook(_on_new_submodule)


def _on_new_submodule(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """peft lets a method choose its tuner but not the PeftModel around it. torch tells us when one takes our tuner."""
    if name == "base_model" and getattr(type(child), "prefix", None) == "calinet_":
        from calinet_peft.api.peft_models import adopt

        adopt(parent)
