"""A folder that is written over holds the old result or the new one, wherever its writer stops."""

import itertools
import os

import kills
import pytest

from calinet_peft import CaliNetError
from calinet_peft.models.hub import Source
from calinet_peft.storage import claimed

MINE = {"notes.txt": b"mine", "extra/mine.txt": b"mine too"}
OLD = {"config.json": b"old", "weights": b"old", "shard": b"old", "templates/a": b"old"} | MINE
NEW = {"config.json": b"new", "weights": b"new", "tokenizer": b"new", "extra/b": b"new"} | MINE

needs_links = pytest.mark.skipif(os.name == "nt", reason="needs symbolic links")


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def write_over(folder):
    with claimed(folder) as workspace, workspace.draft() as draft:
        workspace.publish(fill(draft, dict(NEW.items() - MINE.items())), ["shard", "templates", "never there"])


def refuse(*_, **__):
    raise PermissionError("This file system has no links")


def assert_settled(folder):
    assert kills.visible(folder) in (OLD, NEW)
    assert not [path for path in folder.rglob("*") if path.is_symlink() or path.name.startswith(".calinet-")]


@needs_links
@pytest.mark.parametrize("hard_links", [True, False])
def test_after_a_kill_any_reader_finds_one_whole_result_and_the_next_run_keeps_it(hard_links, tmp_path, monkeypatch):
    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    folder = fill(tmp_path / "out", OLD)
    with kills.copies(folder, tmp_path / "killed") as killed:
        write_over(folder)
    found = [kills.visible(copy) for copy in killed]
    assert [files for files, _ in itertools.groupby(found)] == [OLD, NEW]
    for copy, files in zip([*killed, folder], [*found, NEW], strict=True):
        with claimed(copy):
            assert kills.visible(copy) == files
        assert_settled(copy)


def test_without_links_no_mixture_has_a_config_and_loading_makes_it_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "symlink", refuse)
    folder = fill(tmp_path / "out", OLD)
    with kills.copies(folder, tmp_path / "killed") as killed:
        write_over(folder)
    assert kills.visible(folder) == NEW
    mixed = [copy for copy in killed if kills.visible(copy) not in (OLD, NEW)]
    assert {(copy / "config.json").exists() for copy in mixed} == {False}
    assert {Source.of(str(copy)).file("config.json").read_bytes() for copy in mixed} == {b"old", b"new"}
    for copy in mixed:
        assert_settled(copy)


@needs_links
def test_the_run_that_tidies_up_may_be_killed_too(tmp_path):
    folder = fill(tmp_path / "out", OLD)
    with kills.copies(folder, tmp_path / "killed") as killed:
        write_over(folder)
    turn = [kills.visible(copy) for copy in killed].index(NEW)
    for copy, files in ((killed[turn - 1], OLD), (killed[turn], NEW)):
        with kills.copies(copy, tmp_path / f"again-{copy.name}") as again, claimed(copy):
            pass
        for second in again:
            assert kills.visible(second) == files
            with claimed(second):
                assert kills.visible(second) == files


@pytest.mark.parametrize("links", [True, False])
def test_ctrl_c_at_any_step_leaves_one_whole_result_in_plain_files(links, tmp_path, monkeypatch):
    if not links:
        monkeypatch.setattr(os, "symlink", refuse)
    for last in itertools.count():
        folder, steps = fill(tmp_path / str(last), OLD), itertools.count()

        def interrupt(steps=steps, last=last):
            if next(steps) == last:
                raise KeyboardInterrupt

        try:
            with kills.at_every_step(interrupt):
                write_over(folder)
            break
        except KeyboardInterrupt:
            assert kills.visible(folder) in (OLD, NEW)
            assert not any(path.is_symlink() for path in folder.rglob("*"))
    assert last > len(NEW)


def test_the_folder_itself_stays_so_it_may_be_the_current_one(tmp_path, monkeypatch):
    monkeypatch.chdir(fill(tmp_path, OLD))
    write_over(".")
    assert sorted(os.listdir()) == ["config.json", "extra", "notes.txt", "tokenizer", "weights"]


def test_a_folder_in_a_files_place_stops_the_whole_replacement(tmp_path):
    before = kills.visible(fill(tmp_path, OLD | {"tokenizer/mine": b"mine"}))
    with pytest.raises(CaliNetError, match="tokenizer is a folder"):
        write_over(tmp_path)
    assert kills.visible(tmp_path) == before


@needs_links
def test_tidying_takes_no_file_from_behind_a_link(tmp_path):
    elsewhere = fill(tmp_path / "elsewhere", MINE)
    (tmp_path / "out" / ".calinet-replacing").mkdir(parents=True)
    (tmp_path / "out" / ".calinet-replacing" / "old").symlink_to(elsewhere)
    with claimed(tmp_path / "out"):
        assert (kills.visible(elsewhere), kills.visible(tmp_path / "out")) == (MINE, {})
