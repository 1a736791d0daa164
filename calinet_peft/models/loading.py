"""Load a model by Hub name, from a folder, or as an adapter on its base."""

import atexit
import copy
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from peft import PeftModel
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.integrations import is_fsdp_enabled
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D
from transformers.utils import is_sentencepiece_available

from calinet_peft.errors import CaliNetError
from calinet_peft.models.hub import NotFoundError, Source, no_model
from calinet_peft.runtime.hardware import AS_STORED, choose_device, choose_dtype, evaluating
from calinet_peft.runtime.memory import SMALLER, check_room, in_bytes, is_exhaustion
from calinet_peft.runtime.quantisation import (
    BYTES_PER_WEIGHT,
    check_installed,
    is_quantised_layer,
    quantisation_config,
    quantisation_of,
    stop_repacking,
)
from calinet_peft.scoring.discriminator import is_discriminator, saved_as_discriminator
from calinet_peft.storage import ADAPTER_CONFIG, ADAPTER_WEIGHTS, scratch
from calinet_peft.tuner.config import CaliNetType
from calinet_peft.tuner.identity import commit_of
from calinet_peft.tuner.stored import check_attached, restore

T = TypeVar("T")

_KINDS = {
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForMaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
}
_MULTIMODAL = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
_LOAD_ERRORS = (OSError, ValueError, RuntimeError, SafetensorError)
_IN_PYTHON = "If you trust it, load it yourself in Python and pass the model and its tokenizer."


@dataclass(frozen=True)
class Loaded:
    """A transformers model, its tokenizer, and the PeftModel around it if it carries an adapter."""

    base: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    adapted: PeftModel | None = None
    adapter_name: str | None = None  # the folder or Hub name that the adapter was loaded from
    adapter_source: Source | None = None  # its repository, at the commit that was loaded, if it is on the Hub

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
        trainable = {parameter: parameter.requires_grad for parameter in self.base.parameters()}
        self.base.requires_grad_(False)
        try:
            with evaluating(self.base):
                yield
        finally:
            for parameter, was_trainable in trainable.items():
                parameter.requires_grad = was_trainable

    def without_adapter(self) -> AbstractContextManager[None]:
        """Switch the adapter off for the length of the block, if there is one."""
        return nullcontext() if self.adapted is None else self.adapted.disable_adapter()

    def without_and_with(self, measure: Callable[[], T]) -> tuple[T | None, T]:
        """A measurement without the adapter (None if there is no adapter), and with it."""
        if self.adapted is None:
            return None, measure()
        with self.without_adapter():
            without = measure()
        return without, measure()


@dataclass(frozen=True)
class _Placing:
    """Where a named model goes, and in what precision. One that is `spread` goes wherever there is room."""

    device: torch.device
    spread: bool
    dtype: torch.dtype | str
    quantisation: str | None
    check_memory: bool

    @classmethod
    def of(cls, device: str | None, dtype: str | None, check_memory: bool) -> "_Placing":
        place = choose_device(None if device == "auto" else device)
        if quantisation := dtype if dtype in BYTES_PER_WEIGHT else None:
            check_installed(quantisation)
        return cls(place, device == "auto", choose_dtype(place, dtype), quantisation, check_memory)

    def arguments(self, name: str, config: Any) -> dict[str, Any]:
        """For `from_pretrained`. Quantised weights are made on their device, and cannot be moved there later."""
        stored, arguments = quantisation_of(config), dict[str, Any](dtype=self.dtype)
        if config._attn_implementation == "eager":  # which needs no kernel, and some models are right only with it
            arguments["attn_implementation"] = "eager"
        if self.spread:
            arguments |= {"device_map": "auto", "offload_folder": os.path.join(_offloading(), uuid.uuid4().hex)}
        elif stored or self.quantisation:
            arguments["device_map"] = {"": self.device}
        if stored and self.quantisation not in (None, stored):
            raise CaliNetError(f"{name} is quantised already, in {stored}. Leave out --dtype {self.quantisation}.")
        if self.quantisation and not stored:
            arguments["quantization_config"] = quantisation_config(self.quantisation, self._dtype_for(config))
        return arguments

    def check_room(self, name: str, auto_class: Any, config: Any) -> None:
        """Stop before any weight is fetched if the device cannot hold them, as counted in a model without any."""
        if not self.check_memory or self.spread or quantisation_of(config):
            return
        try:
            with torch.device("meta"):
                model = auto_class.from_config(copy.deepcopy(config))
        except (*_LOAD_ERRORS, ImportError):
            return  # loading it names the fault
        head = model.get_output_embeddings()
        layers = (each for each in model.modules() if isinstance(each, torch.nn.Linear | Conv1D) and each is not head)
        linear, plain = sum(layer.weight.numel() for layer in layers), self._dtype_for(config).itemsize
        whole = plain * model.num_parameters()
        sizes = {kind: whole - linear * (plain - each) for kind, each in BYTES_PER_WEIGHT.items()}
        needed = sizes.get(self.quantisation or "", whole)
        smaller = " or ".join(f"--dtype {kind} ({in_bytes(size)})" for kind, size in sizes.items() if size < needed)
        remedy = f"Load it with {smaller}" if smaller else "Choose a smaller model"
        unquantised = f" in place of --dtype {self.quantisation}" if self.quantisation else ""
        check_room(
            {self.device: needed}, f"Loading {name}", f"{remedy}, or offload it with --device auto{unquantised}."
        )

    def _dtype_for(self, config: Any) -> torch.dtype:
        dtype = config.dtype if self.dtype == AS_STORED else self.dtype
        return dtype if isinstance(dtype, torch.dtype) else torch.float32


