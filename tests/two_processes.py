"""Launch two processes on loopback. Run as a script, this is a user's program, and each process notes what it saw."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import short_runs
import torch

import tiny
from calinet_peft import CaliNetError, assess, evaluate
from calinet_peft.editing.paper import training as paper
from calinet_peft.editing.values import mending, teaching
from calinet_peft.runtime import hardware, processes


def launch(*arguments, cwd):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    settings = {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": loopback, "HF_HUB_OFFLINE": "1"}
    options = f"--multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port}".split()
    command = [sys.executable, "-m", "accelerate.commands.launch", *options, *map(str, arguments)]
    environment = os.environ | settings | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, cwd=cwd, env=environment, stdout=-1, stderr=-1, text=True) as launcher:
        try:
            printed = launcher.communicate(timeout=600)
        except subprocess.TimeoutExpired:  # a deadlock: the launcher passes this on to its processes
            launcher.send_signal(signal.SIGTERM)
            raise
    return subprocess.CompletedProcess(command, launcher.returncode, *printed)


def measured(function, facts=short_runs.FACTS, **options):
    options |= {"tokenizer": tiny.tokenizer("bart"), "templates": short_runs.TEMPLATES, "progress": False}
    return function(tiny.model("bart"), facts, **options).to_dict()


def watched(family="gpt2", depth=tiny.LAYERS, **options):
    """A run's report and slots, the rows that it read, the subjects that it taught, and the paper's batches."""
    model, taught, batches = tiny.model(family, depth=depth), [], []
    rows, loss = short_runs.rows_read(model), paper.functional.cross_entropy
    module, name = (teaching, "teach_facts") if depth == tiny.DEEP else (mending, "_with_tokens")
    teach = getattr(module, name)

    def noting(*args):
        taught.extend(subject for subject in (getattr(e, "edit", e).subject for e in args[-1]) if subject not in taught)
        return teach(*args)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(module, name, noting)
        spy = SimpleNamespace(cross_entropy=lambda *args: batches.append(args[1].tolist()) or loss(*args))
        monkeypatch.setattr(paper, "functional", spy)
        result = short_runs.run(family, model, **options)
    slots = {name: weight.tolist() for name, weight in result.model.named_parameters() if "calinet_" in name}
    return {"report": result.to_dict(), "slots": slots, "rows": rows, "taught": taught, "batches": batches}


def failure(depth=tiny.LAYERS, **options):
    model = tiny.model("gpt2", depth=depth)
    with pytest.raises((CaliNetError, MemoryError, KeyboardInterrupt)) as error:
        short_runs.run(model=model, distributed=True, **options)
    tiny.assert_untouched(model, "gpt2", depth)
    return f"{error.type.__name__}: {error.value}"


@contextlib.contextmanager
def failing(here, *where):
    with pytest.MonkeyPatch.context() as monkeypatch:
        if here:
            short_runs.stop_at(monkeypatch, *where)
        yield


def main(rank):
    short_runs.shorten(pytest.MonkeyPatch())
    short_runs.configure(pytest.MonkeyPatch(), code_steps=4, relay_steps=2, code_batches=1, value_steps=20)
    hardware.bf16_is_fast = lambda device: False
    processes.BYTES_AT_ONCE = 1000  # so that an adapter travels in many pieces
    seen = {"assess": measured(assess, distributed=True), "evaluate": measured(evaluate, distributed=True)}
    if rank == 0:  # while the other waits for it
        seen["assess alone"] = measured(assess)
    torch.distributed.barrier()

    os.environ["CALINET_CACHE"] = f"caches/alone-{rank}"
    seen["alone"] = watched(recipe="paper") if rank else watched(depth=tiny.DEEP)
    if rank == 1:
        seen["tokens alone"] = watched()
    os.environ["CALINET_CACHE"] = f"caches/together-{rank}"  # as on two machines
    seen["auto"] = watched(depth=tiny.DEEP, distributed=True, output=f"auto-{rank}")
    seen["tokens"] = watched(distributed=True)
    seen["through the model"] = watched("bert", layers=0, facts=short_runs.FACTS[1:], distributed=True)
    seen["paper"] = watched(recipe="paper", distributed=True)

    seen["other facts"] = failure(facts=short_runs.FACTS[rank:])
    seen["output in use"] = failure(output="auto-0")
    with failing(rank == 1, "keys", 1, MemoryError("no room")):
        seen["error"] = failure(tiny.DEEP, output="resumed")
    with failing(rank == 1, "values", 1):
        seen["interrupt"] = failure(tiny.DEEP, output="resumed")
    seen["resumed"] = watched(depth=tiny.DEEP, distributed=True, output="resumed")
    with failing(rank == 0, "slots", 9):
        failure(recipe="paper", output="resumed-paper")
    seen["resumed paper"] = watched(recipe="paper", distributed=True, output="resumed-paper")

    Path(f"{rank}.json").write_text(json.dumps(seen))
    with pytest.MonkeyPatch.context() as monkeypatch:
        if rank == 1:  # with a status that the launcher takes for success, and so leaves the other running
            monkeypatch.setattr("calinet_peft.api.calibrating.checkpointed", lambda *_: os._exit(0))
        Path("0.json").write_text(json.dumps(seen | {"death": failure()}))


if __name__ == "__main__":
    main(int(os.environ["RANK"]))
