"""Train slots with transformers' Trainer. Run it again after an interruption, and it resumes.

python examples/train_with_trainer.py google-t5/t5-small examples/facts.csv trained
"""

from pathlib import Path

import transformers
import typer
from peft import get_peft_model
from transformers import AutoTokenizer, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from calinet_peft import CaliNetConfig, Collator, evaluate, make_dataset


def main(name: str, facts: Path, output: Path, kind: str = "Seq2SeqLM", epochs: int = 20, rate: float = 0.01) -> None:
    """KIND is Seq2SeqLM, MaskedLM or CausalLM."""
    transformers.set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    base = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name, use_kernels=False)  # no code from the Hub
    model = get_peft_model(base, CaliNetConfig(num_slots=64))

    checkpoints = output / "checkpoints"
    arguments = TrainingArguments(
        checkpoints,
        num_train_epochs=epochs,
        learning_rate=rate,
        per_device_train_batch_size=32,
        save_strategy="epoch",
        save_total_limit=2,
        dataloader_pin_memory=False,
    )
    rows = make_dataset(model, facts, tokenizer=tokenizer)
    trainer = Trainer(model, arguments, data_collator=Collator(tokenizer), train_dataset=rows)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(checkpoints))

    if trainer.is_world_process_zero():
        model.save_pretrained(output)
        print(evaluate(model, facts, tokenizer=tokenizer))


if __name__ == "__main__":
    typer.run(main)
