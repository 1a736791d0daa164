import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import prune as torch_prune

import tiny
from calinet_peft import CaliNetError
from calinet_peft.analysis.pruning.layers import fully_connected, other_matrices
from calinet_peft.analysis.pruning.magnitudes import pruned, smallest


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def test_it_prunes_what_torch_prunes():
    ours, theirs = tiny.model("bert"), tiny.model("bert")
    linear = [m for name, m in theirs.named_modules() if isinstance(m, nn.Linear) and not name.endswith("decoder")]
    targets = [(module, name) for module in linear for name in ("weight", "bias")]
    torch_prune.global_unstructured(targets, torch_prune.L1Unstructured, amount=0.3)
    for target in targets:
        torch_prune.remove(*target)
    with pruned(fully_connected(ours), 0.3):
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    tiny.assert_untouched(ours, "bert")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("amount", [0, 0.001, 0.37, 0.9999])
def test_the_count_is_exact_and_equals_go_in_order(dtype, amount):
    generator = torch.Generator().manual_seed(0)
    coarse, fine = torch.randint(-3, 4, (30, 20), generator=generator) / 4, torch.randn(20, 25, generator=generator)
    weights = [nn.Parameter(tensor.to(dtype)) for tensor in (coarse, fine.T, coarse[0].clone())]
    chosen = flat(mask for _, mask in smallest({"a": weights[:1], "b": weights[1:]}, amount))
    expected = flat(weights).abs().argsort(stable=True)[: round(amount * len(chosen))]
    assert chosen.nonzero()[:, 0].tolist() == sorted(expected.tolist())


def test_per_layer_ignores_the_scale_of_a_layer():
    layers = {name: [nn.Parameter(torch.arange(1.0, 11) * scale)] for name, scale in {"small": 0.01, "big": 1}.items()}
    assert [int(mask.sum()) for _, mask in smallest(layers, 0.3)] == [6, 0]
    assert [int(mask.sum()) for _, mask in smallest(layers, 0.3, per_layer=True)] == [3, 3]


def test_the_weights_come_back_after_an_error():
    model = tiny.model("gpt2")
    with pytest.raises(KeyboardInterrupt), pruned(fully_connected(model), 0.5):
        raise KeyboardInterrupt
    tiny.assert_untouched(model, "gpt2")


def test_a_shared_matrix_counts_once_and_a_tied_one_not_at_all():
    model = nn.Sequential(nn.Embedding(4, 4), *(nn.Linear(4, 4, bias=bias) for bias in (True, True, False)))
    model[2].weight, model[3].weight = model[1].weight, model[0].weight
    sizes = {name: [weight.numel() for weight in layer] for name, layer in fully_connected(model).items()}
    assert sizes == {"1": [16, 4], "2": [4]}


def test_fused_experts_are_reported():
    model = tiny.stranger("mixtral", transformers.AutoModelForCausalLM, num_local_experts=2, num_key_value_heads=2)
    assert any("experts" in name for name in other_matrices(model))
    assert not other_matrices(tiny.model("llama"))


def test_weights_that_are_elsewhere_are_refused():
    with pytest.raises(CaliNetError, match="weights of 1 are quantised, sharded or offloaded"):
        fully_connected(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, device="meta")))
