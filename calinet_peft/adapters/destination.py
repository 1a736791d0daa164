"""Where a run puts its adapter, and its unfinished work."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedModel

from calinet_peft.editing.adapter import save_adapter
from calinet_peft.editing.slots import Group
from calinet_peft.runtime.processes import by_main, copy_from_main, is_main
from calinet_peft.storage import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PathLike, Workspace, check_folder, claimed, scratch
from calinet_peft.tuner.config import CaliNetConfig


@dataclass(frozen=True)
class Destination:
    """A run's output, if it has one. Of several processes only the main one does."""

    output: PathLike | None = None
    overwrite: bool = False
    workspace: Workspace | None = None

    @classmethod
    @contextmanager
    def claimed(cls, output: PathLike | None, overwrite: bool) -> Iterator["Destination"]:
        """Check the output, and keep other runs out of it. Read an adapter that is to be replaced inside the block."""
        if output is None or not is_main():
            yield cls()
            return
        check_folder(output, overwrite)
        with claimed(output) as workspace:
            workspace.mention_others()
            yield cls(output, overwrite, workspace)

    @property
    def work(self) -> Path | None:
        """The folder for the work that a resumed run needs."""
        return None if self.workspace is None else self.workspace.checkpoints

    @contextmanager
    def draft(self, base: PreTrainedModel, config: CaliNetConfig, groups: Sequence[Group]) -> Iterator[Path]:
        """A folder that holds the saved adapter, and becomes the output if the block ends well.

        Other processes get a temporary copy, so that all verify the same files.
        """
        with scratch() if self.workspace is None else self.workspace.draft() as folder:
            by_main(lambda: save_adapter(base, config, groups, folder))
            for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
                copy_from_main(folder / name)
            yield folder
            if self.workspace is not None:
                check_folder(self.workspace.output, self.overwrite)
                self.workspace.publish(folder)
