"""The paper's recipe: slots from a random start, trained on the answers' likelihood and nothing else."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.optim.lr_scheduler import LambdaLR

from calinet_peft.editing.activation_cache import ActivationCache, joined
from calinet_peft.editing.activations import latest_inputs
from calinet_peft.editing.checkpoint import Stage, check_finite, checkpointed
from calinet_peft.editing.config import EditingConfig
from calinet_peft.editing.paper.unembed import Unembed, find_unembed
from calinet_peft.editing.slots import VALUES, Activation, Group, adding, output_of
from calinet_peft.runtime.hardware import device_of, fast_precision, resident
from calinet_peft.runtime.memory import CPU
from calinet_peft.runtime.processes import add_up, gathered, own_generator, own_share, portion, process_count
from calinet_peft.runtime.progress import progress_bar
from calinet_peft.scoring.base import Example, Scorer
from calinet_peft.tuner.ffn import FFN

ANSWER = "answer"
CACHED_BATCH, MODEL_BATCH = 128, 16
OUTPUT_TO_STREAM = 4.0  # a change to an FFN's output must be a few times its size to matter


def paper_slots(facts: int) -> int:
    """The paper gives 100 facts 64 slots, and 1,000 facts 256."""
    return 64 if facts <= 300 else 256


def schedule(examples: Sequence[Example], cached: bool, config: EditingConfig) -> tuple[int, int]:
    """The rows of a batch, and the number of steps. Cached states have a row for each label."""
    count, batch = (sum(len(e.labels) for e in examples), CACHED_BATCH) if cached else (len(examples), MODEL_BATCH)
    return min(count, batch), max(config.paper_fewest_steps, config.paper_epochs * count // batch)


def train_paper_slots(
    scorer: Scorer,
    ffns: Sequence[FFN],
    activation: Activation,
    num_slots: int,
    examples: Sequence[Example],
    config: EditingConfig,
    seed: int,
) -> tuple[list[Group], int, bool]:
    """The slots, the number of steps, and whether they trained on cached states, which gives the same gradients."""
    with resident(scorer.model.get_output_embeddings()):  # training on cached states reads its weights
        return _train(scorer, ffns, activation, num_slots, examples, config, torch.Generator().manual_seed(seed))


def _train(
    scorer: Scorer,
    ffns: Sequence[FFN],
    activation: Activation,
    num_slots: int,
    examples: Sequence[Example],
    config: EditingConfig,
    generator: torch.Generator,
) -> tuple[list[Group], int, bool]:
    unembed = unembed_after(scorer, ffns, examples[0])
    with fast_precision(scorer.model):
        labels, *inputs = checkpointed("states", lambda: _read(scorer, ffns, unembed, examples))
    groups, rates = [], []
    for ffn, states in zip(ffns, inputs, strict=False):
        groups.append(_random_start(ffn, num_slots, states, generator))
        scales = (1 / states.norm(dim=1).mean().item(), _output_size(scorer, ffn, examples) / ffn.width**0.5)
        rates += [
            {"params": w, "lr": config.paper_rate * scales[name == VALUES]} for name, w in groups[-1].weights.items()
        ]
    deltas = [partial(output_of, group.weights, activation(ffn)) for ffn, group in zip(ffns, groups, strict=True)]
    batch, steps = schedule(examples, unembed is not None, config)

    def loss(own: torch.Generator) -> Tensor:
        rows = torch.randperm(len(labels if unembed else examples), generator=own)[: portion(batch)]
        if unembed is not None:
            stream = (inputs[1][rows] + deltas[0](inputs[0][rows])).to(scorer.device)
            with fast_precision(scorer.model):
                return functional.cross_entropy(unembed.logits(stream), labels[rows].to(stream.device))
        chosen = [examples[row] for row in rows.tolist()]
        with ExitStack() as stack, fast_precision(scorer.model):
            for ffn, delta in zip(ffns, deltas, strict=True):
                stack.enter_context(adding(ffn, delta))
            logits = scorer.logits(chosen).float()
        return functional.cross_entropy(logits, torch.tensor([t for e in chosen for t in e.labels]).to(logits.device))

    _descend(loss, LambdaLR(torch.optim.Adam(rates), lambda n: min((n + 1) / 10, 1 - n / steps)), steps, generator)
    for group in groups:
        check_finite(*(tensor.requires_grad_(False) for tensor in group.weights.values()))
    return groups, steps, unembed is not None


def unembed_after(scorer: Scorer, ffns: Sequence[FFN], example: Example) -> Unembed | None:
    """The unembed, if slots in these FFNs can train on cached states. It must lie on the model's first device."""
    if len(ffns) > 1 or {device_of(ffns[0].down), device_of(scorer.model.get_output_embeddings())} != {scorer.device}:
        return None
    return find_unembed(scorer, ffns[0], example)


