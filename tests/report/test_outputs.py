import json
import sys
from pathlib import Path

import pytest

from calinet_peft import CaliNetError
from calinet_peft.cli.outputs import Outputs


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("facts.csv").write_text("mine")
    Path("link.csv").symlink_to("facts.csv")
    Path("twin.csv").hardlink_to("facts.csv")
    Path("earlier").mkdir()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"csv": "facts.csv"}, "--csv names facts.csv, which this command reads"),
        ({"csv": "link.csv"}, "which this command reads"),
        ({"json": "twin.csv"}, "which this command reads"),
        ({"json": "earlier/calibration.json"}, "a file of the model"),
        ({"html": "out", "csv": "earlier/../out"}, "--csv names earlier/../out, which collides with --html"),
        ({"html": "out", "csv": "out/facts.csv"}, "--csv names out/facts.csv, which collides with --html"),
        ({"html": "new/fixed"}, "where the adapter's folder goes"),
        ({"html": "new"}, "where the adapter's folder goes"),
        ({"html": "new/fixed/README.md"}, "a file of the adapter"),
        ({"csv": "new/fixed/calibration.json"}, "a file of the adapter"),
    ],
)
def test_collisions_are_refused_even_with_overwrite(files, message):
    paths = {flag: Path(name) for flag, name in files.items()}
    with pytest.raises(CaliNetError, match=message):
        Outputs(**paths, inputs=("earlier", "facts.csv", None), folder=Path("new/fixed")).check(overwrite=True)


def test_a_file_that_exists_needs_overwrite():
    Outputs(html=Path("facts.csv")).check(overwrite=True)
    with pytest.raises(CaliNetError, match="exists already"):
        Outputs(html=Path("facts.csv")).check(overwrite=False)


def test_outputs_may_lie_in_the_adapters_folder(made, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["/somewhere/bin/calinet", "calibrate", "tiny/model", "my facts.csv"])
    files = [Path("fixed", name) for name in ("result.json", "report.html", "facts.csv")]
    outputs = Outputs(*files, inputs=("tiny/model", "facts.csv"), folder=Path("fixed"))
    outputs.check(overwrite=False)
    outputs.show(made.mixed(), overwrite=False)
    stored, page, sheet = (file.read_text("utf-8") for file in files)
    assert len(json.loads(stored)["facts"]) == len(sheet.splitlines()) - 1 == 6
    assert "<pre>calinet calibrate tiny/model &#39;my facts.csv&#39;</pre>" in page


def test_no_output_replaces_a_file_of_a_model_or_joins_a_folder_of_facts():
    for name in ("earlier/config.json", "earlier/tokenizer.json", "tables/a.csv"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("mine")
    for name, message in [
        ("earlier/config.json", "a file of the model"),
        ("earlier/tokenizer.json", "a file of the model"),
        ("tables/a.csv", "among the tables"),
        ("tables/new/result.json", "among the tables"),
    ]:
        with pytest.raises(CaliNetError, match=message):
            Outputs(Path(name), inputs=("earlier", "tables")).check(overwrite=True)
    Outputs(Path("earlier/result.json"), Path("tables/page.html"), inputs=("earlier", "tables")).check(overwrite=False)
