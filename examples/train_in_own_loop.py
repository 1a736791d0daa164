"""Train slots in a plain loop with accelerate. Run it again after an interruption, and it resumes.

python examples/train_in_own_loop.py google-t5/t5-small examples/facts.csv trained
"""

from pathlib import Path

import torch
import transformers
import typer
from accelerate import Accelerator
from peft import get_peft_model
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

from calinet_peft import CaliNetConfig, Collator, evaluate, make_dataset


def main(name: str, facts: Path, output: Path, kind: str = "Seq2SeqLM", epochs: int = 20, rate: float = 0.01) -> None:
    """KIND is Seq2SeqLM, MaskedLM or CausalLM."""
    accelerator = Accelerator()
    transformers.set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    base = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name, use_kernels=False)  # no code from the Hub
    model = get_peft_model(base, CaliNetConfig(num_slots=64)).to(accelerator.device)
    rows = make_dataset(model, facts, tokenizer=tokenizer)

    slots = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    optimizer = torch.optim.Adam(slots.values(), rate)
    checkpoint = output / "checkpoint.safetensors"
    done = resume(checkpoint, slots, optimizer) if checkpoint.exists() else 0
    trained = accelerator.prepare(model)

    for epoch in range(done, epochs):
        torch.manual_seed(epoch)  # so a resumed run meets the same batches
        order = torch.randperm(len(rows)).tolist()
        optimizer.param_groups[0]["lr"] = rate * (1 - epoch / epochs)
        loader: DataLoader = DataLoader(rows, 32, sampler=order, collate_fn=Collator(tokenizer))  # type: ignore[arg-type]
        for batch in accelerator.prepare(loader):
            optimizer.zero_grad()
            accelerator.backward(trained(**batch).loss)
            optimizer.step()
        if accelerator.is_main_process:
            save(checkpoint, slots, optimizer, epoch + 1)

    if accelerator.is_main_process:
        model.save_pretrained(output)
        print(evaluate(model, facts, tokenizer=tokenizer))
    del trained  # on CPUs, a data-parallel wrapper that outlives its process group can hang its process
    accelerator.free_memory()
    accelerator.end_training()


def save(path: Path, slots: dict[str, torch.Tensor], optimizer: torch.optim.Adam, done: int) -> None:
    moments = {f"{name}/{key}": value for name in slots for key, value in optimizer.state[slots[name]].items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(slots | moments | {"done": torch.tensor(done)}, path.with_suffix(".draft"))
    path.with_suffix(".draft").replace(path)


def resume(path: Path, slots: dict[str, torch.Tensor], optimizer: torch.optim.Adam) -> int:
    """Returns how many epochs were done."""
    saved, state = load_file(path), optimizer.state_dict()
    for number, (name, weight) in enumerate(slots.items()):
        weight.data.copy_(saved[name])
        state["state"][number] = {key: saved[f"{name}/{key}"] for key in ("step", "exp_avg", "exp_avg_sq")}
    optimizer.load_state_dict(state)
    return int(saved["done"])


if __name__ == "__main__":
    typer.run(main)
