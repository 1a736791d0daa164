import short_runs
import torch
from torch.nn import functional

import tiny
from calinet_peft import CaliNetConfig
from calinet_peft.adapters.previous import held_by
from calinet_peft.editing.activations import read_states
from calinet_peft.editing.config import DEFAULT
from calinet_peft.editing.linear.solvers import nearness
from calinet_peft.editing.slots import firing
from calinet_peft.editing.values import mending
from calinet_peft.editing.values.token_slots import Answered, narrowed
from calinet_peft.facts.template import Prompt
from calinet_peft.models.loading import load
from calinet_peft.scoring import make_scorer
from calinet_peft.tuner.ffn import find_ffns
from calinet_peft.tuner.layer import slot_activation


def states(length):
    drawn = torch.randn(2001, 768, generator=torch.Generator().manual_seed(0))
    return (functional.pad(rows, (0, 1), value=1.0) for rows in (length * drawn[:1], drawn[1:]))


def test_a_key_for_a_state_near_the_average_is_refused_though_it_misses_every_sample():
    own, ordinary = states(0.25)
    key = nearness(own, 0.85)
    assert (ordinary @ key).max() < 0 < own @ key
    assert narrowed(key, own, ordinary, DEFAULT) is None


def test_a_wide_key_is_drawn_in_and_still_fires_on_its_own_state():
    own, ordinary = states(1.0)
    key, halfway = 10 * nearness(own, 0.2), (own + ordinary[:1]) / 2
    found = narrowed(key, own, ordinary, DEFAULT)
    assert halfway @ found < 0 < halfway @ key
    assert own @ found > DEFAULT.key_ramp[1]


def test_the_nearest_answers_are_those_of_other_labels_that_come_close_and_are_new():
    scored, labels = torch.tensor([[5.0], [3.0], [-1.0], [-9.0], [4.0]]), torch.tensor([7, 1, 2, 3, 4])
    answered = Answered(scored.bfloat16(), labels, torch.ones(5, dtype=torch.bool))
    assert answered.nearest(torch.tensor([1.0, 0.0]), 7, known=torch.tensor([4])).tolist() == [1, 2]


def test_a_token_slot_is_fitted_against_the_answers_of_later_batches_too(monkeypatch):
    """The key would otherwise be so wide that it fired on the same wording about anyone."""
    short_runs.smallest(monkeypatch, subjects_per_batch=1, token_near=0.2, clearance=0)
    short_runs.configure(monkeypatch, token_other_subjects=0, token_neighbours=0)
    monkeypatch.setattr(mending, "lost_answers", lambda *_: [])
    facts = [("Zorvia", "capital", "Welsh"), ("Quilla Bex", "capital", "otter"), ("Hudd United", "capital", "Royal")]
    scorer = make_scorer(tiny.model("llama"), tiny.tokenizer("llama"))
    ffn = find_ffns(scorer.model)[-1]

    def strays():
        """The subjects whose slots fire where another's answer is due."""
        result, found = short_runs.run("llama", facts=facts), set()
        groups = held_by(load(result.model, result.tokenizer)).groups
        for subject, _, answer in facts:
            example = scorer.encode(Prompt(f"The capital of {subject} is ", "."), answer)
            states = read_states(scorer, [ffn], [example], [[example.start]])[0]
            fired = {name for g in firing(groups, slot_activation(ffn, CaliNetConfig()), states) for name in g.subjects}
            assert subject in fired
            found |= fired - {subject}
        return found

    assert not strays()
    monkeypatch.setattr(Answered, "nearest", lambda answered, key, label, known: known[:0])
    assert "Zorvia" in strays()


def test_every_prompt_of_a_fact_is_among_the_answers_that_no_token_slot_may_spoil(monkeypatch):
    short_runs.smallest(monkeypatch)
    read, found = mending._answered, []
    monkeypatch.setattr(mending, "_answered", lambda *args: found.append(read(*args)) or found[-1])
    prompts = ["The capital of Zorvia is", "Zorvia is ruled from", "The pet of Zorvia is the"]
    rows = [{"subject": "Zorvia", "relation": "capital", "prompt": prompt, "object": "otter"} for prompt in prompts]
    short_runs.run("llama", facts=rows)
    scorer = make_scorer(tiny.model("llama"), tiny.tokenizer("llama"))
    labels = scorer.encode(Prompt("Zorvia is ruled from ", ""), "otter").labels
    assert found[0].labels[found[0].firm].tolist() == 3 * list(labels)
