"""Fine-tune an encoder on SWAG or HellaSwag, and score it on the validation split before and after.

python examples/fine_tune_on_choices.py google-bert/bert-base-uncased swag train.csv val.csv tuned

It needs `pip install datasets`. The model is a masked one, or an ELECTRA discriminator.
"""

from pathlib import Path
from typing import Any, Literal

import transformers
import typer
from datasets import Dataset
from transformers import (
    AutoModelForMultipleChoice,
    AutoTokenizer,
    DataCollatorForMultipleChoice,
    EvalPrediction,
    Trainer,
    TrainingArguments,
)

from calinet_peft import probe


def main(
    name: str,
    task: Literal["swag", "hellaswag"],
    train: Path,
    validation: Path,
    output: Path,
    epochs: int = 3,
    rate: float = 2e-5,
    batch_size: int = 16,
    limit: int | None = None,
    seed: int = 0,
) -> None:
    """TRAIN and VALIDATION are the published files. --limit draws so many rows of each."""
    if output.exists() and any(output.iterdir()):
        raise typer.BadParameter(f"{output} exists already. Choose another folder.")
    transformers.set_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(name)

    def read(path: Path) -> Dataset:
        rows = Dataset.from_csv(str(path), na_filter=False) if task == "swag" else Dataset.from_json(str(path))
        return rows.shuffle(seed).select(range(min(limit or len(rows), len(rows))))

    def encode(row: dict[str, Any]) -> dict[str, Any]:
        if task == "swag":
            context, endings = row["sent1"], [f"{row['sent2']} {row[f'ending{i}']}" for i in range(4)]
        else:
            context, endings = row["ctx_a"], [f"{row['ctx_b']} {ending}".strip() for ending in row["endings"]]
        return {**tokenizer([context] * len(endings), endings, truncation=True), "labels": int(row["label"])}

    splits = read(train), read(validation)
    taught, held_out = (rows.map(encode, remove_columns=rows.column_names) for rows in splits)
    zero_shot = probe(name, task, splits[1]).results[-1]

    arguments = TrainingArguments(
        output,
        num_train_epochs=epochs,
        learning_rate=rate,
        warmup_steps=0.1,
        per_device_train_batch_size=batch_size,
        save_strategy="no",
        dataloader_pin_memory=False,
        seed=seed,
    )
    trainer = Trainer(
        AutoModelForMultipleChoice.from_pretrained(name, use_kernels=False),  # no code from the Hub
        arguments,
        data_collator=DataCollatorForMultipleChoice(tokenizer),
        train_dataset=taught,
        processing_class=tokenizer,
        compute_metrics=accuracy,
    )
    trainer.train()
    trainer.save_model()
    tuned = trainer.evaluate(held_out)["eval_accuracy"]
    print(f"Accuracy on {len(held_out):,} items of {task}: {zero_shot.value:.1%} zero-shot, {tuned:.1%} fine-tuned")


def accuracy(found: EvalPrediction) -> dict[str, float]:
    return {"accuracy": float((found.predictions.argmax(-1) == found.label_ids).mean())}


if __name__ == "__main__":
    typer.run(main)