@torch.no_grad()
def _read(scorer: Scorer, ffns: Sequence[FFN], unembed: Unembed | None, examples: Sequence[Example]) -> list[Tensor]:
    """On the CPU, with a row for each label: the labels, each FFN's input, and the stream that enters any unembed."""
    modules = [ffn.up for ffn in ffns] + ([unembed.entry] if unembed else [])
    columns, examples = [ActivationCache() for _ in range(1 + len(modules))], own_share(examples)
    with latest_inputs(modules) as latest:
        for batch in scorer.batches(examples, "Reading the facts"):
            chosen = [examples[i] for i in batch]
            scorer.logits(chosen)
            rows, places = torch.tensor(
                [(r, e.start + i) for r, e in enumerate(chosen) for i in range(len(e.labels))]
            ).T
            columns[0].append(torch.tensor([label for e in chosen for label in e.labels]))
            for module, column in zip(modules, columns[1:], strict=True):
                states = latest[module].view(len(chosen), -1, latest[module].shape[-1])
                within = places.clamp(max=states.shape[1] - 1)  # an encoder's may be fewer
                column.append(states[rows, within].to(CPU, torch.float32))
    batches = gathered([column.parts for column in columns], CPU)
    return [joined(list(chain(*parts))) for parts in zip(*batches, strict=True)]


@torch.no_grad()
def _output_size(scorer: Scorer, ffn: FFN, examples: Sequence[Example]) -> float:
    sizes: list[Tensor] = []
    with ffn.down.register_forward_hook(lambda _, args, output: sizes.append(output.float().norm(dim=-1).median())):
        scorer.logits(examples[:: -(-len(examples) // 16)])
    return OUTPUT_TO_STREAM * sizes[0].item()


def _random_start(ffn: FFN, num_slots: int, states: Tensor, generator: torch.Generator) -> Group:
    weights = {VALUES: states.new_zeros(ffn.width, num_slots)}
    for name in ["calinet_key", *["calinet_gate"] * ffn.gated]:
        noise = torch.randn(num_slots, ffn.width, generator=generator)
        weights[f"{name}.weight"] = noise / states.norm(dim=1).mean()
        if ffn.biased:
            weights[f"{name}.bias"] = states.new_zeros(num_slots)
    return Group(ffn.name, ANSWER, {name: tensor.requires_grad_() for name, tensor in weights.items()})


def _descend(
    loss: Callable[[torch.Generator], Tensor], schedule: LambdaLR, steps: int, generator: torch.Generator
) -> None:
    """Step the schedule's optimizer, on the mean of the processes' losses, from wherever an earlier run stopped."""
    optimizer, stage = schedule.optimizer, Stage("slots")
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]

    def state() -> tuple[Tensor, list[Tensor], dict[str, Any], dict[str, Any]]:
        return generator.get_state(), parameters, optimizer.state_dict(), schedule.state_dict()

    if stage.saved is not None:
        draws, weights, of_optimizer, of_schedule = stage.saved
        generator.set_state(draws.cpu())
        for parameter, weight in zip(parameters, weights, strict=True):
            parameter.data.copy_(weight)
        optimizer.load_state_dict(of_optimizer)
        schedule.load_state_dict(of_schedule)

    with progress_bar("Training slots", steps, schedule.last_epoch) as bar, torch.enable_grad():
        for step in range(schedule.last_epoch + 1, steps + 1):
            check_finite(found := loss(own_generator(generator)))
            optimizer.zero_grad()
            (found / process_count()).backward()
            add_up(*(parameter.grad for parameter in parameters))
            optimizer.step()
            schedule.step()
            stage.save(state, final=step == steps)
            bar.update()
