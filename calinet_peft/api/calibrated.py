"""The model that `calibrate` returns: a PeftModel whose card is filled from its run."""

import os
from pathlib import Path
from typing import Any

import peft

from calinet_peft.api.pushing import push
from calinet_peft.api.record import Record, digest, keep_record
from calinet_peft.errors import CaliNetError
from calinet_peft.report.card import Card, figures_of
from calinet_peft.storage import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CARD, PathLike, share_like


class PeftModel(peft.PeftModel):
    """These classes keep peft's names, by which pipelines recognise a model."""

    def save_pretrained(
        self,
        save_directory: PathLike,
        safe_serialization: bool = True,
        selected_adapters: list[str] | None = None,
        save_embedding_layers: str | bool = "auto",
        is_main_process: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """As in peft, with a card that has the run's figures. The list of facts is not written."""
        card, config, weights = (Path(save_directory, name) for name in (CARD, ADAPTER_CONFIG, ADAPTER_WEIGHTS))
        earlier = card.read_text("utf-8", "replace") if card.is_file() else ""
        options = safe_serialization, selected_adapters, save_embedding_layers, is_main_process
        super().save_pretrained(save_directory, *options, *args, **kwargs)
        selected = selected_adapters or self.peft_config
        for folder in (Path(save_directory, "" if name == "default" else name) for name in selected):
            share_like(folder / ADAPTER_CONFIG, [folder / ADAPTER_WEIGHTS])
        if is_main_process and "default" in selected and config.is_file() and weights.is_file():
            report = Record.of_model(self).report
            figures = figures_of(report) if report else {}
            described = Card(peft.PeftConfig.from_json_file(config), digest(weights), figures, _listed(save_directory))
            card.write_text(described.text(earlier), "utf-8")

    def push_to_hub(self, repo_id: str, *, max_shard_size: object = None, **options: Any) -> Any:
        """`calinet_peft.push`, with the same options. It returns the commit, as peft does. Slots are never sharded."""
        upload = push(self, repo_id, **options)
        return upload if upload.commit is None else upload.commit


class PeftModelForCausalLM(PeftModel, peft.PeftModelForCausalLM):
    pass


class PeftModelForSeq2SeqLM(PeftModel, peft.PeftModelForSeq2SeqLM):
    pass


def _listed(folder: PathLike) -> bool:
    """A report in the folder may be that of the adapter which was there before."""
    try:
        return Record.of_files(os.fspath(folder)).report is not None
    except CaliNetError:
        return False


def remember(model: peft.PeftModel, report: dict[str, Any]) -> None:
    """Let a model in memory be calibrated again and described, as its folder can."""
    keep_record(model, report)
    kinds = (PeftModel, PeftModelForCausalLM, PeftModelForSeq2SeqLM)
    model.__class__ = next(kind for kind in kinds if kind.__name__ == type(model).__name__)
