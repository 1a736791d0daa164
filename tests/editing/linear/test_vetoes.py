import pytest
import torch

from calinet_peft.editing.linear.vetoes import Veto, presence_key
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
def test_a_presence_key_is_1_at_fresh_blanks_and_0_on_other_states(biased):
    generator = torch.Generator().manual_seed(0)
    mean, signal = 2 * torch.randn(2, 64, generator=generator)
    blanks, others = torch.randn(2, 1200, 64, generator=generator) + torch.stack([mean + signal, mean])[:, None]
    key = presence_key(blanks[:1000], others[:1000], biased)
    assert (scores(key, blanks[1000:]) - 1).abs().max() < 0.25
    assert scores(key, others[1000:]).abs().max() < 0.25


def test_a_veto_that_spares_a_few_tokens_is_weaker_and_holds_down_the_rest():
    others = torch.randn(1000, 8, generator=torch.Generator().manual_seed(0))
    veto, keys = Veto(-torch.eye(9)[-1], others), torch.eye(9)[:1]
    spared, whole = veto.confined(keys, 0.0, spared=0.05), veto.confined(keys, 0.0)
    assert int((scores(spared, others) > 0).sum()) == 50
    assert scores(whole, others).max() < 0
    assert whole[0, -1] < spared[0, -1] < 0
