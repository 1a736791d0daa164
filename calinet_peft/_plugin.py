"""Every change that this package makes to another library, each with its reason.

peft has no interface for plugins, and tells one method nothing of another. So importing this package:

1. waits for peft to be imported (`install`),
2. enters CaliNet in peft's tables (`register`),
3. wraps transformers' `load_adapter` (`_guard_load_adapter`),
4. wraps three methods of peft's `BaseTuner` (`_guard_other_methods`), and
5. gives a PeftModel that has slots a subclass of its class (`_adopt`).

None of these changes what happens to a model without slots. Each function imports what it needs, so that importing
this module loads neither torch nor peft.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType


def install() -> None:
    """Join peft now if it is loaded, and otherwise right after it loads.

    peft finds no method through an entry point, so `import calinet_peft` must be enough to load an adapter. To import
    peft here instead would cost every command seconds, including those that need no model.
    """
    if "peft" in sys.modules:
        _join_peft()
    else:
        sys.meta_path.insert(0, _Watcher("peft", _join_peft))


def _join_peft() -> None:
    from torch.nn.modules.module import register_module_module_registration_hook

    register()
    _guard_load_adapter()
    _guard_other_methods()
    register_module_module_registration_hook(_adopt)


def register() -> None:
    """Let `get_peft_model`, `PeftModel.from_pretrained` and the rest find the tuner.

    `peft.utils.register_peft_method` accepts only the names in peft's own `PeftType`, so we fill the tables directly.
    """
    import peft

    from calinet_peft.tuner.config import CaliNetConfig, CaliNetType
    from calinet_peft.tuner.stored import CheckedCaliNetModel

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


def _guard_load_adapter() -> None:
    """transformers loads an adapter without any hook of peft's, and only logs a tensor that is missing.

    A damaged adapter would then run with untrained slots, and give the base model's wrong answers.
    """
    from transformers.integrations import PeftAdapterMixin

    from calinet_peft.tuner.stored import checking_tensors

    PeftAdapterMixin.load_adapter = checking_tensors(PeftAdapterMixin.load_adapter)


def _guard_other_methods() -> None:
    """Slots wrap a module, so another method, such as LoRA, no longer finds what is inside it under its old name.

    The wrappers refuse an adapter that would miss an FFN, and let one that came before the slots save and load.
    """
    from peft.tuners.tuners_utils import BaseTuner

    from calinet_peft.tuner.other_methods import checking_targets, loading_past_slots, saving_past_slots

    BaseTuner.inject_adapter = checking_targets(BaseTuner.inject_adapter)
    BaseTuner._get_adapter_state_dict = classmethod(saving_past_slots(BaseTuner._get_adapter_state_dict.__func__))
    remap = BaseTuner._remap_adapter_state_dict_for_load.__func__
    BaseTuner._remap_adapter_state_dict_for_load = classmethod(loading_past_slots(remap))


def _adopt(parent: object, name: str, child: object) -> None:
    """peft lets a method choose its tuner, but not the PeftModel around it, which is what saves and uploads.

    Ours saves the list of facts beside the weights, and keeps that list out of uploads. torch calls this whenever a
    module takes a child. Only a language model has facts, so the models of other tasks keep peft's class.
    """
    if name == "base_model" and getattr(type(child), "prefix", None) == "calinet_":
        from calinet_peft.api.peft_models import SUBCLASSES

        if subclass := SUBCLASSES.get(type(parent)):
            parent.__class__ = subclass


class _Watcher(MetaPathFinder):
    """Calls back after a module has been imported. It stays installed, since libraries look peft up long before."""

    def __init__(self, name: str, callback: Callable[[], object]) -> None:
        self.name = name
        self.callback = callback

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later_finders)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_then_call(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # a loader may serve other modules too
                self.callback()

        spec.loader.exec_module = execute_then_call  # type: ignore[method-assign]
        return spec
