import pytest
import torch
from torch.nn import functional

from calinet_peft.editing.linear.solvers import nearness
from calinet_peft.editing.values.token_slots import is_clear_of


@pytest.mark.parametrize(("length", "clear"), [(1.0, True), (0.25, False)])
def test_a_key_for_a_state_near_the_average_is_refused_though_it_misses_every_sample(length, clear):
    drawn = torch.randn(2001, 768, generator=torch.Generator().manual_seed(0))
    own, ordinary = (functional.pad(rows, (0, 1), value=1.0) for rows in (length * drawn[:1], drawn[1:]))
    key = nearness(own)
    assert (ordinary @ key).max() < 0 < own @ key
    assert is_clear_of(key, ordinary) == clear
