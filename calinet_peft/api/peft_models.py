"""What a PeftModel with slots becomes: it loads and saves the list of its facts, and uploads without that list."""

import inspect
import os
import shutil
from pathlib import Path
from typing import Any

import peft
from peft.utils import WEIGHTS_NAME

from calinet_peft.adapters.record import Record, digest, take_along
from calinet_peft.api.exporting import push
from calinet_peft.errors import CaliNetError
from calinet_peft.report.card import Card, figures_of
from calinet_peft.storage import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CARD,
    REPORT,
    SECONDS_FOR_A_SAVE,
    PathLike,
    claimed,
    scratch,
    share_like,
    write_json,
)
from calinet_peft.tuner.config import CaliNetConfig


class PeftModel(peft.PeftModel):
    """These classes keep peft's names, by which pipelines recognise a model."""

    def load_adapter(self, model_id: PathLike, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        """As in peft, whose `from_pretrained` ends here. The list of facts comes along."""
        result = super().load_adapter(model_id, adapter_name, *args, **kwargs)
        where = {key: kwargs[key] for key in ("revision", "token", "cache_dir", "local_files_only") if key in kwargs}
        take_along(self, adapter_name, os.fspath(model_id), kwargs.get("subfolder"), **where)
        return result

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
        """As in peft, with the list of facts and a card that has their figures. The files change in one step."""
        target = Path(os.path.expanduser(save_directory))
        if target.is_file():
            raise CaliNetError(f"{target} is a file. Give the name of a folder.")
        names = self.peft_config if selected_adapters is None else selected_adapters
        folders = {name: Path("" if name == "default" else name) for name in names}
        options = safe_serialization, selected_adapters, save_embedding_layers, is_main_process, *args
        if _may_be_uploaded(target):
            super().save_pretrained(save_directory, *options, **kwargs)
            for folder in folders.values():
                share_like(target / folder / ADAPTER_CONFIG, [target / folder / ADAPTER_WEIGHTS])
            return
        with scratch() as saved:  # with no lock yet, since gathering sharded weights waits for the other processes
            if (target / CARD).is_file():
                shutil.copyfile(target / CARD, saved / CARD)
            super().save_pretrained(saved, *options, **kwargs)
            if not is_main_process:
                return
            for name, folder in folders.items():
                self._describe(name, saved / folder, target / folder)
            with claimed(target, SECONDS_FOR_A_SAVE) as workspace, workspace.draft() as draft:
                for file in filter(Path.is_file, saved.rglob("*")):
                    (copy := draft / file.relative_to(saved)).parent.mkdir(exist_ok=True, parents=True)
                    shutil.copyfile(file, copy)  # which gives weights the permissions of any other new file
                weights = (ADAPTER_WEIGHTS, WEIGHTS_NAME)  # old weights in the other format might be the ones loaded
                workspace.publish(draft, [str(folder / file) for folder in folders.values() for file in weights])

    def push_to_hub(self, repo_id: str, *, max_shard_size: object = None, **options: Any) -> Any:
        """`calinet_peft.push`, with the same options. It returns the commit, as peft does. Slots are never sharded."""
        upload = push(self, repo_id, **options)
        return upload if upload.commit is None else upload.commit

    def _describe(self, name: str, saved: Path, target: Path) -> None:
        """Put an adapter's report and card beside its saved weights."""
        weights = saved / ADAPTER_WEIGHTS
        if not isinstance(self.peft_config[name], CaliNetConfig) or not weights.is_file():
            return
        record, sha256, figures = Record.of_model(self, name, weights), digest(weights), {}
        if (report := record.report) is not None:
            with record.reading():
                figures = figures_of(report)
                write_json(saved / REPORT, report | {"settings": report["settings"] | {"weights_sha256": sha256}})
        config, kind = peft.PeftConfig.from_json_file(saved / ADAPTER_CONFIG), type(self.get_base_model()).__name__
        earlier = (target / CARD).read_text("utf-8", "replace") if (target / CARD).is_file() else ""
        card = Card(config, sha256, figures, report is not None, model_class=kind)
        (saved / CARD).write_text(card.text(earlier), "utf-8")


class PeftModelForCausalLM(PeftModel, peft.PeftModelForCausalLM):
    pass


class PeftModelForSeq2SeqLM(PeftModel, peft.PeftModelForSeq2SeqLM):
    pass


SUBCLASSES = {kind.__bases__[-1]: kind for kind in (PeftModel, PeftModelForCausalLM, PeftModelForSeq2SeqLM)}
"""Ours for each of peft's classes. `_plugin.py` gives one to every such model that has slots."""


def _may_be_uploaded(target: Path) -> bool:
    """Whether a save is for a caller that sends whole folders to the Hub, now or later.

    The `push_to_hub` of a pipeline, a Trainer or any other holder of the model calls `save_pretrained` just as a user
    does, and sends all that it then finds. Only the call stack tells the two apart.
    """
    sent, for_trainer, frame = [], False, inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "push_to_hub":
            sent.append(target)
        elif frame.f_code.co_name == "save_model":
            arguments: Any = getattr(frame.f_locals.get("self"), "args", None)
            for_trainer |= hasattr(arguments, "push_to_hub")
            sent += [Path(arguments.output_dir)] if getattr(arguments, "push_to_hub", False) else []
        frame = frame.f_back
    for folder in sent:
        if report := next(folder.rglob(REPORT), None):
            raise CaliNetError(
                f"{report} lists your facts, and would be uploaded with the rest of {folder}. Give the Trainer another "
                "output_dir, or upload with `calinet_peft.push`."
            )
    return for_trainer or bool(sent)
