"""The tuner: puts slots into a model, merges them and takes them out, for peft."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from peft.tuners.tuners_utils import BaseTuner
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn

from calinet_peft.errors import CaliNetError
from calinet_peft.tuner.attaching import attach, wrappers_in
from calinet_peft.tuner.config import CaliNetConfig
from calinet_peft.tuner.exactness import PLAIN_DTYPES, check_unshared, check_weights, check_wiring
from calinet_peft.tuner.ffn import FFN, choose_ffns, count_slots, find_ffns
from calinet_peft.tuner.layer import CaliNetLayer
from calinet_peft.tuner.widths import plan_widening


def name_taken(name: str) -> CaliNetError:
    return CaliNetError(
        f"The model has an adapter of another method called {name!r}, and the two would be trained and saved as one. "
        "Give this one another `adapter_name`."
    )


class CaliNetModel(BaseTuner):
    """Made by `get_peft_model` and `PeftModel.from_pretrained`; not meant to be built directly."""

    prefix = "calinet_"
    tuner_layer_cls = CaliNetLayer
    target_module_mapping: ClassVar[dict[str, list[str]]] = {}

    def __init__(self, model: nn.Module, peft_config: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        configs = getattr(model, "peft_config", {})
        before = dict(configs)
        if adapter_name in configs and not isinstance(configs[adapter_name], CaliNetConfig):
            raise name_taken(adapter_name)
        try:
            super().__init__(model, peft_config, adapter_name, *args, **kwargs)
        except Exception:
            configs.clear()  # peft enters the config before it tries it
            configs.update(before)
            raise

    def _prepare_adapter_config(self, peft_config: CaliNetConfig, model_config: dict) -> CaliNetConfig:
        return peft_config  # left as the user wrote it, so that one config serves several models

    def _prepare_model(self, peft_config: CaliNetConfig, model: nn.Module) -> None:
        try:
            self._chosen: dict[str, FFN] = {ffn.name: ffn for ffn in choose_ffns(model, peft_config)}
        except CaliNetError as error:
            if not getattr(model, "is_quantized", False):
                raise
            raise CaliNetError(f"{error} Quantisation may hide this model's FFNs: load it unquantised.") from None
        self._slots = count_slots(list(self._chosen.values()), peft_config)

    def _check_target_module_exists(self, peft_config: CaliNetConfig, key: str) -> bool:
        return key in self._chosen

    def _create_and_replace(
        self,
        peft_config: CaliNetConfig,
        adapter_name: str,
        target: nn.Module,
        target_name: str,
        parent: nn.Module,
        current_key: str,
        **kwargs: Any,
    ) -> None:
        ffn = self._chosen[current_key]
        if not isinstance(target, CaliNetLayer):
            target = attach(ffn, parent, target_name)
        target.update_layer(adapter_name, peft_config, ffn, self._slots[current_key])

    def _cast_adapter_dtype(self, adapter_name: str, autocast_adapter_dtype: bool = True) -> None:
        super()._cast_adapter_dtype(adapter_name, autocast_adapter_dtype)
        for layer in [] if autocast_adapter_dtype else self._layers():
            dtype = layer.ffn.up.weight.dtype
            for modules in (layer.calinet_key, layer.calinet_gate, layer.calinet_value):
                if adapter_name in modules and dtype in PLAIN_DTYPES:
                    modules[adapter_name].to(dtype)

    @contextmanager
    def _enable_peft_forward_hooks(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        if kwargs.get("adapter_names") is not None:  # peft would drop it without a word
            raise CaliNetError("A batch cannot mix CaliNet adapters. Split it, and call `set_adapter` for each part.")
        yield

    def merge_adapter(self, adapter_names: list[str] | None = None, safe_merge: bool = False) -> None:
        """Make the named or the active adapters' slots neurons of their FFNs, until `unmerge_adapter`.

        Every merge is checked, whatever `safe_merge` says, and one that is refused changes nothing.
        """
        with self._merging(adapter_names):
            pass

    def unmerge_adapter(self) -> None:
        """Give the FFNs their own weights back, bit for bit."""
        for layer in self._layers():
            layer.unmerge()

    def merge_and_unload(
        self, progressbar: bool = False, safe_merge: bool = False, adapter_names: list[str] | None = None
    ) -> nn.Module:
        """Merge for good, and return a plain transformers model whose config has the FFNs' new width."""
        with self._merging(adapter_names):
            with_slots = {layer.ffn.name: layer.ffn for layer in self._layers()}
            ffns = {ffn.name: ffn for ffn in find_ffns(self.model)} | with_slots
            widening = plan_widening(self.model, list(ffns.values()))
            self._check([ffn for ffn, _ in widening.neurons])
            retrained = any(self.peft_config[name].modules_to_save for name in self._own_adapters())
            self._detach(merge=True, adapter_names=adapter_names)
        widening.pad()
        widening.describe(self.model)
        if retrained and not hasattr(self.model, "peft_config"):
            self._unload_and_optionally_merge()  # only its last step is left: untying an output head that was trained
        return self.model

    def unload(self) -> nn.Module:
        """Return the base model. Adapters of other methods stay in it."""
        if any(layer.merged_adapters for layer in self._layers()):
            warnings.warn("`unload` takes merged slots out too. To keep them, use `merge_and_unload`.", stacklevel=2)
            self.unmerge_adapter()
        self._detach(merge=False)
        return self.model

    def _layers(self) -> list[CaliNetLayer]:
        return [module for module in self.model.modules() if isinstance(module, CaliNetLayer)]

    def _own_adapters(self) -> list[str]:
        return [name for name, config in self.peft_config.items() if isinstance(config, CaliNetConfig)]

    @contextmanager
    def _merging(self, adapter_names: list[str] | None) -> Iterator[None]:
        """Merge, and undo it if a check or the block fails."""
        known = self._own_adapters()
        if isinstance(adapter_names, str) or not set(adapter_names or ()) <= set(known):
            raise CaliNetError(f"`adapter_names` is {adapter_names!r}. Give a list of names from {known}.")
        before = {layer: layer.merged_adapters for layer in self._layers()}
        try:
            for layer in before:
                layer.merge(adapter_names=adapter_names)
            self._check([layer.ffn for layer in before if layer.merged_adapters])
            yield
        except BaseException:
            for layer, names in before.items():
                layer.set_merged(names)
            raise

    def _check(self, ffns: list[FFN]) -> None:
        for ffn in ffns:
            check_weights(ffn)
        check_unshared(self.model, ffns)
        check_wiring(self.model, ffns)

    def _detach(self, merge: bool, adapter_names: list[str] | None = None) -> None:
        """peft's own way would also strip the layers of other methods."""
        own = self._own_adapters()
        others = self.peft_config.keys() - own
        plain, wrappers = {}, wrappers_in(self.model)
        for name, module in self.model.named_modules():
            if isinstance(module, AuxiliaryTrainingWrapper):
                if not others & module._get_available_adapters():
                    plain[name] = module.unload_and_optionally_merge_module(merge, True, adapter_names)
            elif name in wrappers:
                plain[name] = module.base_layer
        for name, module in reversed(plain.items()):
            self.model.set_submodule(name, module)
        if others:
            for name in own:
                del self.peft_config[name]
        elif hasattr(self.model, "peft_config"):
            del self.model.peft_config
            self.model._hf_peft_config_loaded = False
