"""What a table holds reaches the model as the text that it is, and whole."""

import copy

import pytest

import tiny
from calinet_peft import CaliNetError, assess, read_facts
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.scoring import make_scorer

ODD = ["[X]", "[Y]", "[MASK]", "<mask>", "<extra_id_0>", "</s>", "<|end|>", "{}", "{{ 1 }}", "<b>", "=1+1", "\x1b[2J"]
FAMILIES = ["t5", "flan-t5", "bart", "bert", "roberta", "gpt2", tiny.CHAT]
BOOK = Phrasebook({}, lambda _: True)


@pytest.mark.parametrize("text", ODD)
def test_wordings_keep_the_subject_and_the_relation(text):
    name = f"Ob {text} Co"
    rows = [
        {"subject": name, "relation": "capital", "object": text},
        {"subject": name, "prompt": f"Who runs {name}?", "object": text},
        {"subject": name, "prompt": "[X] is run by [Y].", "object": text},
        {"subject": "Ob", "relation": f"{text} grade", "object": text},
    ]
    facts = read_facts(rows)
    assert {fact.object for fact in facts} == {text}
    library, spelt, marked, generic = (BOOK.of(fact).own[0].about(fact.subject).before for fact in facts)
    assert (library, spelt, marked) == (f"The capital of {name} is ", f"Who runs {name}? ", f"{name} is run by ")
    assert generic.lower() == f"the {text.lower()} grade of ob is ".replace("_", " ")


@pytest.mark.parametrize("family", FAMILIES)
def test_no_text_becomes_a_special_token(family):
    scorer = tiny.scorer(family)

    def marks(example):
        answer = example.labels[example.answer.start : example.answer.stop]
        assert not scorer.tokens.special & set(answer)
        return [token for token in example.input_ids if token in scorer.tokens.special], len(answer)

    [fact] = read_facts([("Ob", "capital", "a")])
    for template in filter(scorer.supports, BOOK.of(fact).own):
        usual = marks(scorer.encode(template.about("Ob"), "a"))
        for text in ODD:
            assert marks(scorer.encode(template.about(text), "a")) == usual
    for text in ODD[:-1]:  # a tokenizer may have no token for the escape character
        example = scorer.encode(BOOK.of(fact).own[0].about(text), text)
        marks(example)
        for ids in (example.input_ids, example.labels):
            assert text.replace(" ", "") in scorer.tokens.text(ids).replace(" ", "")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_is_read_whole_or_refused(family):
    tokenizer = copy.deepcopy(tiny.tokenizer(family))
    tokenizer.model_max_length = 8
    tokenizer.backend_tokenizer.enable_truncation(8)  # as some published tokenizers are saved
    model = tiny.model(family)
    scorer, [fact] = make_scorer(model, tokenizer), read_facts([("the " * 60 + "Zorvia", "capital", "Welsh")])
    read = scorer.tokens.text(scorer.encode(BOOK.of(fact).own[0].about(fact.subject), fact.object).input_ids)
    assert fact.subject in read
    for row in (("q " * 600, "capital", "Welsh"), ("Zorvia", "capital", "q " * 600)):
        with pytest.raises(CaliNetError, match=r"takes \d+ tokens.*Shorten it"):
            assess(model, [row], tokenizer=tokenizer, progress=False)
