"""One of two launched processes. It trains with both callbacks, runs the pretraining example, and notes what it saw."""

import json
import os
import runpy
import sys
from pathlib import Path

import torch
from transformers import Trainer, TrainingArguments

import tiny
from calinet_peft import IteratedReset, ProbeCallback
from calinet_peft.analysis.pruning.layers import fully_connected

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "pretraining"


class Watch:
    """The inputs that a model trained on, its share of zeros after each reset, and the model itself."""

    def __init__(self):
        self.model, self.inputs, self.zeros = None, [], []

    def note(self, model, was_reset):
        if self.model is None:
            self.model = model
            model.get_input_embeddings().register_forward_pre_hook(self.read)
        if was_reset:
            weights = torch.cat([w.flatten() for layer in fully_connected(model).values() for w in layer])
            self.zeros.append((weights == 0).float().mean().item())

    def read(self, module, args):
        if module.training:
            self.inputs.append(args[0].tolist())

    def seen(self):
        weights = {name: weight.tolist() for name, weight in self.model.named_parameters()}
        return {"inputs": self.inputs, "zeros": self.zeros, "weights": weights}


def watched(work):
    watch, before_step = Watch(), IteratedReset.before_step
    IteratedReset.before_step = lambda self, model, *more: watch.note(model, before_step(self, model, *more))
    work()
    IteratedReset.before_step = before_step
    return watch.seen()


def with_trainer():
    ids = torch.randint(10, 200, (16, 6), generator=torch.Generator().manual_seed(0))
    arguments = TrainingArguments(
        "trainer", max_steps=4, per_device_train_batch_size=2, use_cpu=True, report_to=[], save_strategy="no"
    )
    Trainer(
        tiny.model("gpt2"),
        arguments,
        data_collator=torch.utils.data.default_collate,
        train_dataset=[{"input_ids": row, "labels": row} for row in ids],
        processing_class=tiny.tokenizer("gpt2"),
        callbacks=[IteratedReset(2, 0.4), ProbeCallback("pep3k", every=2, limit=4)],
    ).train()


def main():
    sys.path.insert(0, str(EXAMPLE))
    example = runpy.run_path(str(EXAMPLE / "pretrain.py"))
    options = {"reset": True, "resets": 2, "steps": 5, "checkpoints": 1, "batch": 4, "layers": 1, "people": 5}
    seen = {"trainer": watched(with_trainer)}
    end = example["Accelerator"].end_training
    for objective in ("mlm", "rtd"):  # the processes part only after the last
        example["Accelerator"].end_training = end if objective == "rtd" else lambda self: None
        seen[objective] = watched(lambda o=objective: example["main"](Path("text.txt"), Path(o), o, **options))
    Path(f"{os.environ['RANK']}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main()
