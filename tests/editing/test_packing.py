import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from calinet_peft.editing.packing import read_packed, write_packed
from calinet_peft.evaluation.evaluation_set import Prediction

STAMP = {"run": "one"}
plain = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
trees = st.recursive(
    plain | st.builds(Prediction, st.text(), st.text()),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.integers() | st.text(), inner),
    max_leaves=8,
)


@given(trees)
def test_plain_data_comes_back_as_it_was(value):
    with tempfile.TemporaryDirectory() as folder:
        write_packed(Path(folder, "work"), [value], STAMP, [Prediction])
        assert repr(read_packed(Path(folder, "work"), STAMP, [Prediction])) == repr([value])


def test_tensors_come_back_bit_for_bit(tmp_path):
    tensors = [torch.rand(3, 4).T, torch.rand(2).bfloat16(), torch.tensor([True]), torch.tensor(7), torch.zeros(0, 2)]
    write_packed(tmp_path / "work", tensors, STAMP, [])
    torch.testing.assert_close(read_packed(tmp_path / "work", STAMP, []), tensors, rtol=0, atol=0)


@pytest.mark.parametrize(("stamp", "classes"), [({"run": "two"}, [Prediction]), (STAMP, [])])
def test_another_stamp_or_an_unlisted_class_is_not_read(stamp, classes, tmp_path):
    write_packed(tmp_path / "work", Prediction("a", "b"), STAMP, [Prediction])
    assert read_packed(tmp_path / "work", stamp, classes) is None
