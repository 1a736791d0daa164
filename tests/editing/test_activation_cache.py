"""States that go to disk are the same states."""

import pytest
import short_runs
import torch
from hypothesis import given
from hypothesis import strategies as st

from calinet_peft import CaliNetError
from calinet_peft.editing import activation_cache


def on_disk(tensor):
    return not tensor.untyped_storage().resizable()


@given(st.lists(st.integers(0, 9), min_size=1, max_size=8), st.sampled_from([torch.float32, torch.int64, torch.bool]))
def test_a_cache_gives_back_its_rows_in_order_and_keeps_few_in_memory(sizes, dtype):
    batches = [torch.arange(start, start + size * 3).view(size, 3).to(dtype) for start, size in enumerate(sizes)]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(activation_cache, "MOST_IN_MEMORY", 60)
        cache = activation_cache.ActivationCache()
        for batch in batches:
            cache.append(batch)
        whole = activation_cache.joined(cache.parts)
    assert torch.equal(whole, torch.cat(batches))
    assert on_disk(whole) == (whole.nbytes > 60)
    assert sum(part.nbytes for part in cache.parts if not on_disk(part)) <= 60


@pytest.mark.parametrize("shape", [(), (2, 3), (22, 3)])
def test_a_copy_is_its_own_and_lies_on_disk_if_it_is_large(shape, monkeypatch):
    monkeypatch.setattr(activation_cache, "MOST_IN_MEMORY", 50)
    table = torch.ones(shape)
    copy = activation_cache.copied(table)
    table.zero_()
    assert torch.equal(copy, torch.ones(shape))
    assert on_disk(copy) == (copy.nbytes > 50)


def test_a_full_disk_is_named_with_its_remedy(monkeypatch):
    def full():
        raise OSError("No space left on device")

    monkeypatch.setattr(activation_cache, "MOST_IN_MEMORY", 0)
    monkeypatch.setattr(activation_cache, "TemporaryFile", full)
    with pytest.raises(CaliNetError, match=r"No space left.*TMPDIR"):
        activation_cache.joined([torch.ones(2, 2)])


def test_a_run_on_disk_gives_the_same_adapter_even_if_resumed(monkeypatch, tmp_path):
    short_runs.shorten(monkeypatch)
    files, make = [], activation_cache.TemporaryFile
    monkeypatch.setattr(activation_cache, "TemporaryFile", lambda: files.append(1) or make())
    expected = short_runs.run(recipe="paper").settings["weights_sha256"]
    assert not files
    monkeypatch.setattr(activation_cache, "MOST_IN_MEMORY", 200)
    short_runs.interrupted("slots", 3, recipe="paper", output=tmp_path / "fixed")
    assert short_runs.run(recipe="paper", output=tmp_path / "fixed").settings["weights_sha256"] == expected
    assert files
