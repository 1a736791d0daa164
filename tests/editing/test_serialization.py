import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from calinet_peft.editing.serialization import load_nested, save_nested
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
        save_nested(Path(folder, "work"), [value], STAMP, [Prediction])
        assert repr(load_nested(Path(folder, "work"), STAMP, [Prediction])) == repr([value])


def test_tensors_come_back_bit_for_bit(tmp_path):
    tensors = [torch.rand(3, 4).T, torch.rand(2).bfloat16(), torch.tensor([True]), torch.tensor(7), torch.zeros(0, 2)]
    save_nested(tmp_path / "work", tensors, STAMP, [])
    torch.testing.assert_close(load_nested(tmp_path / "work", STAMP, []), tensors, rtol=0, atol=0)


@pytest.mark.parametrize(("stamp", "classes"), [({"run": "two"}, [Prediction]), (STAMP, [])])
def test_another_stamp_or_an_unlisted_class_is_not_read(stamp, classes, tmp_path):
    save_nested(tmp_path / "work", Prediction("a", "b"), STAMP, [Prediction])
    assert load_nested(tmp_path / "work", stamp, classes) is None
