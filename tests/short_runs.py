"""Short runs of `calibrate`, for tests of how it runs more than of what it learns."""

from dataclasses import replace

import pytest

import tiny
from calinet_peft import calibrate
from calinet_peft.adapters.previous import held_by
from calinet_peft.editing import checkpoint
from calinet_peft.editing import config as editing
from calinet_peft.models.loading import load

# The second prompt lacks its subject, so its key fires on the whole prompt.
FACTS = [("Zorvia", "capital", "Welsh"), {"subject": "Quilla Bex", "prompt": "Our home is ruled by", "object": "otter"}]
TEMPLATES = {"capital": ["The capital of [X] is [Y].", "[X] is ruled from [Y]."]}


def shorten(monkeypatch):
    """Train the paper's recipe briefly, and save its work at every chance. Fact slots are short in every test."""
    configure(monkeypatch, paper_fewest_steps=24)
    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN_SAVES", 0)


def configure(monkeypatch, **settings):
    """Change some of the hyperparameters."""
    monkeypatch.setattr(editing, "DEFAULT", replace(editing.DEFAULT, **settings))


def smallest(monkeypatch, estimating=False, **settings):
    """Every stage of fact slots still runs, but keys and gates tell little apart, so only the facts are measured."""
    fewest = {
        "code_steps": 4,
        "relay_steps": 2,
        "code_batches": 1,
        "key_contexts": 8,
        "value_contexts": 2,
        "value_steps": 20,
    }
    configure(monkeypatch, **fewest | settings)
    monkeypatch.setattr("calinet_peft.evaluation.evaluation_set.EvaluationSet._locality", lambda eval_set, scorer: {})
    if not estimating:
        monkeypatch.setattr("calinet_peft.api.calibrating._look_ahead", lambda job, estimate: None)


def run(family="gpt2", model=None, facts=FACTS, depth=tiny.LAYERS, **options):
    defaults = {"tokenizer": tiny.tokenizer(family), "templates": TEMPLATES, "select": "failing", "progress": False}
    defaults |= {"derive": False}  # test_plan.py covers that
    return calibrate(model or tiny.model(family, depth=depth), facts, **defaults | options)


def stop_at(monkeypatch, stage, save=1, error=KeyboardInterrupt):
    """Fail where a stage is about to save for this time."""
    original, left = checkpoint.Stage.save, iter(range(save - 1, -1, -1))

    def failing(self, *args, **options):
        if stage in self.file and next(left) == 0:
            raise error
        original(self, *args, **options)

    monkeypatch.setattr(checkpoint.Stage, "save", failing)


def interrupted(stage, save=1, **options):
    with pytest.MonkeyPatch.context() as monkeypatch:
        stop_at(monkeypatch, stage, save)
        with pytest.raises(KeyboardInterrupt):
            run(**options)


def rows_read(model):
    """A list that gets each row of tokens that the model reads."""
    rows = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: rows.extend(map(tuple, args[0].tolist())))
    return rows


def kinds(result):
    return {group["kind"] for group in result.settings["slots"]}


def pairs(model):
    """The bytes of an adapter's pairs of slots, by their FFN, kind, subject and edit."""
    found = {}
    for group in held_by(load(model, tiny.tokenizer("llama"))).groups:
        for place, subject in enumerate(group.subjects):
            pair = group.only([place])
            data = b"".join(weight.numpy().tobytes() for _, weight in sorted(pair.weights.items()))
            found.setdefault((group.module, group.kind, subject, "".join(pair.edits)), []).append(data)
    return found