def load(
    model: Any,
    tokenizer: Any = None,
    device: str | None = None,
    dtype: str | None = None,
    discriminator: bool = False,
    check_memory: bool = False,
) -> Loaded:
    """Load a name or a path. A model that is loaded already is taken as it is, where it is.

    A Hub name may end in @revision. The device "auto" spreads a model over the GPUs, the memory and the disk.
    The dtypes "int8" and "nf4" quantise it. With `check_memory`, one that its device cannot hold is refused.
    ELECTRA's discriminator is refused, unless the caller can score a `discriminator`.
    """
    if is_name(model):
        name = os.path.expanduser(model)  # an adapter records a folder in full, so that it loads from anywhere
        name = os.path.abspath(name) if os.path.isdir(name) else name
        return _load_named(name, tokenizer, _Placing.of(device, dtype, check_memory), discriminator)
    if not isinstance(model, PreTrainedModel | PeftModel):
        raise CaliNetError(f"The model is a {type(model).__name__}. Give a Hub name, a folder or a transformers model.")
    if device is not None or dtype is not None:
        raise CaliNetError("`device` and `dtype` say how to load a model, and this one is loaded. Use `model.to(...)`.")
    adapted = model if isinstance(model, PeftModel) else None
    if adapted is not None and adapted.peft_type == CaliNetType.CALINET:
        check_attached(adapted)
    base = model if adapted is None else adapted.get_base_model()
    if is_discriminator(base) and not discriminator:
        raise _only_probed(base.name_or_path or "The model")
    if saved_as_discriminator(base.config) and base.get_output_embeddings() is not None:
        raise CaliNetError(
            f"This {type(base).__name__} was made from a discriminator, so its language-model head is random. To probe "
            "it, load it with AutoModelForPreTraining. If you have trained the head since, save and reload the model."
        )
    return Loaded(base, _tokenizer(tokenizer, base), adapted)


def is_name(model: Any) -> bool:
    """Whether a model is given by its Hub name or its path, so that `load` makes one which nobody else holds."""
    return isinstance(model, str | os.PathLike)


def _only_probed(name: str) -> CaliNetError:
    return CaliNetError(
        f"{name} is an ELECTRA discriminator: it has no language-model head, and fills no blank. Only `probe` can "
        "score it. For anything else, choose its generator or another masked model."
    )


def _load_named(name: str, tokenizer: Any, placing: _Placing, discriminator: bool) -> Loaded:
    if name.lower().endswith(".gguf") and Path(name).is_file():
        raise CaliNetError(
            f"{name} is a GGUF file, which only a server runs. Start `llama-server -m {name}`, and give its address "
            "in --endpoint to `test`, `evaluate`, `ask` or `chat`."
        )
    if Path(name).is_file():
        raise CaliNetError(f"The model {name} is a file. Give a Hub name or a folder, and put it before the facts.")
    source = Source.of(name)
    if (adapter := adapter_config(source)) is None:
        base = _language_model(source, discriminator, True, placing)
    else:
        base = _base_of(name, adapter, discriminator, _is_for_whole(source), placing)
    base = base if placing.spread or quantisation_of(base.config) else base.to(placing.device)
    if adapter is None:
        return Loaded(base, _tokenizer(tokenizer, base))
    adapted = _attach(base, source, adapter)
    return Loaded(base, _tokenizer(tokenizer, base), adapted, name, source if source.commit else None)


