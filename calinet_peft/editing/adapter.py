"""Turn trained slots into a saved adapter, and a saved adapter into a model."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from peft import PeftModel, get_peft_model
from transformers import PreTrainedModel

from calinet_peft.editing.slots import Group, by_module, slot_counts
from calinet_peft.tuner.config import CaliNetConfig
from calinet_peft.tuner.ffn import choose_ffns
from calinet_peft.tuner.stored import restore


def save_adapter(base: PreTrainedModel, config: CaliNetConfig, groups: Sequence[Group], folder: Path) -> None:
    """Save the slots through peft, and leave `base` without them. With no slots, the adapter changes nothing."""
    counts = slot_counts(groups)
    config = replace(config, num_slots=max(counts.values(), default=1))
    if any(group.subjects for group in groups) or (
        counts and set(counts) != {ffn.name for ffn in choose_ffns(base, config)}
    ):
        config = replace(config, layers=None, stack=None, target_modules=list(counts))
    config.slot_pattern = {name: count for name, count in counts.items() if count != config.num_slots} or None
    config.task_type = (
        "SEQ_2_SEQ_LM" if base.config.is_encoder_decoder else "CAUSAL_LM" if base.can_generate() else None
    )
    model = get_peft_model(base, config)
    if os.path.isdir(base.name_or_path):
        config.base_model_name_or_path = os.path.abspath(base.name_or_path)
    try:
        for name in counts:  # one FFN's are copied at a time, and take the place of those that peft has drawn
            tensors = by_module([group for group in groups if group.module == name])[name]
            for parameter_name, parameter in base.get_submodule(name).named_parameters():
                if parameter_name.startswith(model.base_model.prefix):
                    parameter.data = tensors[parameter_name.replace(".default", "")].to(parameter).contiguous()
        model.save_pretrained(folder, save_embedding_layers=False)  # "auto" would ask the Hub about the base
    finally:
        model.unload()


@contextmanager
def attached(base: PreTrainedModel, folder: Path) -> Iterator[PeftModel]:
    """Load a saved adapter onto `base`. It stays there unless the block fails."""
    model = restore(base, folder)
    try:
        yield model
    except BaseException:
        model.unload()
        raise
