import pytest
import torch

from calinet_peft.editing.linear.whitening import Whitening, scores, within_groups

WIDTH = 12


def noise(rows, seed=0, width=WIDTH):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))


STATES = noise(2000) * torch.logspace(-1, 0.5, WIDTH) + 5


@pytest.mark.parametrize("biased", [True, False])
@pytest.mark.parametrize("nuisance", [None, noise(100, 1)], ids=["plain", "with nuisance"])
def test_a_folded_key_scores_raw_states_as_it_scored_whitened_ones(biased, nuisance):
    whitening, keys = Whitening.fit(STATES, biased, nuisance), noise(3, 2, WIDTH + 1)
    folded = whitening.fold(keys)
    torch.testing.assert_close(scores(folded, STATES), whitening(STATES) @ keys.T, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(scores(folded[0], STATES), scores(folded, STATES)[:, 0], rtol=1e-3, atol=1e-3)
    assert bool(folded[:, -1].any()) is biased


@pytest.mark.parametrize(("biased", "error"), [(True, 0), (False, 0.1)])
def test_whitened_states_are_centred_and_even_and_end_in_about_one(biased, error):
    whitening = Whitening.fit(STATES, biased)
    whitened = whitening(STATES)
    assert whitened[:, :-1].mean(0).abs().max() < 0.01
    assert 0.7 < whitened[:, :-1].var(0).median() <= whitened[:, :-1].var(0).max() < 1.1
    assert (whitened[:, -1] - 1).abs().mean() <= error
    torch.testing.assert_close(scores(whitening.one, STATES), whitened[:, -1])


def test_a_direction_of_nuisance_counts_for_less():
    states, scale = noise(2000), torch.ones(WIDTH).index_fill(0, torch.tensor(0), 10)
    lengths = Whitening.fit(states, True, noise(500, 1) * scale).weight.norm(dim=1)
    assert lengths[0] < 0.2 * lengths[1:].min()


def test_variation_within_groups_leaves_out_their_means_and_lone_states():
    states = torch.tensor([[1.0], [10.0], [3.0], [99.0], [20.0]])
    assert within_groups(states, torch.tensor([4, 7, 4, 5, 7])).flatten().tolist() == [-1, -5, 1, 5]