@cache
def _offloading() -> Path:
    """For weights that fit in no memory and cannot be read from their checkpoint. It goes when the process ends."""
    held = ExitStack()
    atexit.register(held.close)
    return held.enter_context(scratch())


def adapter_config(source: Source) -> dict[str, Any] | None:
    """The config of an adapter in a folder or on the Hub, as it is stored. None for anything else."""
    if (path := source.optional_file(ADAPTER_CONFIG)) is None:
        return None
    try:
        config = dict(json.loads(path.read_text("utf-8")))
        if not all(isinstance(config.get(key), str | None) for key in ("base_model_name_or_path", "revision")):
            raise TypeError("its base model's name or revision is not text")
    except (ValueError, TypeError) as error:
        raise CaliNetError(f"{path} is damaged ({error}). Copy the adapter again.") from None
    return config


def weights_of(source: Source) -> Path:
    """The file of an adapter's weights, which lies beside its config."""
    if (path := source.file(ADAPTER_WEIGHTS)) is None:
        raise CaliNetError(f"The adapter {source.name} has no {ADAPTER_WEIGHTS}. Copy or save it again.")
    return path


def damaged_weights(path: Path, error: Exception) -> CaliNetError:
    return CaliNetError(f"{path} is cut off or damaged ({error}). Copy or save the adapter again.")


def _is_for_whole(adapter: Source) -> bool:
    """Whether an adapter was made on a whole multimodal model, and not on the text model that it holds."""
    with suppress(CaliNetError, SafetensorError, OSError), safe_open(weights_of(adapter), "pt") as weights:
        return any(re.search(r"\.(language|text)_model\.", name) for name in weights.keys())  # noqa: SIM118  (no dict)
    return False  # attaching it names the fault


def _base_of(
    name: str, adapter: dict[str, Any], discriminator: bool, whole: bool, placing: _Placing
) -> PreTrainedModel:
    if not (base_name := adapter.get("base_model_name_or_path")):
        raise CaliNetError(
            f"The adapter {name} does not name its base model. Attach it in Python, with PeftModel, or set "
            f"base_model_name_or_path in its {ADAPTER_CONFIG}."
        )
    try:
        return _language_model(Source.of(base_name, adapter.get("revision")), discriminator, whole, placing)
    except CaliNetError as error:
        raise CaliNetError(f"The base model of the adapter {name} did not load. {error}") from None


def _language_model(source: Source, discriminator: bool, whole: bool, placing: _Placing) -> PreTrainedModel:
    """A multimodal checkpoint is loaded `whole`, where AutoModelForCausalLM may leave its vision tower out."""
    if is_fsdp_enabled() and os.environ.get("LOCAL_RANK") != "0":
        raise CaliNetError(
            "accelerate is set up for FSDP, under which this process would load empty weights. Launch with "
            "--multi_gpu, or set fsdp_cpu_ram_efficient_loading to false."
        )
    name, arguments = source.name, source.for_model()
    try:
        config = AutoConfig.from_pretrained(name, revision=source.commit, trust_remote_code=False)
    except _LOAD_ERRORS as error:
        if "trust_remote_code" in str(error):
            raise CaliNetError(f"The model {name} needs to run code of its own. {_IN_PYTHON}") from None
        raise no_model(name, _first_line(error)) from None

    kinds = [kind for kind, classes in _KINDS.items() if config.model_type in classes]
    if not kinds:
        raise CaliNetError(f"{name} is a {config.model_type} model, which has no language-model head. Choose another.")
    saved_as = [kind for kind in kinds if _KINDS[kind][config.model_type] in (config.architectures or ())]
    if whole and not saved_as and _MULTIMODAL.get(config.model_type) in (config.architectures or ()):
        saved_as = ["AutoModelForImageTextToText"]
    if saved_as_discriminator(config):
        if not discriminator:
            raise _only_probed(name)
        saved_as = ["AutoModelForPreTraining"]
    auto_class, arguments = getattr(transformers, (saved_as or kinds)[0]), arguments | placing.arguments(name, config)
    placing.check_room(name, auto_class, config)
    try:
        model, report = auto_class.from_pretrained(**arguments, output_loading_info=True)
    except (*_LOAD_ERRORS, ImportError) as error:
        if is_exhaustion(error):
            raise CaliNetError(f"{name} does not fit in memory. {SMALLER}") from None
        if "dispatched on the CPU or the disk" in str(error):
            raise CaliNetError(
                f"{name} does not fit even when quantised, and quantised layers cannot be offloaded. Give --device "
                "auto an unquantised checkpoint, without --dtype int8 or nf4."
            ) from None
        if quantisation_of(config):
            raise CaliNetError(
                f"{name} is quantised, and did not load: {_first_line(error)} Choose an unquantised checkpoint: "
                "--dtype int8 or --dtype nf4 quantises that as it loads."
            ) from None
        _fetch_weights(source)
        raise CaliNetError(
            f"The weights of {name} did not load: {_first_line(error)} They must be whole and in safetensors, since "
            f"a pickled checkpoint can run code. {_IN_PYTHON}"
        ) from None
    if missing := sorted(report["missing_keys"]):
        raise CaliNetError(
            f"{name} has no language-model head, or is incomplete: {len(missing)} tensors are missing, such as "
            f"{missing[0]}, so its answers would be random. Choose a checkpoint saved with its language-model head."
        )
    stop_repacking(model)
    model.config._commit_hash = source.commit  # as older releases of transformers do
    return model


