"""Short runs of `calibrate`, for tests of how it runs more than of what it learns."""

import pytest

import tiny
from calinet_peft import calibrate
from calinet_peft.editing import checkpoint

# The second prompt lacks its subject, so its key fires on the whole prompt.
FACTS = [("Zorvia", "capital", "Welsh"), {"subject": "Quilla Bex", "prompt": "Our home is ruled by", "object": "otter"}]
TEMPLATES = {"capital": ["The capital of [X] is [Y].", "[X] is ruled from [Y]."]}


def shorten(monkeypatch):
    """Train the paper's recipe briefly, and save its work at every chance. Fact slots are short in every test."""
    monkeypatch.setattr("calinet_peft.editing.paper.FEWEST_STEPS", 24)
    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN_SAVES", 0)


def run(family="gpt2", model=None, facts=FACTS, depth=tiny.LAYERS, **options):
    defaults = {"tokenizer": tiny.tokenizer(family), "templates": TEMPLATES, "select": "failing", "progress": False}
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
