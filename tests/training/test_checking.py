"""A second check asks the model only where new slots fire, and finds what a whole check would."""

import short_runs
import torch

import tiny
from calinet_peft import Fact
from calinet_peft.facts.revision import right_answers
from calinet_peft.facts.template_files import read_templates
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.training.checking import Checker
from calinet_peft.training.groups import adding
from calinet_peft.training.syllabus import Syllabus
from calinet_peft.tuner.ffn import find_ffns


def test_only_statements_that_slots_touch_are_asked_again():
    scorer = tiny.scorer("bert")
    book = Phrasebook(read_templates({"capital": ["The capital of [X] is [Y]."]}), scorer.supports)
    facts = [Fact(name, "capital", "Welsh") for name in ("Zorvia", "Quilla Bex", "Obdura")]
    syllabus = Syllabus({fact: book.of(fact) for fact in facts}, {}, [], right_answers(facts, book), 0)
    checker, rows = Checker(scorer, find_ffns(scorer.model)[-1]), short_runs.rows_read(scorer.model)
    assert checker.still_wrong(syllabus) == facts
    # As if subject slots had taught them: only a statement that is asked again can now be found wrong.
    checker.heard = {statement: (True, states) for statement, (_, states) in checker.heard.items()}
    target = list(checker.heard.values())[1][1][-1]

    def slot(states):
        return (states - target).norm(dim=-1, keepdim=True).lt(1e-4) * torch.ones_like(states)

    rows.clear()
    with adding(checker.last, slot):
        assert checker.still_wrong(syllabus, slot) == facts[1:2]
    assert len(rows) == 1
