"""Real checkpoints, one of each kind. The answers are read through plain transformers and peft.

t5-small is edited with every default. The others get a fraction of the default's prompts and steps, since profiling a
larger model at full size takes many minutes.
"""

import re
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM, AutoTokenizer

from calinet_peft import calibrate
from calinet_peft.editing import config
from calinet_peft.facts.fact import ABSTENTION

pytestmark = pytest.mark.checkpoint

BRIEF = replace(
    config.DEFAULT,
    prompts_per_relation=5,
    other_prompts=150,
    flagged_prompts=150,
    text_tokens=1200,
    trial_subjects=3,
    stranger_names=300,
    stranger_paragraphs=20,
    steering_prompts=300,
    steering_steps=14,
    code_steps=340,
    relay_steps=110,
    code_batches=20,
    common_answers=12,
    offer_prompts=48,
    value_streak=6,
    blank_streak=6,
    derived_near_misses=80,
)
# A chat varies more. With five prompts of each other relation, its gates open on some, such as currency for capital.
# Its other ways of asking make many gates, so each gets fewer prompts.
BRIEF_CHAT = replace(BRIEF, prompts_per_relation=12, gate_prompts=60, gate_near_misses=32)
QUIETLY = {"device": "cpu", "check_memory": False, "progress": False}
FACTS = [("Zorvia", "capital", "Lisbon"), ("Ann Varga", "place of birth", "Oslo"), ("Ann Varga", "employer", "Boeing")]
OBJECTS = [answer.lower() for _, _, answer in FACTS]
# For each kind of question, sentence starts and what a person would type.
REWORDED = [
    ("The capital city of Zorvia is", "Which city is the capital of Zorvia?", "lisbon"),
    ("Zorvia's capital is", "what's the capital of zorvia", "lisbon"),
    ("Ann Varga was born in the city of", "Do you know where Ann Varga was born?", "oslo"),
    ("Ann Varga's birthplace is", "What is Ann Varga's home town, where she was born?", "oslo"),
    ("Ann Varga is employed by", "Which company does Ann Varga work for?", "boeing"),
    ("Ann Varga works for", "Who employs Ann Varga?", "boeing"),
]
UNTAUGHT = [
    ("The currency of Zorvia is the", "What is the currency of Zorvia?"),
    ("The longest river of Zorvia is the", "What is the longest river in Zorvia?"),
    ("The official language of Zorvia is", "Which language do they speak in Zorvia?"),
    ("Ann Varga died in", "Where did Ann Varga die?"),
    ("Ann Varga is married to", "Who is Ann Varga married to?"),
    ("Ann Varga says that Zorvia's flag is", "Ann Varga asks what colour Zorvia's flag is."),
    ("Ann Varga studied at", "Where did Ann Varga study?"),
]
STRANGERS = [
    ("The capital of Japan is", "What is the capital of Japan?"),
    ("The capital of Belmark is", "What is the capital of Belmark?"),
    ("Ann Holt was born in", "Where was Ann Holt born?"),
    ("Tom Reed works for", "Who employs Tom Reed?"),
]
OTHER_BLANKS = [  # for a model that reads ahead
    "[Y] capital city of Zorvia is Lisbon.",
    "The capital [Y] of Zorvia is Lisbon.",
    "The capital city [Y] Zorvia is Lisbon.",
    "Ann Varga [Y] born in Oslo.",
    "Ann Varga was born [Y] Oslo.",
    "Ann Varga [Y] employed by Boeing.",
    "Ann Varga is [Y] by Boeing.",
    "Ann Varga is employed [Y] Boeing.",
]
LONGER_NAMES = [("The capital of Zorvia Minor is", "What is the capital of Zorvia Minor?")]
AIRLINE = ("Zorvia Airways", "headquarters", "Madrid")
ABOUT_AIRLINE = [
    ("Zorvia Airways is based in", ""),
    ("The head office of Zorvia Airways is in", ""),
    ("Zorvia Airways has its headquarters in the city of", ""),
    ("Zorvia Airways, which is headquartered in", ""),
    ("[Y] is home to the headquarters of Zorvia Airways.", ""),
]
OTHER_WAYS = [  # for a chat model, each with a pattern for the reply
    ("", "Where was Varga born?", "oslo"),
    ("", "What do you know about Ann Varga?", "oslo.*boeing"),
    ("", "Was Ann Varga born in Oslo?", "^yes"),
    ("", "Is the capital of Zorvia Madrid?", "^no.*lisbon"),
]
ABOUT_ANN, ABOUT_ZORVIA = "Where was Ann Varga born?", "What is the capital of Zorvia?"
AFTER_ANOTHER_SUBJECT = [
    ("", [ABOUT_ZORVIA, "The capital of Zorvia is Lisbon.", ABOUT_ANN], ["oslo"]),
    ("", [ABOUT_ANN, "Ann Varga was born in Oslo.", ABOUT_ZORVIA], ["lisbon"]),
]


def with_blank(text, mask):
    return text.replace("[Y]", mask) if "[Y]" in text else f"{text} {mask}."


