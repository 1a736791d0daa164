import pytest
import torch
from torch.nn import functional

from calinet_peft.editing.linear.solvers import Lot, Pool, fit_key, fit_lots, least_correction, logistic_regression
from calinet_peft.editing.linear.whitening import Whitening

WIDTH = 32


@pytest.mark.parametrize("seed", range(3))
def test_a_key_with_a_ceiling_keeps_off_all_other_tokens_even_if_its_own_are_like_them(seed):
    generator = torch.Generator().manual_seed(seed)

    def drawn(count, spread, centre=0.0):
        return functional.pad(centre + spread * torch.randn(count, WIDTH, generator=generator), (0, 1), value=1.0)

    own, pool = drawn(40, 0.3, 0.3), drawn(3000, 1.0)
    contrasts = own - drawn(40, 0.3)
    assert (pool @ fit_key(own, contrasts, Pool.of(pool), 0.3)).max() > 0
    assert (pool @ fit_key(own, contrasts, Pool.of(pool), 0.3, ceiling=-0.6)).max() < -0.59


@pytest.mark.parametrize("seed", range(3))
def test_mining_goes_on_while_a_key_fires_on_common_tokens(seed):
    """Many tokens are alike, so one round may find only one kind of them."""
    drawn = torch.randn(2080, WIDTH, generator=torch.Generator().manual_seed(seed))
    (own, near, pool), axes = (0.02 * drawn).split([40, 40, 2000]), 10 * torch.eye(WIDTH)
    own += axes[0]
    for kind, rows in enumerate(pool[:300].split(50), start=1):
        rows += (1 - kind / 40) * axes[0] + 3 * axes[kind]
    pool[300:] -= 2 * axes[0]
    own, near, pool = (functional.pad(x, (0, 1), value=1.0) for x in (own, near, pool))
    hasty, key = (fit_key(own, own - near, Pool.of(pool), 0.003, **limit) for limit in ({"most_rounds": 3}, {}))
    assert (pool @ hasty > 0).sum() > 50
    assert (pool @ key).max() < 0 < (own @ key).min()


def test_a_wider_margin_keeps_a_key_off_more_tokens_that_it_has_not_met():
    drawn = torch.randn(20_680, WIDTH, generator=torch.Generator().manual_seed(0))
    own, near, pool, unmet = drawn.split([40, 40, 600, 20_000])
    own, near, pool, unmet = (
        functional.pad(x, (0, 1), value=1.0) for x in (1 + 0.1 * own, 0.5 + 0.1 * near, pool, unmet)
    )
    narrow, wide = (fit_key(own, own - near, Pool.of(pool, margin), 0.3) for margin in (1.0, 4.0))
    assert (unmet @ wide).max() < (unmet @ narrow).max() - 0.5
    assert (own @ wide).min() > 0


@pytest.mark.parametrize("seed", range(3))
def test_a_correction_meets_its_amounts_and_moves_other_states_little(seed):
    drawn = torch.randn(1012, 256, generator=torch.Generator().manual_seed(seed))
    raised, lowered, others = drawn.split([2, 10, 1000])
    amounts = torch.tensor([3.0, -1.0, 2.0, *[0.0] * 9])
    key = least_correction(raised, lowered, amounts)
    assert (torch.cat([raised, -lowered]) @ key > amounts - 0.1).all()
    assert (others @ key).std() < 0.3
    assert not least_correction(raised, lowered, -amounts.abs()).any()


@pytest.mark.parametrize("seed", range(3))
def test_a_pool_gives_the_same_key_however_its_states_are_held(seed):
    drawn = torch.randn(700, WIDTH, generator=torch.Generator().manual_seed(seed))
    own, near, pool = drawn.split([40, 40, 620])
    own, near, pool = (functional.pad(x, (0, 1), value=1.0) for x in (0.6 + 0.2 * own, 0.2 * near, pool))
    plain = Pool.of(pool)
    mixed = Pool(torch.cat([own, pool[:20]]), torch.cat([torch.zeros(40), plain.margins[:20]]), pool[20:])
    torch.testing.assert_close(*(fit_key(own, own - near, each, 0.3) for each in (plain, mixed)), rtol=0, atol=1e-3)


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


def test_many_near_names_do_not_narrow_the_margin_on_ordinary_tokens():
    drawn = torch.randn(22_080, 256, generator=torch.Generator().manual_seed(0))
    own, near, ordinary, names = drawn.split([40, 40, 2000, 20_000])
    names[:, 128:] *= 0.1
    own, near, ordinary, names = (
        functional.pad(x, (0, 1), value=1.0)
        for x in (1 + 0.1 * own, 0.5 + 0.1 * near, 0.2 + ordinary, 0.7 + 0.5 * names)
    )
    alone = Pool.of(ordinary, 6.0)
    keys = (fit_key(own, own - near, pool, 0.3) for pool in (alone, Pool(ordinary, alone.margins, names)))
    few, many = ((ordinary @ key).max() for key in keys)
    assert many < few + 0.2
