"""Near misses from a large table's own names."""

import random

import pytest

import tiny
from calinet_peft import Fact, calibrate
from calinet_peft.facts.template import parse_template
from calinet_peft.training import subject_slots
from calinet_peft.training.mentions import NOBODY, mention
from calinet_peft.training.namesakes import namesakes


def misses(family, kinds):
    """Each as its name and the text after it, without spaces."""
    scorer, template = tiny.scorer(family), parse_template("So [X] is [Y].")
    own = [[mention(scorer, template, name, i)] for i, name in enumerate(kinds)]
    made = namesakes(scorer, own, kinds, random.Random(0))
    assert all(m.owner == NOBODY for m in made)

    def spelled(ids):
        return "".join(scorer.tokens.text(ids).split())

    places = [(m.example.input_ids, m.span) for m in made]
    return {(spelled(ids[span.start : span.stop]), spelled(ids[span.stop :]).split("is")[0]) for ids, span in places}


@pytest.mark.parametrize("family", ["t5", "bert", "gpt2"])
def test_names_borrow_from_their_own_kind_and_meet_those_that_contain_them(family):
    kinds = {"Zorvia": 1, "Upper Zorvia Bay": 1, "Quilla Bex": 2, "Otto Lark": 2}
    found = misses(family, kinds)
    assert {("UpperZorvia", "Bay"), ("QuillaLark", ""), ("OttoBex", "")} <= found
    assert not found & {("".join(name.split()), "") for name in kinds}
    assert not {name for name, _ in found} & {"QuillaBay", "OttoBay", "UpperZorviaBex", "UpperZorviaLark"}


@pytest.mark.parametrize(("family", "expected"), [("t5", {"BayLark"}), ("gpt2", set())])
def test_a_longer_name_is_a_rival_where_the_model_reads_ahead(family, expected, monkeypatch):
    monkeypatch.setattr("calinet_peft.training.namesakes.OTHER_ENDINGS", 0)
    found = misses(family, {"Zorvia": 1, "Zorvia Bay Lark": 1})
    assert {more for name, more in found if name == "Zorvia"} == expected


def test_no_miss_is_a_subject_of_the_table():
    names = [f"{first} {last}" for first in ("Quilla", "Otto") for last in ("Bex", "Lark")]
    found = misses("t5", dict.fromkeys([*names, "Bex"], 1))
    assert found
    assert all(more for _, more in found)


def test_names_of_one_word_have_nothing_to_lend():
    assert not misses("t5", {"Zorvia": 1, "Quilla": 1})


@pytest.mark.parametrize(("crowd", "sentences", "borrowed"), [(2, 10, False), (1, 14, True)])
def test_only_a_crowd_is_read_more(crowd, sentences, borrowed, model_folder, monkeypatch):
    class ReadError(Exception):
        pass

    def read(scorer, ffn, mentions, rng):
        assert sum(m.owner == 0 for m in mentions) == sentences
        assert (
            any("QuillaLark" in "".join(scorer.tokens.text(m.example.input_ids).split()) for m in mentions) == borrowed
        )
        raise ReadError

    monkeypatch.setattr("calinet_peft.training.subject_keys.CROWD", crowd)
    monkeypatch.setattr(subject_slots, "read_mentions", read)
    facts = [Fact(name, "place of birth", "Paris") for name in ("Quilla Bex", "Otto Lark")]
    with pytest.raises(ReadError):
        calibrate(model_folder("t5"), facts, progress=False)
