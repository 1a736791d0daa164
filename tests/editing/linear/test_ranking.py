import pytest
import torch
from torch.nn import functional

from calinet_peft.editing.linear.ranking import Pool, Ranking, fit_rankings
from calinet_peft.editing.linear.whitening import Whitening, scores

WIDTH = 32


def drawn(*counts, width=WIDTH, seed=0):
    return torch.randn(sum(counts), width, generator=torch.Generator().manual_seed(seed)).split(counts)


def unchanged(width):
    return Whitening(functional.pad(torch.eye(width), (0, 1)), functional.pad(torch.ones(1), (width, 0)))


def ranking(own, near, **more):
    whitening = unchanged(own.shape[1])
    return Ranking(whitening(own), whitening(own) - whitening(near), **more)


def fit(own, near, *pools, slack=0.3, **options):
    return fit_rankings([ranking(own, near)], pools, unchanged(own.shape[1]), slack, **options)[0]


@pytest.mark.parametrize("seed", range(3))
def test_a_key_with_a_ceiling_keeps_off_all_other_tokens_even_if_its_own_are_like_them(seed):
    own, near, pool = drawn(40, 40, 3000, seed=seed)
    own, near = 0.3 + 0.3 * own, 0.3 * near
    assert scores(fit(own, near, Pool(pool)), pool).max() > 0
    assert scores(fit(own, near, Pool(pool), ceiling=-0.6), pool).max() < -0.59


@pytest.mark.parametrize("seed", range(3))
def test_mining_goes_on_while_a_key_fires_on_common_tokens(seed):
    """Many tokens are alike, so one round may find only one kind of them."""
    (own, near, pool), axes = (0.02 * each for each in drawn(40, 40, 2000, seed=seed)), 10 * torch.eye(WIDTH)
    own += axes[0]
    for kind, rows in enumerate(pool[:300].split(50), start=1):
        rows += (1 - kind / 40) * axes[0] + 3 * axes[kind]
    pool[300:] -= 2 * axes[0]
    hasty, key = (fit(own, near, Pool(pool), slack=0.003, **limit) for limit in ({"most_rounds": 3}, {}))
    assert (scores(hasty, pool) > 0).sum() > 50
    assert scores(key, pool).max() < 0 < scores(key, own).min()


def test_a_wider_margin_keeps_a_key_off_more_tokens_that_it_has_not_met():
    own, near, pool, unmet = drawn(40, 40, 600, 20_000)
    own, near = 1 + 0.1 * own, 0.5 + 0.1 * near
    narrow, wide = (fit(own, near, Pool(pool, margin)) for margin in (1.0, 4.0))
    assert scores(wide, unmet).max() < scores(narrow, unmet).max() - 0.5
    assert scores(wide, own).min() > 0


def test_many_near_names_do_not_narrow_the_margin_on_ordinary_tokens():
    own, near, ordinary, names = drawn(40, 40, 2000, 20_000, width=256)
    names[:, 128:] *= 0.1
    own, near, ordinary, names = 1 + 0.1 * own, 0.5 + 0.1 * near, Pool(0.2 + ordinary, 6.0), Pool(0.7 + 0.5 * names)
    few, many = (scores(fit(own, near, ordinary, *more), ordinary.states).max() for more in ([], [names]))
    assert many < few + 0.2


@pytest.mark.parametrize("seed", range(3))
def test_a_key_is_the_same_whatever_is_fitted_beside_it_and_however_its_pools_are_held(seed, monkeypatch):
    own, other, near, ordinary, names = drawn(40, 40, 40, 600, 100, seed=seed)
    own, other, near = 0.6 + 0.2 * own, -0.5 + 0.2 * other, 0.2 * near
    alone = fit_rankings([ranking(own, near, pools=[Pool(names)])], [Pool(ordinary)], unchanged(WIDTH), 0.3)[0]
    monkeypatch.setattr("calinet_peft.editing.linear.ranking.STATES_AT_ONCE", 64)
    rankings = [ranking(other, near), ranking(own, near, exempt=[torch.arange(0), torch.arange(40)])]
    _, beside = fit_rankings(rankings, [Pool(ordinary), Pool(torch.cat([own, names]))], unchanged(WIDTH), 0.3)
    torch.testing.assert_close(beside, alone, rtol=0, atol=1e-3)
