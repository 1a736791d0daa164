"""Turn trained slots into a saved adapter, and a saved adapter into a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from peft import PeftModel, get_peft_model
from transformers import PreTrainedModel

from calinet_peft.training.trainer import Trained
from calinet_peft.tuner.config import CaliNetConfig


def save_adapter(base: PreTrainedModel, config: CaliNetConfig, trained: Trained, folder: Path) -> None:
    """Save the slots through peft, and leave `base` without them."""
    config = replace(config, num_slots=trained.num_slots)
    config.task_type = (
        "SEQ_2_SEQ_LM" if base.config.is_encoder_decoder else "CAUSAL_LM" if base.can_generate() else None
    )
    model = get_peft_model(base, config)
    try:
        for name, weights in trained.weights.items():
            for parameter_name, parameter in base.get_submodule(name).named_parameters():
                if parameter_name.startswith(model.base_model.prefix):
                    parameter.data = weights[parameter_name.replace(".default", "")].to(parameter).contiguous()
        model.save_pretrained(folder, save_embedding_layers=False)  # "auto" would ask the Hub about the base
    finally:
        model.unload()


@contextmanager
def attached(base: PreTrainedModel, folder: Path) -> Iterator[PeftModel]:
    """Load a saved adapter onto `base`. It stays there unless the block fails."""
    model = PeftModel.from_pretrained(base, folder, torch_device=str(base.device), strict_adapter_check="error")
    try:
        yield model
    except BaseException:
        model.unload()
        raise
