import copy

import pytest
import torch
from accelerate import Accelerator
from safetensors.torch import load_file
from transformers import Trainer, TrainingArguments

import tiny
from calinet_peft import CaliNetError, IteratedReset

ROWS = torch.randint(10, 200, (24, 6), generator=torch.Generator().manual_seed(0))


def dense(model):
    return [weight for name, weight in model.named_parameters() if ".c_" in name]


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def sparsity(model):
    return round((flat(dense(model)) == 0).float().mean().item(), 3)


def step(model, optimizer):
    model(ROWS[:4], labels=ROWS[:4]).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def train(folder, resume=None):
    """The model after six steps of two batches, and its share of zeros at each forward pass."""
    model, seen = tiny.model("gpt2"), []
    model.register_forward_pre_hook(lambda module, _: seen.append(sparsity(module)))
    steps = {"max_steps": 6, "save_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    arguments = TrainingArguments(folder, **steps, learning_rate=0.01, use_cpu=True, report_to=[], disable_tqdm=True)
    rows = [{"input_ids": row, "labels": row} for row in ROWS]
    Trainer(model, arguments, train_dataset=rows, callbacks=[IteratedReset(2, 0.3)]).train(resume)
    return model, seen


def test_trainer_resets_on_time_and_resumes_to_the_same_weights(tmp_path):
    whole, seen = train(tmp_path / "whole")
    assert seen == [0, 0, 0, 0, 0.3, 0.3, 0, 0, 0.3, 0.3, 0, 0]
    assert sparsity(whole) == 0
    saved = load_file(tmp_path / "whole" / "checkpoint-2" / "model.safetensors")
    assert saved["transformer.h.0.mlp.c_fc.weight"].all()

    resumed, seen_again = train(tmp_path / "resumed", str(tmp_path / "whole" / "checkpoint-2"))
    assert seen_again == seen[4:]
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make", "momentum"),
    [(torch.optim.AdamW, "exp_avg"), (lambda weights: torch.optim.SGD(weights, momentum=0.9), "momentum_buffer")],
)
def test_in_a_loop_it_clears_the_smallest_weights_and_their_momentum(make, momentum):
    model = tiny.model("gpt2")
    model, optimizer = Accelerator(cpu=True).prepare(model, make(model.parameters()))
    step(model, optimizer)
    before, states = flat(dense(model)), copy.deepcopy([optimizer.state[weight] for weight in dense(model)])
    embeddings = model.get_input_embeddings().weight.clone()

    assert IteratedReset(1, 0.25).before_step(model, optimizer, 1)
    small = before.abs() <= before.abs().kthvalue(len(before) // 4).values
    assert torch.equal(flat(dense(model)), before.masked_fill(small, 0))
    assert torch.equal(model.get_input_embeddings().weight, embeddings)
    for name in states[0]:
        was, now = flat(state[name] for state in states), flat(optimizer.state[w][name] for w in dense(model))
        assert torch.equal(now, was.masked_fill(small, 0) if name == momentum else was)


def test_replicas_stay_alike_whatever_their_seeds():
    replicas = [tiny.model("gpt2") for _ in range(2)]
    for rank, model in enumerate(replicas):
        for weight in dense(model):
            weight.data = weight.data.sign()  # all tie
        random_state = torch.manual_seed(rank).get_state()
        IteratedReset(1).before_step(model, torch.optim.AdamW(model.parameters()), 1)
        assert torch.equal(torch.get_rng_state(), random_state)
    assert sparsity(replicas[0]) == 0.2
    assert torch.equal(*(flat(dense(model)) for model in replicas))


def test_resets_end_at_until():
    model, reset = tiny.model("gpt2"), IteratedReset(3, until=6)
    optimizer = torch.optim.AdamW(model.parameters())
    assert [done for done in range(13) if reset.before_step(model, optimizer, done)] == [3, 6]


def test_frozen_layers_are_spared_and_a_run_with_no_others_fails_at_once():
    model = tiny.model("gpt2")
    optimizer = torch.optim.AdamW(model.parameters())
    model.transformer.h[0].requires_grad_(False)
    IteratedReset(1).before_step(model, optimizer, 1)
    assert [sparsity(block) for block in model.transformer.h] == [0, 0.2]
    with pytest.raises(CaliNetError, match="no fully connected layer that the optimiser trains"):
        IteratedReset(1000).before_step(tiny.model("gpt2"), optimizer, 0)


@pytest.mark.parametrize(
    "options", [{"every": 0}, {"every": 0.1}, {"every": 5, "amount": 20}, {"every": 5, "until": 0.8}]
)
def test_bad_settings_are_refused(options):
    with pytest.raises(CaliNetError, match=list(options)[-1]):
        IteratedReset(**options)
