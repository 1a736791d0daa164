"""The main job, from a copy that is installed outside the checkout."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from calinet_peft import CaliNetError, ProbeCallback, read_facts

ROOT = Path(__file__).resolve().parents[1]
INSTALL = ("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target")
# Runs the installed script as if no extra were there, then says where each of the package's modules came from.
RUN = """
import json, runpy, sys
sys.argv = sys.argv[1:]
extras = "bitsandbytes datasets gguf matplotlib odfdo openai pyarrow xlrd"
sys.modules.update(dict.fromkeys(extras.split()))
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
finally:
    with open("modules.json", "w") as file:
        json.dump([m.__file__ for name, m in sys.modules.items() if name.partition(".")[0] == "calinet_peft"], file)
"""


@pytest.fixture
def wheel(python, tmp_path):
    """Built from a source archive of a copy, so that no stale build folder can supply a file."""
    source = tmp_path / "source"
    shutil.copytree(ROOT / "calinet_peft", source / "calinet_peft", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.cfg", "README.md"):
        shutil.copy(ROOT / name, source)
    python("-m", "build", "--no-isolation", "--outdir", "dist", source)
    return next((tmp_path / "dist").glob("*.whl"))


@pytest.fixture
def git_url():
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        pytest.skip("not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_an_installed_copy_runs_the_main_job(source, request, python, model_folder, facts_file, tmp_path):
    target = tmp_path / "installed"
    python(*INSTALL, target, request.getfixturevalue(source))
    command = (target / "bin" / "calinet", "calibrate", model_folder("t5"), facts_file, "-o", "fixed", "--quiet")
    printed = python("-c", RUN, *command, PYTHONPATH=str(target))

    modules = json.loads((tmp_path / "modules.json").read_text())
    assert {Path(path).is_relative_to(target) for path in modules} == {True}
    assert (target / "calinet_peft" / "py.typed").is_file()
    assert len(list((target / "calinet_peft" / "analysis" / "probes" / "data").glob("*.jsonl"))) == 6
    assert {"Before", "After"} <= set(printed.split())
    assert (tmp_path / "fixed" / "adapter_model.safetensors").is_file()
    report = json.loads((tmp_path / "fixed" / "calibration.json").read_text())
    assert report["after"]["first_wording_match"] > report["before"]["first_wording_match"]


@pytest.mark.parametrize(("package", "reader"), [("odfdo", "ods"), ("xlrd", "xls")])
def test_a_rare_workbook_names_its_extra(package, reader, monkeypatch, tmp_path):
    path = tmp_path / f"facts.{reader}"
    if reader == "ods":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("content.xml", "")
    else:
        path.write_bytes(b"\xd0\xcf\x11\xe0")
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"calinet_peft.facts.readers.workbooks.{reader}", raising=False)
    with pytest.raises(CaliNetError, match=rf"needs {package}.*\[tables\]"):
        read_facts(path)


def test_a_plot_names_its_extra_before_any_training(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(CaliNetError, match=r"needs matplotlib.*\[plots\]"):
        ProbeCallback("blimp", every=1)
