"""The application that commands join, and how they call the library."""

import gc
import logging
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import typer

from calinet_peft.cli.launching import leave_if_helping
from calinet_peft.cli.outputs import Outputs

app = typer.Typer(
    help="Find the facts that a language model gets wrong, and correct them with a small PEFT adapter.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class _Heard(logging.Handler):
    """Keeps the warnings that the terminal also gets, since the reader of a page did not see them."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.warnings: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.warnings.append(record.getMessage())


def runner(
    json_file: Path | None, overwrite: bool, device: str | None, dtype: str | None, quiet: bool, **files: Any
) -> Callable[..., Any]:
    """Check the outputs' places now. The function returned calls the API, and prints, saves and returns the result."""
    outputs = Outputs(json_file, **files)
    outputs.check(overwrite)
    reading = _Heard()
    logging.getLogger("calinet_peft.facts").handlers = [reading]

    def run(name: str, *args: Any, **options: Any) -> Any:
        result = getattr(library(quiet), name)(*args, device=device, dtype=dtype, progress=not quiet, **options)
        leave_if_helping()
        outputs.show(result, overwrite, reading.warnings)
        return result

    return run


def library(quiet: bool) -> ModuleType:
    """The package, with torch and transformers imported."""
    gc.disable()  # these imports make only objects that stay, so collecting among them is wasted time
    import transformers

    import calinet_peft.api.calibrating  # with it comes nearly all that the other functions import

    gc.freeze()
    gc.enable()
    transformers.logging.set_verbosity_error()  # its load reports repeat what our own messages say
    if quiet:
        transformers.logging.disable_progress_bar()
    return calinet_peft