def _fetch_weights(source: Source) -> None:
    """If it was the Hub that failed, this names the cause. transformers says only that the weights are missing."""
    if source.file("model.safetensors") is None and (index := source.file("model.safetensors.index.json")):
        with suppress(json.JSONDecodeError, KeyError, TypeError):
            for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values())):
                source.file(shard)


def _attach(base: PreTrainedModel, source: Source, adapter: dict[str, Any]) -> PeftModel:
    name, folder = source.name, weights_of(source).parent
    try:
        return restore(base, folder, own=adapter.get("peft_type") == CaliNetType.CALINET)
    except CaliNetError as error:
        raise CaliNetError(f"The adapter {name} did not load. {error}") from None
    except (*_LOAD_ERRORS, KeyError, TypeError, AttributeError) as error:
        raise CaliNetError(
            f"The adapter {name} did not load: {_first_line(error).rstrip('.')}. Copy or save it again; or, if it was "
            f"made for another head than {type(base).__name__}'s, attach it in Python."
        ) from None


def _tokenizer(given: Any, model: PreTrainedModel) -> PreTrainedTokenizerBase:
    tokenizer = source = given or model.name_or_path
    if isinstance(source, str | os.PathLike):
        remedy = ""
        try:
            arguments = Source.of(os.fspath(source), None if given else commit_of(model)).for_tokenizer()
            tokenizer = AutoTokenizer.from_pretrained(**arguments)
        except (*_LOAD_ERRORS, ImportError, TypeError) as error:
            if isinstance(error, CaliNetError) and not isinstance(error, NotFoundError):
                raise
            if "sentencepiece" in str(error).lower() and not is_sentencepiece_available():
                remedy = " If it has one in SentencePiece's format, run `pip install sentencepiece protobuf`."
            tokenizer = None
        # Given a config and no vocabulary, transformers builds a tokenizer of special tokens alone.
        if tokenizer is None or len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise CaliNetError(
                f"No tokenizer was found for {source or type(model).__name__}. Save one in the model's folder, "
                f"or pass `tokenizer` in Python, or --tokenizer to `calinet probe`.{remedy}"
            )
    return tokenizer


def _first_line(error: Exception) -> str:
    """With the next, if it only announces a list, as torch's does of the tensors that have another shape."""
    first, *rest = [line.strip() for line in str(error).strip().split("\n")]
    return f"{first} {rest[0]}" if rest and first.endswith(":") else first


def twin_tuner(adapted: Any) -> Any:
    """A copy of a PeftModel's tuner over the same weights. Unloading or merging it leaves the original as it is."""
    shared: dict[int, Any] = {id(buffer): buffer for buffer in adapted.buffers()}
    # New parameters over the same memory, so that moving or casting one model leaves the other alone.
    shared |= {id(p): nn.Parameter(p.data, p.requires_grad) for p in adapted.parameters()}
    shared |= {id(layer): layer for layer in adapted.modules() if is_quantised_layer(layer)}  # these never change
    hooks = (getattr(module, "_hf_hook", None) for module in adapted.modules())
    shared |= {id(offloaded): offloaded for offloaded in (getattr(hook, "weights_map", None) for hook in hooks)}
    return copy.deepcopy(adapted.base_model, shared)
