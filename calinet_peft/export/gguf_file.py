"""A GGUF file as the output of `merge`, with its Modelfile beside it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from calinet_peft.errors import CaliNetError
from calinet_peft.storage import PathLike, check_file, claimed, write_text


def is_gguf(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".gguf"


@dataclass(frozen=True)
class GgufFile:
    """Where `merge` saves the two."""

    path: PathLike
    overwrite: bool

    @property
    def target(self) -> Path:
        return Path(self.path).expanduser()

    @property
    def modelfile(self) -> Path:
        return self.target.with_suffix(".Modelfile")

    def check(self) -> None:
        """Fail now, before any long work, if either could not be saved."""
        if '"' in self.target.name or not self.target.name.isprintable():
            raise CaliNetError(f"A Modelfile cannot name {self.target.name!r}. Choose a name without such characters.")
        for file in (self.target, self.modelfile):
            check_file(file, self.overwrite)

    def check_apart(self, json_file: Path | None) -> None:
        """Fail if --json would take the place of either."""
        if json_file and json_file.expanduser().resolve() in (self.target.resolve(), self.modelfile.resolve()):
            raise CaliNetError(f"--json names {json_file}, where the merged model goes. Choose another file.")

    @contextmanager
    def staged(self) -> Iterator[tuple[Path, Path]]:
        """Keep other runs out, and give hidden places for the two, which move into place if the block ends well."""
        self.check()
        with claimed(self.path) as workspace, workspace.draft() as draft:
            workspace.mention_others()
            file, modelfile = draft / "model.gguf", draft / "Modelfile"
            yield file, modelfile
            self.check()
            text = modelfile.read_text("utf-8")
            if self.modelfile.is_file():  # first, so that no kill leaves it beside the new model
                self.modelfile.resolve().unlink()  # a link stays, and is written through
            workspace.publish(file)
            write_text(self.modelfile, text, self.overwrite)
