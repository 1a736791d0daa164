"""Load a model by Hub name, from a folder, or as an adapter on its base."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from peft import PeftModel
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto import modeling_auto
from transformers.utils import cached_file

from calinet_peft.errors import CaliNetError
from calinet_peft.hardware import choose_device, choose_dtype
from calinet_peft.storage import ADAPTER_CONFIG, ADAPTER_WEIGHTS

_KINDS = {
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForMaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
}
_LOAD_ERRORS = (OSError, ValueError, RuntimeError, SafetensorError)
_IN_PYTHON = "If you trust it, load it yourself in Python and pass the model and its tokenizer."


@dataclass(frozen=True)
class Loaded:
    """A transformers model, its tokenizer, and the PeftModel around it if it carries an adapter."""

    base: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    adapted: PeftModel | None = None
    adapter_name: str | None = None  # the folder or Hub name that the adapter was loaded from

    def __post_init__(self) -> None:
        if self.adapted is not None and self.adapted.active_peft_config.is_prompt_learning:
            raise CaliNetError(
                "Prompt and prefix adapters cannot be measured. Give the base model, or another adapter."
            )

    @property
    def name(self) -> str:
        return self.base.name_or_path or type(self.base).__name__

    @contextmanager
    def at_rest(self) -> Iterator[None]:
        """No dropout and no gradients for the length of the block. Afterwards the model is as its owner had it."""
        training = [module for module in self.base.modules() if module.training]
        trainable = {parameter: parameter.requires_grad for parameter in self.base.parameters()}
        self.base.eval().requires_grad_(False)
        try:
            yield
        finally:
            for module in training:
                module.training = True
            for parameter, was_trainable in trainable.items():
                parameter.requires_grad = was_trainable


def load(model: Any, tokenizer: Any = None, device: str | None = None, dtype: str | None = None) -> Loaded:
    """Load a name or a path. A model that is loaded already is taken as it is, where it is."""
    if isinstance(model, str | os.PathLike):
        name = os.path.expanduser(model)  # an adapter records a folder in full, so that it loads from anywhere
        return _load_named(os.path.abspath(name) if os.path.isdir(name) else name, tokenizer, device, dtype)
    if not isinstance(model, PreTrainedModel | PeftModel):
        raise CaliNetError(f"The model is a {type(model).__name__}. Give a Hub name, a folder or a transformers model.")
    if device is not None or dtype is not None:
        raise CaliNetError("`device` and `dtype` say how to load a model, and this one is loaded. Use `model.to(...)`.")
    adapted = model if isinstance(model, PeftModel) else None
    base = model if adapted is None else adapted.get_base_model()
    return Loaded(base, _tokenizer(tokenizer or base.name_or_path, base), adapted)


def _load_named(name: str, tokenizer: Any, device: str | None, dtype: str | None) -> Loaded:
    place = choose_device(device)
    weights_dtype = choose_dtype(place, dtype)
    adapter = _adapter_config(name)
    base_name = name if adapter is None else adapter.get("base_model_name_or_path")
    if not base_name:
        raise CaliNetError(f"The adapter {name} does not name its base model. Attach it in Python, with PeftModel.")
    try:
        base = _language_model(base_name, weights_dtype, revision=(adapter or {}).get("revision")).to(place)
    except CaliNetError as error:
        if adapter is None:
            raise
        raise CaliNetError(f"The base model of the adapter {name} did not load. {error}") from None
    adapted = None if adapter is None else _attach(base, name)
    return Loaded(base, _tokenizer(tokenizer or base_name, base), adapted, None if adapter is None else name)


def _adapter_config(name: str) -> dict[str, Any] | None:
    if Path(name).is_file():
        raise CaliNetError(f"The model {name} is a file. Give a Hub name or a folder, and put it before the facts.")
    if (path := file_of(name, ADAPTER_CONFIG)) is None:
        return None
    try:
        return dict(json.loads(Path(path).read_text("utf-8")))
    except (ValueError, TypeError) as error:
        raise CaliNetError(f"{path} is damaged ({error}). Copy the adapter again.") from None


def file_of(name: str, filename: str) -> str | None:
    """The path of a model's or an adapter's file, if it has one."""
    try:
        return cached_file(name, filename)
    except (OSError, ValueError):
        return None


def _language_model(name: str, dtype: Any, revision: str | None) -> PreTrainedModel:
    try:
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    except _LOAD_ERRORS as error:
        if "trust_remote_code" in str(error):
            raise CaliNetError(f"The model {name} needs to run code of its own. {_IN_PYTHON}") from None
        raise CaliNetError(
            f"No model could be loaded from {name!r}. Give a folder with a config.json, or a Hub name such as "
            f"google-t5/t5-small; a private one needs `hf auth login`. ({_first_line(error)})"
        ) from None

    kinds = [kind for kind, classes in _KINDS.items() if config.model_type in classes]
    if not kinds:
        raise CaliNetError(f"{name} is a {config.model_type} model, which has no language-model head. Choose another.")
    saved_as = [kind for kind in kinds if _KINDS[kind][config.model_type] in (config.architectures or ())]
    try:
        model, report = getattr(transformers, (saved_as or kinds)[0]).from_pretrained(
            name,
            revision=revision,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except _LOAD_ERRORS as error:
        raise CaliNetError(
            f"The weights of {name} did not load: {_first_line(error)} They must be whole and in safetensors, since "
            f"a pickled checkpoint can run code. {_IN_PYTHON}"
        ) from None
    if missing := sorted(report["missing_keys"]):
        raise CaliNetError(
            f"{name} has no language-model head, or is incomplete: {len(missing)} tensors are missing, such as "
            f"{missing[0]}, so its answers would be random. Choose a checkpoint saved with its language-model head."
        )
    return model


def _attach(base: PreTrainedModel, name: str) -> PeftModel:
    if file_of(name, ADAPTER_WEIGHTS) is None:
        raise CaliNetError(f"The adapter {name} has no {ADAPTER_WEIGHTS}. Copy or save it again.")
    try:
        return PeftModel.from_pretrained(base, name, torch_device=str(base.device), strict_adapter_check="error")
    except CaliNetError:
        raise
    except (*_LOAD_ERRORS, KeyError) as error:
        raise CaliNetError(f"The adapter {name} did not load: {_first_line(error)} Copy or save it again.") from None


def _tokenizer(source: Any, model: PreTrainedModel) -> PreTrainedTokenizerBase:
    tokenizer = source
    if isinstance(source, str | os.PathLike):
        try:
            tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        except (*_LOAD_ERRORS, ImportError, TypeError):
            tokenizer = None
        # Given a config and no vocabulary, transformers builds a tokenizer of special tokens alone.
        if tokenizer is None or len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise CaliNetError(
                f"No tokenizer was found for {source or type(model).__name__}. Save one in the model's folder, "
                "or pass `tokenizer` in Python."
            )
    return tokenizer


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
