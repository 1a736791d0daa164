"""Run a command as one of the several processes that `accelerate launch -m calinet_peft` starts."""

import io
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout

from calinet_peft.errors import CaliNetError

SHARED = ("assess", "calibrate", "evaluate")
_MPI_COUNTS = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")


def launch(main: Callable[[], None]) -> None:
    """The first process prints and writes. The others help in silence, with the commands that can be shared."""
    if not _launched():
        return main()
    from calinet_peft.runtime.processes import is_main, together

    speaks = True
    try:
        with together():
            speaks = is_main()
            if "-" in sys.argv:
                raise CaliNetError("Several processes cannot share standard input. Give the name of a file.")
            if sys.argv[1:] and sys.argv[1] in SHARED:
                return main() if speaks else _help(main)
    except CaliNetError as error:
        if speaks:
            print("Error:", error, file=sys.stderr)
        sys.exit(2)
    if speaks:
        main()


def leave_if_helping() -> None:
    """End a command, once the shared work is done, in every process but the one that prints and writes."""
    from calinet_peft.runtime.processes import is_main

    if not is_main():
        sys.exit(0)


def _launched() -> bool:
    """A cluster may set WORLD_SIZE in every shell of a job. Only a launcher numbers the processes of a machine."""
    counts = [*_MPI_COUNTS, "WORLD_SIZE"] if "LOCAL_RANK" in os.environ else _MPI_COUNTS
    return any(os.environ.get(name, "1") != "1" for name in counts)


def _help(main: Callable[[], None]) -> None:
    """What it would have said on failing goes to the main process, which may not have met the same."""
    said = io.StringIO()
    try:
        with redirect_stdout(said), redirect_stderr(said):
            main()
    except SystemExit as end:
        if end.code:
            raise CaliNetError(said.getvalue().rpartition("Error:")[2].strip() or "It was interrupted.") from None
        raise
