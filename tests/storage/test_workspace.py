"""One writer at a time, and nothing left of a killed one but the work that it can resume from."""

import os
import subprocess
import sys
import tempfile

import kills
import pytest

from calinet_peft import CaliNetError
from calinet_peft.storage import claimed, scratch, write_text

WRITER = """
import sys
from calinet_peft.storage import claimed, scratch
with claimed(sys.argv[1]) as workspace, workspace.draft() as draft, scratch() as temporary:
    workspace.checkpoints.mkdir()
    for folder in (draft, temporary, workspace.checkpoints):
        (folder / "facts").write_text(folder.name)
    print(flush=True)
    input()
"""


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("calinet_peft.storage.workspace.SECONDS_FOR_A_RUN", 0)


def test_a_killed_run_blocks_nobody_and_only_its_checkpoints_stay(tmp_path, monkeypatch, caplog):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", None)
    command = [sys.executable, "-c", WRITER, tmp_path / "fixed"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline()
        with pytest.raises(CaliNetError, match=r"Another run is writing .*fixed"), claimed(tmp_path / "fixed"):
            pass
        with claimed(tmp_path / "other") as other, scratch():
            other.mention_others()
        assert (len(list(tmp_path.rglob("facts"))), caplog.text) == (3, "")
        writer.kill()

    with claimed(tmp_path / "other") as other, scratch():
        other.mention_others()
    assert f"{tmp_path / '.calinet-unfinished-fixed'} holds the facts" in caplog.text
    with claimed(tmp_path / "fixed") as workspace:
        assert list(tmp_path.rglob("facts")) == [workspace.checkpoints / "facts"]
    assert not list(temporary.iterdir())


def test_a_lock_holds_when_its_output_comes_to_exist_and_under_any_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with claimed("runs/fixed"):
        (tmp_path / "runs/fixed/.calinet-unfinished").mkdir(parents=True)
        with pytest.raises(CaliNetError, match="Another run"), claimed(tmp_path / "runs/../runs/fixed"):
            pass
    assert not list(tmp_path.rglob(".calinet-*"))


@pytest.mark.parametrize(("one", "other"), [("a/b", "a-b"), ("x" * 240 + "1", "x" * 240 + "2")], ids=["parts", "long"])
def test_outputs_with_like_names_share_no_workspace(one, other, tmp_path):
    with claimed(tmp_path / one) as first, claimed(tmp_path / other) as second:
        assert first.folder != second.folder


@pytest.mark.skipif(os.name != "posix", reason="needs permissions")
def test_only_its_owner_reads_a_workspace(tmp_path):
    with claimed(tmp_path / "fixed") as workspace:
        assert workspace.folder.stat().st_mode & 0o077 == 0


def test_a_killed_write_leaves_a_whole_file_and_a_draft_that_the_next_write_removes(tmp_path):
    write_text(tmp_path / "out" / "report", "old")
    with kills.copies(tmp_path / "out", tmp_path / "killed") as killed:
        write_text(tmp_path / "out" / "report", "new", overwrite=True)
    assert {(copy / "report").read_text() for copy in killed} == {"old", "new"}
    for copy in killed:
        write_text(copy / "another", "")
        assert sorted(os.listdir(copy)) == ["another", "report"]
