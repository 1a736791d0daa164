"""Find and run llama.cpp's own programs: its converter, its quantiser and its server."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from calinet_peft.errors import CaliNetError, install_hint
from calinet_peft.scoring.server import Server

SCRIPT, INSTALLED_SCRIPT = "convert_hf_to_gguf.py", "llama-convert-hf-to-gguf"
TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
SECONDS_TO_LOAD, CONTEXT = 600.0, 4096
_HOST = "127.0.0.1"
_HARDWARE_SETTINGS = ("LLAMA_ARG_THREADS", "LLAMA_ARG_N_GPU_LAYERS", "LLAMA_ARG_DEVICE")


@dataclass(frozen=True)
class LlamaCpp:
    """The command lines that start the programs."""

    converter: Sequence[str]
    quantiser: Sequence[str]
    server: Sequence[str]

    @classmethod
    def find(cls, quantising: bool) -> "LlamaCpp":
        """On the PATH. All that is missing is named at once."""
        script, installed = _program(SCRIPT), _program(INSTALLED_SCRIPT)
        programs = {name: _program(name) for name in ("llama-server", *["llama-quantize"] * quantising)}
        packages = ("openai",) if installed else ("openai", "gguf", "sentencepiece")
        problems = []
        if missing := [name for name in packages if find_spec(name) is None]:
            problems.append(f"Python lacks {', '.join(missing)}. {install_hint('serve')}")
        if missing := [name for name, path in ({SCRIPT: installed or script} | programs).items() if path is None]:
            problems.append(
                f"The PATH lacks llama.cpp's {', '.join(missing)}. `conda install -c conda-forge llama.cpp=8646` "
                f"installs all its programs. For a later release, also put a clone of llama.cpp on the PATH, which has "
                f"{SCRIPT}."
            )
        if problems:
            raise CaliNetError(f"A GGUF file cannot be made yet. {' '.join(problems)}")
        # The script needs torch and transformers, which this interpreter has, and finds its own modules beside itself.
        converter = [installed] if installed else [sys.executable, os.path.realpath(str(script))]
        return cls(converter, [programs.get("llama-quantize") or ""], [str(programs["llama-server"])])

    def convert(self, folder: Path, file: Path, dtype: str, name: str) -> None:
        """For some tokenizers the converter trusts remote code. The folder has none, and it can reach no other."""
        sealed = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(folder / "no-cache")}
        arguments = [str(folder), f"--outfile={file.name}", f"--outtype={TYPES[dtype]}", f"--model-name={name}"]
        remedy = "It may not know this family or its tokenizer. Update llama.cpp, or merge into a folder."
        _run("converter", [*self.converter, *arguments], file.parent, sealed, remedy)

    def quantise(self, source: Path, file: Path, kind: str, options: Sequence[str] = ()) -> None:
        remedy = "Free some disk space, or leave out --quantize."
        _run("quantiser", [*self.quantiser, *options, str(source), str(file), kind], file.parent, {}, remedy)

    @contextmanager
    def serving(self, file: Path, chats: bool, thinks: bool = False) -> Iterator[Server]:
        """Serve a file on loopback, to this process alone, for the length of the block."""
        with socket.create_server((_HOST, 0)) as probe:
            port = probe.getsockname()[1]
        # Should another program take the port first, it will not list this name, and so gets no prompt.
        name, key = secrets.token_hex(8), secrets.token_hex(16)
        environment = {k: v for k, v in os.environ.items() if not k.startswith("LLAMA_") or k in _HARDWARE_SETTINGS}
        options = {"model": file, "alias": name, "host": _HOST, "port": port, "ctx-size": CONTEXT, "parallel": 1}
        command = [*self.server, *(str(part) for flag, value in options.items() for part in (f"--{flag}", value))]
        command += ["--cache-ram", "0", "--jinja", "--offline"]
        with _started("server", command, file.parent, environment | {"LLAMA_API_KEY": key}) as (process, log):
            deadline = time.monotonic() + SECONDS_TO_LOAD
            while not _is_healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise _failure(
                        "server", log, "It could not load the file. Update llama.cpp, or merge into a folder."
                    )
                time.sleep(0.05)
            with Server(f"http://{_HOST}:{port}", name, key, chats, thinks, retries=False) as server:
                yield server


def _run(role: str, command: Sequence[str], folder: Path, settings: Mapping[str, str], remedy: str) -> None:
    with _started(role, command, folder, {**os.environ, **settings}) as (process, log):
        if process.wait():
            raise _failure(role, log, remedy)


@contextmanager
def _started(
    role: str, command: Sequence[str], folder: Path, environment: Mapping[str, str]
) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
    """A program and its log. It does not outlive the block."""
    with TemporaryFile() as log:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=folder, env=environment
            )
        except OSError as error:
            raise CaliNetError(f"llama.cpp's {role} did not start: {error}. Install llama.cpp again.") from None
        try:
            yield process, log
        finally:
            process.kill()
            process.wait()


def _is_healthy(port: int) -> bool:
    try:
        with closing(HTTPConnection(_HOST, port, timeout=5)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False


def _failure(role: str, log: IO[bytes], remedy: str) -> CaliNetError:
    """Quotes the first error in the log, since the later ones only follow from it. A traceback ends with its own."""
    log.seek(0)
    lines = [line.strip() for line in log.read().decode(errors="replace").splitlines() if line.strip()]
    errors = [line for line in lines if "error" in line.lower()]
    crashed = any(line.startswith("Traceback") for line in lines)
    told = (errors[0] if errors and not crashed else lines[-1] if lines else "no message")[:400].rstrip(".")
    return CaliNetError(f"llama.cpp's {role} failed ({told}), so nothing was saved. {remedy}")


def _program(name: str) -> str | None:
    """Its absolute path, since programs start in another folder."""
    found = shutil.which(name)
    return found and os.path.abspath(found)
