"""`ProbeCallback`: probe a model while `Trainer` trains it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from accelerate.utils import parse_flag_from_env
from transformers import TrainerCallback
from transformers.integrations import is_deepspeed_zero3_enabled

from calinet_peft.analysis.probes.models import ProbedModel
from calinet_peft.analysis.probes.reading import read_sets
from calinet_peft.analysis.probes.rows import headlines
from calinet_peft.api.probing import probe_sets
from calinet_peft.errors import CaliNetError
from calinet_peft.report.plots import plot_format
from calinet_peft.report.probing import Probing
from calinet_peft.storage import PathLike, check_file

_RESULT, _PLOT = "probes.json", "probes.svg"
_SERIES = "training"


class ProbeCallback(TrainerCallback):
    """Probe the model before training, every so many steps, and at the last step. Training is not affected.

    The figures go to the Trainer's log, and probes.json and probes.svg hold the curves so far. A resumed run
    continues those files. Of several processes the main one probes, and the others wait for it.

    Args:
        every: The optimiser steps between probes.
        output: The folder for the two files. By default, the Trainer's `output_dir`.
        overwrite: Replace the files of another run.
        tokenizer: By default the Trainer's `processing_class`, or else the one saved with the model.

    The other arguments are those of `probe`. The items are read and drawn once, now.

    Attributes:
        result: The figures so far, with each row's `step`. None before the first, and in the other processes.
    """

    def __init__(
        self,
        task: str | Iterable[str],
        data: Any = None,
        *,
        every: int,
        output: PathLike | None = None,
        overwrite: bool = False,
        tokenizer: Any = None,
        limit: int | None = None,
        seed: int = 0,
        vocabulary: Any = None,
    ) -> None:
        if not isinstance(every, int) or every < 1:
            raise CaliNetError(f"`every` is {every!r}. Give a whole number of optimiser steps, 1 or more.")
        plot_format(_PLOT)
        self._every: int = every
        self._output, self._overwrite, self._tokenizer = output, overwrite, tokenizer
        self._sets = read_sets(task, data, limit, seed, vocabulary)
        self._unlogged: dict[str, float | None] = {}
        self.result: Probing | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if args.fsdp or parse_flag_from_env("ACCELERATE_USE_FSDP") or is_deepspeed_zero3_enabled():
            raise CaliNetError(
                "ProbeCallback needs the whole model in one process, and FSDP and ZeRO-3 shard it. Probe the saved "
                "checkpoints instead, with `calinet probe OUTPUT_DIR`."
            )
        if not state.is_world_process_zero:
            return
        folder = self._folder(args)
        self.result = self._earlier(folder / _RESULT, state.global_step)
        if self.result is None:
            for name in (_RESULT, _PLOT):
                if (folder / name).exists() and not self._overwrite:
                    raise CaliNetError(
                        f"{folder / name} is from another run, or from other items. Give ProbeCallback another "
                        "`output`, or replace it with overwrite=True."
                    )
                check_file(folder / name, overwrite=True)
            self._probe(args, state, objects)

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if state.global_step % self._every == 0 or control.should_training_stop:
            control.should_log = True  # in every process, since they gather the loss to log it
            if state.is_world_process_zero:
                self._unlogged = self._probe(args, state, objects)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **objects: Any) -> None:
        """The callbacks after this one get the figures too. Among them is the one that prints."""
        logs.update(self._unlogged)
        self._unlogged = {}

    def _folder(self, args: Any) -> Path:
        return Path(args.output_dir if self._output is None else self._output).expanduser()

    def _earlier(self, file: Path, step: int) -> Probing | None:
        """The curves of the run that is resumed, less the steps that will be done again."""
        if step == 0 or not file.is_file():
            return None
        earlier = Probing.load(file)
        tasks = {each.task: dict(each.settings) for each in self._sets}
        if earlier.settings.get("tasks") != tasks or any(row.series != _SERIES for row in earlier.results):
            return None
        rows = [row for row in earlier.results if row.step is not None and row.step <= step]
        models = {row.model: earlier.settings["models"][row.model] for row in rows}
        return Probing(rows, earlier.settings | {"models": models}, earlier.notes)

    def _probe(self, args: Any, state: Any, objects: dict[str, Any]) -> dict[str, float | None]:
        """Add this step to the curves and to the log's history, and return its main figures."""
        probed = ProbedModel(f"step {state.global_step}", objects["model"], _SERIES, state.global_step)
        tokenizer = objects["processing_class"] if self._tokenizer is None else self._tokenizer
        new = probe_sets([probed], self._sets, tokenizer, progress=False)
        old = self.result or Probing([], {"models": {}}, [])
        settings = new.settings | {"models": old.settings["models"] | new.settings["models"]}
        self.result = Probing(old.results + new.results, settings, list(dict.fromkeys(old.notes + new.notes)))
        self.result.save_plot(self._folder(args) / _PLOT, overwrite=True)
        self.result.save(self._folder(args) / _RESULT, overwrite=True)
        scored = [row for row in headlines(new.results) if row.value is not None]
        figures = {f"probe_{row.task}_{row.subset}": row.value for row in scored}
        state.log_history.append({**figures, "step": state.global_step})
        return figures
