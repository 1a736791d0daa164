import math
from statistics import fmean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
from calinet_peft import CaliNetError, assess
from calinet_peft.evaluation.cka import cka_score

TEMPLATES = [
    {
        "relation": "capital",
        "templates": ["The capital of [X] is [Y].", "[X] is ruled from [Y]."],
        "negatives": ["[X] declared war on [Y].", "[X] was born in [Y]."],
    }
]
CAPITALS = [("Zorvia", "capital", "Port Royal"), ("Ob", "capital", "city"), ("New Hudd", "capital", "Welsh")]


def assessed(family, facts, **options):
    return assess(tiny.model(family), facts, tokenizer=tiny.tokenizer(family), progress=False, **options)


@torch.no_grad()
def probability(start, answer, first_token=False):
    """Of an answer in GPT-2, a token at a time."""
    model, tokenizer = tiny.model("gpt2"), tiny.tokenizer("gpt2")
    ids, product = tokenizer(start).input_ids, 1.0
    for token in tokenizer(f" {answer}").input_ids[: 1 if first_token else None]:
        product *= model(torch.tensor([ids])).logits[0, -1].softmax(0)[token].item()
        ids.append(token)
    return product


@pytest.mark.parametrize("first_token", [False, True])
def test_cka_equals_the_papers_formula(first_token):
    result = assessed("gpt2", CAPITALS, templates=TEMPLATES, first_token=first_token)
    expected = []
    for subject, _, answer in CAPITALS:
        right = probability(f"The capital of {subject} is", answer, first_token)
        wrong = fmean(probability(f"{subject} {r}", answer, first_token) for r in ("declared war on", "was born in"))
        expected.append((right + 0.001) / (wrong + 0.001))
    assert [fact.cka for fact in result.facts] == pytest.approx(expected, rel=1e-4)
    assert result.false_rate == fmean(score < 1 for score in expected)


def test_the_object_contrast_uses_the_tables_other_objects():
    result = assessed("gpt2", CAPITALS, templates=TEMPLATES, contrast="object")
    right, *wrong = (probability("The capital of Zorvia is", answer) for _, _, answer in CAPITALS)
    assert result.facts[0].cka == pytest.approx((right + 0.001) / (fmean(wrong) + 0.001), rel=1e-4)


def test_the_object_contrast_needs_another_object():
    with pytest.raises(CaliNetError, match="no other object"):
        assessed("gpt2", CAPITALS[:1], contrast="object")


@given(st.floats(-200, 0), st.floats(-200, 0))
def test_the_verdict_holds_however_unlikely_the_answer(right, wrong):
    score = cka_score(right, [wrong])
    assert 0 < score < math.inf
    assert (score < 1) == (math.exp(right) < math.exp(wrong))


@pytest.mark.parametrize("family", ["t5", "bert", "gpt2"])
def test_results_keep_the_inputs_order(family):
    forward, backward = assessed(family, tiny.FACTS).facts, assessed(family, tiny.FACTS[::-1]).facts
    assert [fact.subject for fact in forward] == [fact["subject"] for fact in tiny.FACTS]
    assert [fact.cka for fact in forward] == pytest.approx([fact.cka for fact in backward[::-1]], rel=1e-4)
    assert [fact.answer for fact in forward] == [fact.answer for fact in backward[::-1]]


def test_an_answer_that_cannot_be_spelled_is_reported_and_the_rest_are_scored():
    result = assessed("bert", [("Japan", "capital", "東京"), *CAPITALS])
    assert [fact.cka is None for fact in result.facts] == [True, False, False, False]
    assert "cannot spell '東京'" in str(result)


def test_generic_wordings_are_noted():
    assert "Generic wordings were used for 'on-call owner'" in str(assessed("gpt2", [("Ob", "on-call owner", "Bex")]))


def test_a_model_in_training_is_assessed_without_dropout_and_handed_back():
    model = tiny.model("gpt2").train()
    result = assess(model, CAPITALS, tokenizer=tiny.tokenizer("gpt2"), progress=False)
    assert result.facts == assessed("gpt2", CAPITALS).facts
    assert all(module.training for module in model.modules())
    assert all(parameter.requires_grad for parameter in model.parameters())
