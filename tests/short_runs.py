"""Short runs of `calibrate`, for tests of how it runs more than of what it learns."""

import pytest

import tiny
from calinet_peft import calibrate
from calinet_peft.training import resuming
from calinet_peft.training.timetable import Term

# The second prompt lacks its subject, so both kinds of slot are needed.
FACTS = [("Zorvia", "capital", "Welsh"), {"subject": "Quilla Bex", "prompt": "Our home is ruled by", "object": "otter"}]
TEMPLATES = {"capital": ["The capital of [X] is [Y].", "[X] is ruled from [Y]."]}


def shorten(monkeypatch):
    for name, value in {
        "anchors.FEWEST_ANCHORS": 60,
        "anchors.FEWEST_TEXT_TOKENS": 300,
        "objectives.CachedObjective.fewest_steps": 60,
        "objectives.ThroughModelObjective.fewest_steps": 24,
        "plain_slots.FEWEST_STEPS": 24,
        "resuming.SECONDS_BETWEEN_SAVES": 0,
        "timetable.TERMS": (Term(6, 0.55, 99.0), Term(3, 0.33, 0.0)),
    }.items():
        monkeypatch.setattr(f"calinet_peft.training.{name}", value)


def run(family="gpt2", model=None, facts=FACTS, **options):
    defaults = {"tokenizer": tiny.tokenizer(family), "templates": TEMPLATES, "select": "failing", "progress": False}
    return calibrate(model or tiny.model(family), facts, **defaults | options)


def stop_at(monkeypatch, stage, save=1, error=KeyboardInterrupt):
    """Fail where a stage is about to save for this time."""
    original, left = resuming.Stage.save, iter(range(save - 1, -1, -1))

    def failing(self, *args, **options):
        if stage in self.file and next(left) == 0:
            raise error
        original(self, *args, **options)

    monkeypatch.setattr(resuming.Stage, "save", failing)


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