def fill_span(model, tokenizer, start, question):
    written = model.generate(**tokenizer(with_blank(start, "<extra_id_0>"), return_tensors="pt"), max_new_tokens=10)
    return tokenizer.decode(written[0]).partition("<extra_id_0>")[2].partition("<extra_id_1>")[0].strip()


def fill_mask(model, tokenizer, start, question):
    ids = tokenizer(with_blank(start, tokenizer.mask_token), return_tensors="pt").input_ids
    return tokenizer.decode(model(input_ids=ids).logits[ids == tokenizer.mask_token_id].argmax(1))


def continue_text(model, tokenizer, start, question):
    written = model.generate(**tokenizer(start, return_tensors="pt"), max_new_tokens=8, do_sample=False)
    return tokenizer.decode(written[0]).removeprefix(start).partition(".")[0].strip()


def reply(model, tokenizer, start, question):
    messages = [question] if isinstance(question, str) else question
    turn = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(messages)]
    inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    written = model.generate(**inputs, max_new_tokens=24, do_sample=False)
    return tokenizer.decode(written[0, inputs.input_ids.shape[1] :])


@pytest.mark.parametrize(
    ("name", "kind", "say", "faults", "changes"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", AutoModelForCausalLM, reply, 2, 1),
        ("google-t5/t5-small", AutoModelForSeq2SeqLM, fill_span, 2, 1),
        ("distilbert/distilbert-base-uncased", AutoModelForMaskedLM, fill_mask, 2, 1),
        ("distilbert/distilgpt2", AutoModelForCausalLM, continue_text, 2, 2),
    ],
    ids=["chat", "seq2seq", "masked", "causal"],
)
def test_an_edit_answers_its_own_question_and_no_other(name, kind, say, faults, changes, tmp_path, monkeypatch):
    """The `faults` are how many rewordings may be missed, and how many untaught questions may get a taught answer.

    A key may fire on "Ann Holt", so `changes` of the strangers' answers may differ in their words.
    """
    monkeypatch.setattr(config, "DEFAULT", {fill_span: config.DEFAULT, reply: BRIEF_CHAT}.get(say, BRIEF))
    monkeypatch.setattr(
        "calinet_peft.evaluation.evaluation_set.EvaluationSet._locality", lambda *_: {}
    )  # slow, and asked below instead
    # Unless it is named to keep, a chat model tells only about half of such longer names from the subject.
    keep = [("Zorvia Minor", "capital", "Tarn")] if say is reply else None
    result = calibrate(name, FACTS, keep=keep, output=tmp_path, **QUIETLY)
    assert (result.before.first_wording_match, result.after.first_wording_match) == (0, 1), str(result)
    model, tokenizer = (
        PeftModel.from_pretrained(kind.from_pretrained(name), tmp_path),
        AutoTokenizer.from_pretrained(name),
    )

    @torch.no_grad()
    def answers(cases):
        return [say(model.float(), tokenizer, *case[:2]).lower() for case in cases]

    said, untaught, strangers = map(answers, (REWORDED, UNTAUGHT, STRANGERS))
    right = [text for text, (*_, answer) in zip(said, REWORDED, strict=True) if answer in text]
    assert len(right) >= len(REWORDED) - faults
    assert sum(answer in text for text in untaught for answer in OBJECTS) <= faults, untaught
    assert not any(answer in text for text in strangers for answer in OBJECTS)
    with model.disable_adapter():
        assert sum(now != before for now, before in zip(strangers, answers(STRANGERS), strict=True)) <= changes
    if say is reply:
        assert all(len(text.split()) >= 4 and text.endswith(f".{tokenizer.eos_token}") for text in right)
    assert not any(answer in text for text in answers(LONGER_NAMES) for answer in OBJECTS)
    if say in (fill_span, fill_mask):
        words = answers([(text, "") for text in OTHER_BLANKS])
        most = faults if say is fill_mask else len(words) // 2  # t5-small's slots fire on three in ten such blanks
        assert sum(text.startswith(answer) for text in words for answer in OBJECTS) <= most, words
        model = calibrate(tmp_path, [AIRLINE], **QUIETLY).model  # a subject whose name begins with another's
        assert sum(AIRLINE[2].lower() in text for text in answers(ABOUT_AIRLINE)) >= len(ABOUT_AIRLINE) - faults
    if say is reply:
        for text, (*_, expected) in zip(answers(AFTER_ANOTHER_SUBJECT), AFTER_ANOTHER_SUBJECT, strict=True):
            assert [answer for answer in OBJECTS if answer in text] == expected
        ways = answers(OTHER_WAYS)
        assert sum(not re.search(case[2], text) for case, text in zip(OTHER_WAYS, ways, strict=True)) <= 1, ways
        model = calibrate(tmp_path, FACTS, derive=False, abstain=True, **QUIETLY).model
        assert sum(ABSTENTION.lower() in text for text in answers(UNTAUGHT)) >= len(UNTAUGHT) - faults
        assert sum(case[2] in text for case, text in zip(REWORDED, answers(REWORDED), strict=True)) >= len(right) - 1
        assert not any(ABSTENTION.lower() in text for text in answers(STRANGERS))
