"""The `calinet` command. Results go to standard output; progress, warnings and errors to standard error.

Each command checks its outputs first, and imports torch only once it needs a model.
"""

import io
import logging
import sys
from importlib import import_module

from calinet_peft.cli.app import app
from calinet_peft.cli.launching import launch
from calinet_peft.errors import CaliNetError
from calinet_peft.report.text import printable

for group in ("facts", "calibrate", "chat", "analysis", "export"):
    import_module(f"{__name__}.{group}")  # its commands join the app, and the help lists them in this order


def main() -> None:
    """Run a command. Bad input exits with 2."""
    launch(_run)


def _run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainWarning())
    logging.getLogger("calinet_peft").addHandler(handler)
    try:
        app(prog_name="calinet")
    except CaliNetError as error:
        print("Error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        sys.exit(2)


class _PlainWarning(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"Warning: {printable(record.getMessage())}"
