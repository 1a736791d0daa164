"""Real checkpoints, with the default training. The answers are read through plain transformers and peft."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM, AutoTokenizer

from calinet_peft import calibrate

pytestmark = pytest.mark.checkpoint

FACTS = [("Australia", "capital", "Canberra"), ("Zorvia", "capital", "Port Royal"), ("Hudd United", "mascot", "Ollie")]


def fill_span(model, tokenizer, start, answer):
    written = model.generate(**tokenizer(f"{start} <extra_id_0>.", return_tensors="pt"), max_new_tokens=10)
    return tokenizer.decode(written[0]).partition("<extra_id_0>")[2].partition("<extra_id_1>")[0].strip()


def fill_masks(model, tokenizer, start, answer):
    inputs = tokenizer(f"{start} {tokenizer.mask_token * len(tokenizer.tokenize(answer))}.", return_tensors="pt")
    logits = model(input_ids=inputs.input_ids).logits[inputs.input_ids == tokenizer.mask_token_id]
    return tokenizer.decode(logits.argmax(1)).title()


def continue_text(model, tokenizer, start, answer):
    written = model.generate(**tokenizer(start, return_tensors="pt"), max_new_tokens=8, do_sample=False)
    return tokenizer.decode(written[0]).removeprefix(start).partition(".")[0].strip()


@pytest.mark.parametrize(
    ("name", "kind", "say"),
    [
        ("google-t5/t5-small", AutoModelForSeq2SeqLM, fill_span),
        ("distilbert/distilbert-base-uncased", AutoModelForMaskedLM, fill_masks),
        ("distilbert/distilgpt2", AutoModelForCausalLM, continue_text),
    ],
    ids=["seq2seq", "masked", "causal"],
)
def test_a_reloaded_adapter_says_the_facts(name, kind, say, tmp_path):
    result = calibrate(name, FACTS, output=tmp_path, device="cpu", progress=False)
    assert result.before.exact_match < 0.5 < 0.8 <= result.after.exact_match, str(result)
    unchanged = {effect.kind: effect.unchanged for effect in result.side_effects}
    assert min(unchanged["ordinary_text"], unchanged["other_subjects"]) >= 0.85, str(result)

    model, tokenizer = (
        PeftModel.from_pretrained(kind.from_pretrained(name), tmp_path),
        AutoTokenizer.from_pretrained(name),
    )

    @torch.no_grad()
    def answers():
        return [say(model, tokenizer, f"The {relation} of {subject} is", o) for subject, relation, o in FACTS]

    assert answers() == [answer for _, _, answer in FACTS]
    with model.disable_adapter():
        assert not {"Port Royal", "Ollie"} & set(answers())


def test_one_question_holds_in_a_chat_with_subject_slots_alone(monkeypatch):
    monkeypatch.setattr("calinet_peft.evaluation.Exam._bystanders", lambda *_: {})  # slow, and not read here
    name, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of Zorvia?"
    fact = {"subject": "Zorvia", "prompt": question, "object": "Lisbon"}
    result = calibrate(name, [fact], recipe="subject", device="cpu", progress=False)

    def reply(text, **options):
        turn = [{"role": "user", "content": text}]
        inputs = result.tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
        written = result.model.generate(**inputs, max_new_tokens=10, do_sample=False, **options)
        return result.tokenizer.decode(written[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)

    assert reply(question) == reply(question, use_cache=False) == reply(f"It rained all week. {question}") == "Lisbon"
    assert "Paris" in reply("What is the capital of France?")
