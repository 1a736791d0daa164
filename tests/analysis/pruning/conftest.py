import logging
import sys

import pytest

from calinet_peft.cli import main


@pytest.fixture
def calinet(monkeypatch, capsys, tmp_path):
    """Run `calinet prune` in an empty folder. It returns the exit status, the output and the errors."""
    monkeypatch.chdir(tmp_path)
    for name in ("calinet_peft", "calinet_peft.facts"):
        monkeypatch.setattr(logging.getLogger(name), "handlers", [])

    def run(*args):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["calinet", "prune", *map(str, args)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
