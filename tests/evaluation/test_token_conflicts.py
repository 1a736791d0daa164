"""Subjects that a model's tokenizer cannot tell apart must agree."""

import pytest

import tiny
from calinet_peft import CaliNetError, assess, calibrate, evaluate, make_dataset

UNCASED, CASED = "distilbert", "bert"
PERU = ("Peru", "capital", "Welsh")
MESSAGE = "tokenizer cannot tell their subjects apart"


def dataset(family, facts, **options):
    return make_dataset(tiny.model(family), facts, tokenizer=tiny.tokenizer(family), anchors=0, **options)


def run(model, facts, **options):
    return calibrate(model, facts, tokenizer=tiny.tokenizer(UNCASED), recipe="paper", progress=False, **options)


def asked(subject, answer):
    return {"subject": subject, "prompt": f"The capital of {subject} is", "object": answer}


@pytest.mark.parametrize(
    "rows",
    [
        [PERU, ("peru", "capital", "otter")],
        [PERU, ("Perú", "P36", "otter")],
        [("Ω", "capital", "Welsh"), ("Ж", "capital", "otter")],
        [asked("Peru", "Welsh"), asked("PERU", "otter")],
        [PERU, asked("PERU", "otter")],
    ],
    ids=["case", "accent", "unknown tokens", "prompts", "a prompt and a relation"],
)
def test_twins_with_different_objects_are_refused_with_their_rows(rows):
    with pytest.raises(CaliNetError, match=rf"{MESSAGE}: .*Welsh \(row 1\) against .*otter \(row 2\)"):
        run(tiny.model(UNCASED), rows)
    with pytest.raises(CaliNetError, match=MESSAGE):
        dataset(UNCASED, rows[:1], keep=rows[1:])


@pytest.mark.parametrize(
    ("family", "row", "templates"),
    [
        (CASED, ("peru", "capital", "otter"), None),
        (UNCASED, ("peru", "capital", "welsh"), None),
        (UNCASED, ("peru", "mascot", "otter"), None),
        (UNCASED, {"subject": "peru", "relation": "capital", "object": "otter", "aliases": ["Welsh"]}, None),
        (UNCASED, ("peru", "capital", "otter"), [{"relation": "capital", "many": True}]),
    ],
    ids=["told apart", "same answer", "other relation", "alias", "many"],
)
def test_rows_that_can_both_be_right_are_taught(family, row, templates):
    assert len(dataset(family, [PERU, row], templates=templates)) > len(dataset(family, [PERU], templates=templates))


def test_a_twin_of_an_adapters_fact_is_refused_and_one_of_a_fact_that_it_kept_wins():
    first = run(tiny.model(UNCASED), [PERU], keep=[("Chad", "capital", "Welsh")])
    with pytest.raises(CaliNetError, match=f"{MESSAGE}.*--withdraw"):
        run(first.model, [("peru", "capital", "otter")])
    assert run(first.model, [("chad", "capital", "otter")]).settings["keep"] == []


@pytest.mark.parametrize("measure", [assess, evaluate])
def test_a_measurement_reports_twins(measure, model_folder):
    assert MESSAGE in measure(model_folder(UNCASED), [PERU, ("peru", "capital", "otter")], progress=False).notes[0]
