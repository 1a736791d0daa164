import pytest
import torch
from torch.nn import functional

from calinet_peft.editing.linear.solvers import Lot, fit_lots, least_correction, logistic_regression
from calinet_peft.editing.linear.whitening import Whitening

WIDTH = 32


@pytest.mark.parametrize("seed", range(3))
def test_a_correction_meets_its_amounts_and_moves_other_states_little(seed):
    drawn = torch.randn(1012, 256, generator=torch.Generator().manual_seed(seed))
    raised, lowered, others = drawn.split([2, 10, 1000])
    amounts = torch.tensor([3.0, -1.0, 2.0, *[0.0] * 9])
    key = least_correction(raised, lowered, amounts)
    assert (torch.cat([raised, -lowered]) @ key > amounts - 0.1).all()
    assert (others @ key).std() < 0.3
    assert not least_correction(raised, lowered, -amounts.abs()).any()


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("started", [False, True])
def test_lots_of_raw_states_give_the_optimum_for_their_whitened_states(biased, started):
    generator = torch.Generator().manual_seed(0)
    states = 2 + torch.randn(600, WIDTH, generator=generator) * torch.linspace(0.3, 3, WIDTH)
    states[:100] += 0.5
    whitening, start = Whitening.fit(states, biased), torch.randn(WIDTH + 1, generator=generator) if started else None
    key = fit_lots([Lot(states[:100], 1.0), Lot(states[:0], 5.0), Lot(states[100:], -2.0, 1.0)], whitening, 0.02, start)
    own, others = (whitening(states) @ key.requires_grad_()).split([100, 500])
    loss = functional.softplus(-own).mean() + 2 * functional.softplus(1 + others).mean()
    assert torch.autograd.grad(loss + 0.02 * key[:-1].square().sum(), key)[0].norm() < 0.01


def test_a_key_decays_towards_its_prior():
    states = functional.pad(torch.randn(200, WIDTH, generator=torch.Generator().manual_seed(0)), (0, 1), value=1.0)
    weights, prior = states[:, 0].sign() / 200, torch.eye(WIDTH + 1)[1]
    firm, loose = (logistic_regression(states, weights, decay, prior) for decay in (100.0, 1e-3))
    assert (firm - prior)[:-1].norm() < 0.01
    assert loose[0] > 5 * loose[1].abs()
