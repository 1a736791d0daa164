"""Find the fully connected layers of a model."""

from torch import nn
from transformers import PreTrainedModel

from calinet_peft.errors import CaliNetError
from calinet_peft.tuner.architectures import Projection

Layers = dict[str, list[nn.Parameter]]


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
