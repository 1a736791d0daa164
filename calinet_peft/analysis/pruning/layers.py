"""Find the fully connected layers of a model, and count their zeros."""

import os
from typing import Any

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedModel

from calinet_peft.analysis.pruning.amounts import PrunedLayer
from calinet_peft.errors import CaliNetError, counted
from calinet_peft.models.hub import Source
from calinet_peft.models.loading import Loaded, adapter_config, load
from calinet_peft.tuner.architectures import Projection

Layers = dict[str, list[nn.Parameter]]


_NEARLY_ALL, _HEAVY = 0.9, 0.8  # shares of a layer, and of the model


def fully_connected(model: nn.Module) -> Layers:
    """Each layer's matrix and bias, by the layer's name. A tensor that several layers share is under the first.

    The projection onto the vocabulary is an embedding, whether or not it is tied to the input's, and is left out.
    """
    seen = _embeddings(model)
    layers: Layers = {}
    for name, module in model.named_modules():
        if not isinstance(module, Projection):
            continue
        if type(module.weight) is not nn.Parameter or module.weight.is_meta or module.weight.dim() != 2:
            raise CaliNetError(
                f"The weights of {name} are quantised, sharded or offloaded, so they cannot be compared with the "
                "others. Load the model plain and whole in each process."
            )
        if own := [weight for weight in module.parameters(recurse=False) if id(weight) not in seen]:
            layers[name] = own
            seen.update(map(id, own))
    return layers


def other_matrices(model: nn.Module) -> dict[str, nn.Parameter]:
    """Those that are neither embeddings nor in a fully connected layer, such as fused experts and convolutions."""
    known = _embeddings(model) | {id(weight) for layer in fully_connected(model).values() for weight in layer}
    return {name: weight for name, weight in model.named_parameters() if weight.dim() > 1 and id(weight) not in known}


def _embeddings(model: nn.Module) -> set[int]:
    inputs = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    outputs = [module.get_output_embeddings() for module in model.modules() if isinstance(module, PreTrainedModel)]
    return {id(weight) for module in inputs + outputs if module is not None for weight in module.parameters()}


def load_prunable(model: Any, tokenizer: Any, device: str | None, dtype: str | None) -> tuple[Loaded, Layers]:
    """A model and its fully connected layers. An adapter is refused before its base loads."""
    if _has_adapter(model):
        name = os.fspath(model) if isinstance(model, str | os.PathLike) else "The model"
        raise CaliNetError(
            f"{name} is an adapter, or carries one, and an adapter fits only the weights that it was trained on. "
            "Prune its base model and calibrate that; or `calinet merge` it, and prune the merged model."
        )
    loaded = load(model, tokenizer, device, dtype, discriminator=True)
    if getattr(loaded.base, "is_quantized", False):
        raise CaliNetError(f"{loaded.name} is quantised. Prune the plain model, then quantise it.")
    if not (layers := fully_connected(loaded.base)):
        raise CaliNetError(f"{loaded.name} has no Linear or Conv1D layer to prune. Choose another model.")
    return loaded, layers


def count_zeros(layers: Layers) -> list[PrunedLayer]:
    return [
        PrunedLayer(name, sum(w.numel() for w in layer), sum(w.numel() - int(w.count_nonzero()) for w in layer))
        for name, layer in layers.items()
    ]


def notes_on_pruning(model: nn.Module, counts: list[PrunedLayer], amount: float) -> list[str]:
    """What a reader would not expect of this amount."""
    notes = []
    if amount < _HEAVY and (emptied := [layer for layer in counts if layer.sparsity > _NEARLY_ALL]):
        notes.append(
            f"At {amount * 100:g}%, over {_NEARLY_ALL:.0%} of the weights are zero in "
            f"{counted(len(emptied), 'layer')}, such as {emptied[0].name}. If the layers differ in scale, "
            "--per-layer prunes them evenly."
        )
    if others := other_matrices(model):
        notes.append(
            f"Left alone, since they are in no Linear or Conv1D layer: {sum(w.numel() for w in others.values()):,} "
            f"weights, such as those of {next(iter(others))}."
        )
    return notes


def _has_adapter(model: Any) -> bool:
    if isinstance(model, str | os.PathLike):
        return adapter_config(Source.of(os.path.expanduser(model))) is not None
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return any(isinstance(module, PeftModel | BaseTunerLayer) for module in modules)
