import torch
from torch.nn import functional

from calinet_peft.editing.config import DEFAULT
from calinet_peft.editing.linear.solvers import nearness
from calinet_peft.editing.values.token_slots import narrowed


def states(length):
    drawn = torch.randn(2001, 768, generator=torch.Generator().manual_seed(0))
    return (functional.pad(rows, (0, 1), value=1.0) for rows in (length * drawn[:1], drawn[1:]))


def test_a_key_for_a_state_near_the_average_is_refused_though_it_misses_every_sample():
    own, ordinary = states(0.25)
    key = nearness(own, 0.85)
    assert (ordinary @ key).max() < 0 < own @ key
    assert narrowed(key, own, ordinary, DEFAULT) is None


def test_a_wide_key_is_drawn_in_and_still_fires_on_its_own_state():
    own, ordinary = states(1.0)
    key, halfway = 10 * nearness(own, 0.2), (own + ordinary[:1]) / 2
    found = narrowed(key, own, ordinary, DEFAULT)
    assert halfway @ found < 0 < halfway @ key
    assert own @ found > DEFAULT.key_ramp[1]
