import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import get_peft_model

import tiny
from calinet_peft import CaliNetConfig, explain
from calinet_peft.analysis.explain import banks
from calinet_peft.facts.template import Prompt
from calinet_peft.scoring import make_scorer
from calinet_peft.tuner.ffn import find_ffns

FACTS = [{"subject": f"Zor{'via ' * (i % 4)}{i}", "relation": "capital", "object": "Port Royal"} for i in range(9)]


def paired(family, **placement):
    """Slots 1 and 2 are a pair."""
    model = tiny.fill_slots(get_peft_model(tiny.model(family), CaliNetConfig(num_slots=4, **placement)))
    values = next(module.default for name, module in model.named_modules() if name.endswith("calinet_value"))
    values.weight.data[:, 1] *= 5
    values.weight.data[:, 2] = -values.weight.data[:, 1]
    return model, values


def example_of(scorer, firing):
    return scorer.encode(Prompt.parse(firing.prompt), firing.object)


@pytest.mark.parametrize(
    ("family", "stack"), [("llama", None), ("bert", None), ("bart", "encoder"), ("bart", "decoder")]
)
@torch.no_grad()
def test_strength_and_effect_match_a_run_of_one_fact(family, stack):
    model, values = paired(family, layers=0, stack=stack)
    found = explain(model, FACTS, tokenizer=tiny.tokenizer(family), progress=False).values
    assert [(value.kind, value.indices) for value in found] == [("pair", [1, 2]), ("answer", [0]), ("answer", [3])]
    pair, scorer = found[0], make_scorer(model.get_base_model(), tiny.tokenizer(family))
    assert (pair.fired_by, len(pair.firings)) == (9, 5)

    def strength(subject):
        seen = []
        block = scorer.model.get_submodule(next(f for f in find_ffns(scorer.model) if f.stack == (stack or "")).block)
        with (
            block.register_forward_pre_hook(lambda _, args: seen.append(args[0][0])),
            values.register_forward_pre_hook(lambda _, args: seen.append(args[0][0])),
        ):
            scorer.logits([scorer.encode(Prompt(f"The capital of {subject} is ", "."), "Port Royal")])
        stream, firing = seen
        return ((firing[:, 1:3] @ values.weight[:, 1:3].T).norm(dim=1) / stream.norm(dim=1)).max().item()

    expected = sorted(((strength(fact["subject"]), fact["subject"]) for fact in FACTS), reverse=True)[:5]
    assert [abs(firing.strength) for firing in pair.firings] == pytest.approx([s for s, _ in expected], rel=1e-3)
    assert all(abs(f.strength) == pytest.approx(strength(f.subject), rel=1e-3) for f in pair.firings)

    example = example_of(scorer, pair.firings[0])
    with_pair = scorer.logits([example]).softmax(1)
    values.weight[:, 1:3] = 0
    gains = (with_pair - scorer.logits([example]).softmax(1))[example.answer].amax(0)
    assert pair.effect
    assert {t.id: t.probability for t in pair.effect} == pytest.approx(
        {i: gains[i].item() for i in gains.topk(10).indices.tolist() if gains[i] >= 0.01}, abs=1e-4
    )


def test_the_last_ffn_fires_only_in_the_answer_and_batches_change_nothing(monkeypatch):
    model, _ = paired("gpt2")
    options = {"tokenizer": tiny.tokenizer("gpt2"), "progress": False}
    together = explain(model, FACTS, **options).values
    monkeypatch.setattr(
        "calinet_peft.scoring.base.batches_by_length", lambda lengths, *_, **__: ([i] for i in range(len(lengths)))
    )
    for one, other in zip(together, explain(model, FACTS, **options).values, strict=True):
        assert one.fired_by == other.fired_by > 0
        assert [f.strength for f in one.firings] == pytest.approx([f.strength for f in other.firings], rel=1e-3)
        assert one.effect is None
        assert all(firing.writing for firing in one.firings)


def test_a_slot_that_adds_next_to_nothing_is_fired_by_no_fact():
    model, values = paired("gpt2")
    values.weight.data[:, 0] *= 1e-5
    result = explain(model, FACTS, prompt="Zorvia lies in", tokenizer=tiny.tokenizer("gpt2"), progress=False)
    _, faint, loud = result.values
    assert (faint.fired_by, faint.firings, faint.in_prompt) == (0, [], None)
    assert loud.in_prompt is not None
    assert "No fact fires 1 of the 2." in str(result)


@given(st.lists(st.integers(-2, 2), min_size=1, max_size=12))
def test_every_slot_is_alone_or_in_one_pair_of_opposites(numbers):
    groups = banks._paired(torch.tensor(numbers)[:, None].float())
    assert [slot for group in groups for slot in group] == list(range(len(numbers)))
    for group in groups:
        first = group[0]
        opposite = numbers[first] != 0 and numbers[first + 1 : first + 2] == [-numbers[first]]
        assert len(group) == 1 + opposite
