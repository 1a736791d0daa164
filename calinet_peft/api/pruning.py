"""`prune`: a plain transformers checkpoint whose smallest weights are zero."""

import os
from typing import Any

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from calinet_peft.analysis.pruning.amounts import checked_amount
from calinet_peft.analysis.pruning.layers import Layers, fully_connected, other_matrices
from calinet_peft.analysis.pruning.magnitudes import pruned
from calinet_peft.errors import CaliNetError, counted
from calinet_peft.export.model_folder import ModelFolder
from calinet_peft.models.environment import environment_of
from calinet_peft.models.hub import Source
from calinet_peft.models.loading import Loaded, adapter_config, load
from calinet_peft.report.pruning import PrunedLayer, Pruning
from calinet_peft.storage import PathLike

_NEARLY_ALL, _HEAVY = 0.9, 0.8  # shares of a layer, and of the model


def prune(
    model: Any,
    amount: float,
    output: PathLike,
    *,
    per_layer: bool = False,
    overwrite: bool = False,
    tokenizer: Any = None,
    device: str | None = None,
    dtype: str | None = None,
    progress: bool = True,
) -> Pruning:
    """Save a model, with its tokenizer, after setting the smallest weights of its fully connected layers to zero.

    Their biases count as weights. Embeddings, the projection onto the vocabulary, and norms are left alone.

    Args:
        model: A Hub name, a folder or a loaded model, which stays as it is. Not an adapter.
        amount: The share of those weights to prune, such as 0.2.
        output: The folder to make.
        per_layer: Take that share of each layer. By default one threshold serves the whole model.
        overwrite: Write into `output` even if it has files, and replace a model that was pruned into it.
        progress: Accepted as elsewhere. Pruning has no bar of its own.

    The other arguments are those of `assess`.
    """
    amount, destination = checked_amount(amount), ModelFolder("prune", output, overwrite)
    with destination.staged() as folder:
        loaded, layers = load_prunable(model, tokenizer, device, dtype)
        if destination.holds(loaded.name):
            raise CaliNetError(f"{output} is the model to prune, and would be lost. Choose another folder.")
        with pruned(layers, amount, per_layer):
            counts = count_zeros(layers)
            destination.fill(folder, loaded.base, loaded.tokenizer)
    return Pruning(
        model_name=loaded.name,
        folder=str(output),
        amount=amount,
        parameters=loaded.base.num_parameters(),
        weights=sum(layer.weights for layer in counts),
        zeros=sum(layer.zeros for layer in counts),
        layers=counts,
        settings={"per_layer": per_layer} | environment_of(loaded),
        notes=notes_on_pruning(loaded.base, counts, amount),
    )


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
