import pytest
import torch

from calinet_peft.editing.codes import MOST_SUBJECTS, SIZE, code_vector


def cosines(numbers):
    """Of each code with each, less the 1 of each with itself."""
    vectors = torch.stack([code_vector(number) for number in numbers])
    return vectors @ vectors.T - torch.eye(len(vectors))


@pytest.mark.parametrize(
    ("numbers", "most"), [(range(SIZE), 0.0), (range(4096), 0.125), (range(0, MOST_SUBJECTS, 31), 0.25)], ids=str
)
def test_codes_have_a_norm_of_one_and_the_first_differ_most(numbers, most):
    found = cosines(numbers)
    assert found.diag().abs().max() < 1e-5
    assert found.max() == pytest.approx(most, abs=1e-5)
    assert most or found.min() == pytest.approx(0, abs=1e-5)
