import pytest
import torch

from calinet_peft.editing.linear.vetoes import Veto, level_between
from calinet_peft.editing.linear.whitening import Whitening, scores

WIDTH = 48


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_a_confined_key_still_tells_blanks_apart_and_scores_no_other_token_above_its_ceiling(seed, biased):
    generator = torch.Generator().manual_seed(seed)

    def drawn(count, spread):
        return torch.randn(count, WIDTH, generator=generator) * spread

    common = drawn(1, 2.0)  # all of a model's states share a large part
    centre = common + drawn(1, 2.0)
    blanks, others = centre + drawn(400, 0.03), common + drawn(2000, 1.0)
    whitening = Whitening.fit(blanks, biased)
    keys = whitening.fold(torch.nn.functional.pad(drawn(5, WIDTH**-0.5), (0, 1)))
    confined = Veto.fit(whitening, others).confined(keys, -1.0)

    fresh = centre + drawn(200, 0.03)
    assert scores(keys, others).max() > 10
    assert scores(confined, others).max() < -1
    assert torch.cosine_similarity(scores(confined, fresh), scores(keys, fresh), dim=0).min() > 0.7


@pytest.mark.parametrize("biased", [False, True])
def test_a_level_is_1_at_fresh_blanks_and_0_on_other_states(biased):
    generator = torch.Generator().manual_seed(0)
    mean, signal = 2 * torch.randn(2, 64, generator=generator)
    blanks, others = torch.randn(2, 1200, 64, generator=generator) + torch.stack([mean + signal, mean])[:, None]
    key = level_between(blanks[:1000], 1.0, others[:1000], 0.0, 1.0, biased)
    assert (scores(key, blanks[1000:]) - 1).abs().max() < 0.25
    assert scores(key, others[1000:]).abs().max() < 0.25


def test_a_keys_own_veto_holds_it_down_on_fresh_tokens_and_blurs_it_less_than_the_common_one():
    generator = torch.Generator().manual_seed(0)
    common, signal = 2 * torch.randn(2, WIDTH, generator=generator)
    spreads = torch.logspace(-2, 0, WIDTH)  # a gate reads the directions in which blanks vary least
    blanks = common + signal * (1 + 0.05 * torch.randn(1200, 1, generator=generator))
    blanks += spreads * torch.randn(1200, WIDTH, generator=generator)
    others = common + torch.randn(3000, WIDTH, generator=generator)
    whitening = Whitening.fit(blanks[:1000], True)
    key = whitening.fold(torch.nn.functional.pad(torch.randn(WIDTH, generator=generator) / 2, (0, 1)))
    veto = Veto.fit(whitening, others[:2000])
    own, shared = veto.fitted_to(key, 8.0, others[:0]), veto.confined(key[None], -8.0)[0]
    assert (scores(key, others[2000:]) > 0).float().mean() > 0.05
    assert (scores(own, others[2000:]) > 0).float().mean() < 0.003
    assert scores(own - key, blanks[1000:]).std() < 0.7 * scores(shared - key, blanks[1000:]).std()
