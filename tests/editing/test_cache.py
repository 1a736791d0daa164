"""The user's cache spares a later run work, changes no result, and holds no fact."""

import shutil
from itertools import cycle

import pytest
import short_runs
import torch
from safetensors.torch import load_file

import tiny
from calinet_peft.editing.cache import Cache

FACTS = [
    ("Zorvia", "capital", "Obdura"),
    {"subject": "Quilla Bex", "prompt": "[X] has Mirkvale as", "object": "Drumna"},
]


def run(cache, facts=FACTS):
    """The adapter's digest, and how many rows the model read."""
    model = tiny.model("gpt2", depth=tiny.DEEP)
    rows = short_runs.rows_read(model)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("CALINET_CACHE", str(cache))
        monkeypatch.setattr("calinet_peft.runtime.hardware.bf16_is_fast", lambda device: False)
        short_runs.smallest(monkeypatch, recognition=2.0)  # a random model would take a prompt for any relation
        # The estimate of memory reads fewer rows if it sees an entry, even a damaged one.
        return short_runs.run(model=model, facts=facts, check_memory=False).settings["weights_sha256"], len(rows)


def entries(cache):
    return {file.relative_to(cache): file for file in sorted(cache.rglob("*")) if file.is_file()}


@pytest.fixture(scope="module")
def cold(tmp_path_factory):
    """A cache that one run has filled, and what that run gave."""
    cache = tmp_path_factory.mktemp("cache")
    return cache, *run(cache)


def test_a_second_run_reads_the_cache_and_gives_the_same_weights(cold):
    cache, digest, rows = cold
    written = {name: file.stat().st_ino for name, file in entries(cache).items()}
    again, fewer = run(cache)
    assert len(written) == 7  # the six parts of the profile, and the gate that is no row's own
    assert again == digest
    assert fewer < 0.8 * rows
    assert {name: file.stat().st_ino for name, file in entries(cache).items()} == written


def test_damaged_entries_count_as_missing_and_are_written_again(cold, tmp_path):
    cache, digest, rows = cold
    damages = [lambda data: data[:-9], lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda data: b""]
    for file, damage in zip(entries(shutil.copytree(cache, tmp_path / "copy")).values(), cycle(damages)):
        file.write_bytes(damage(file.read_bytes()))
    assert run(tmp_path / "copy") == (digest, rows)
    for name, file in entries(cache).items():
        torch.testing.assert_close(load_file(tmp_path / "copy" / name), load_file(file), rtol=0, atol=0)


def test_a_run_that_cannot_write_there_says_so_once_and_gives_the_same_weights(cold, tmp_path, caplog):
    (tmp_path / "file").touch()
    assert run(tmp_path / "file" / "cache") == cold[1:]
    assert caplog.text.count("set CALINET_CACHE") == 1


def test_no_word_of_a_fact_is_in_the_cache(cold):
    held = b"".join(bytes(name) + file.read_bytes() for name, file in entries(cold[0]).items()).lower()
    assert b"capital" in held  # text is stored as it is, so a fact would show
    assert not [word for word in (b"zorvia", b"obdura", b"quilla", b"mirkvale", b"drumna") if word in held]


def test_other_facts_of_the_same_relation_give_the_very_same_cache(cold, tmp_path):
    run(tmp_path, [("Estia", "capital", "Dun"), {"subject": "Ob", "prompt": "[X] is fond of", "object": "otter"}])
    ours, theirs = ({name: load_file(file) for name, file in entries(cache).items()} for cache in (cold[0], tmp_path))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_an_entry_serves_only_its_own_model_and_release(tmp_path, monkeypatch):
    monkeypatch.setenv("CALINET_CACHE", str(tmp_path))
    Cache("model", "release").write("entry", [1, 2], [])
    assert Cache("model", "release").read("entry", []) == [1, 2]
    assert Cache("model", "release").read("other", []) is None
    assert Cache("other", "release").read("entry", []) is None
    assert Cache("model", "other").read("entry", []) is None
