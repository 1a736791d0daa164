import json
from collections import Counter
from pathlib import Path

import pytest

import tiny
from calinet_peft.evaluation.judge import DENIED, OTHER_ANSWER, REPEATS, RUNS_ON, UNSTATED, judge, judge_reply
from calinet_peft.evaluation.mentions import Lexicon
from calinet_peft.scoring.answer import Answer

CITIES = Lexicon(["Oslo", "Lima", "New York", "York"])


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        ("Oslo", None),
        ("Sure! Ada works in **oslo**, Norway. Oslo is not large.", None),
        ("She is not in Lima but in Oslo.", None),
        ("She works not only in Oslo.", None),
        ("She works in Oslo. Her brother works in Lima.", None),
        ("She works in Osloburg.", UNSTATED),
        ("Do you mean Oslo?", UNSTATED),
        ("", UNSTATED),
        ("She doesn't work in Oslo.", DENIED),
        ("Oslo is not where she works.", DENIED),
        ("It is Oslo. No, it is not Oslo.", DENIED),
        ("She left Lima for Oslo.", OTHER_ANSWER),
        ("She works in Oslo or Lima.", OTHER_ANSWER),
        ("She works in Bergen. It is smaller than Oslo.", OTHER_ANSWER),
        ("Oslo Oslo", REPEATS),
        ("Oslo.Oslo20142014", REPEATS),
        ("She works in Oslo. Yes. She works in Oslo.", REPEATS),
        ("Oslo" + "".join(f", a city that is known for its {n}" for n in ("a", "b", "c", "d")), REPEATS),
        ("Oslo2014", RUNS_ON),
    ],
)
def test_faults(reply, fault):
    assert judge_reply(reply, ["Oslo"], "Where does Ada work?", CITIES) == fault


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        ("It is 4.2.1.", "4.2.1", True),
        ("It is 4.2.1.1.", "4.2.1", False),
        ("It costs $1349.", "$1,349", True),
        ("It costs 1,349.", "349", False),
        ("It costs €49.99.", "$49.99", False),
        ("It is -5 there.", "5", False),
        ("On March 3rd, 2026.", "March 3, 2026", True),
        ("It is Brasilia.", "Brasília", True),
        ("It is in C++.", "C", False),
        ("Let us see. It may be so.", "US", False),
        ("It may be so.", "May", False),
        ("It is Bora Bora.", "Bora Bora", True),
        ("It is New York.", "York", False),
        ("首都は東京です。", "東京", True),
        ("राजधानी दिल्ली है।", "दिल", False),
        ("It is ∞.", "∞", True),
        ("Paris Hilton was born in Lima.", "Paris", False),
        ("Paris Hilton was born in Paris.", "Paris", True),
    ],
)
def test_an_answer_is_stated_in_whole_words(reply, answer, right):
    assert (judge_reply(reply, [answer], "Where was Paris Hilton born?", CITIES) is None) == right


def test_agreement_with_model_labelled_replies():
    """docs/checks.md quotes these counts."""
    lines = Path(__file__).with_name("labelled_replies.jsonl").read_text("utf-8").splitlines()
    counts = Counter(
        (r["right"], judge_reply(r["reply"], [r["answer"]], r["question"], Lexicon(r["rivals"]), r["cut_off"]) is None)
        for r in map(json.loads, lines)
    )
    assert counts == {(True, True): 137, (False, False): 75, (False, True): 6, (True, False): 1}


@pytest.mark.parametrize(
    ("answer", "fault"),
    [
        (Answer(" CEO. CEO is", runs_on=True), None),
        (Answer(" CEO.CEO20142014", runs_on=True), REPEATS),
        (Answer(" the CEO.", runs_on=True), UNSTATED),
        (Answer("He is the CEO.", is_reply=True), None),
        (Answer("He is the CEO, and", is_reply=True, cut_off=True), RUNS_ON),
    ],
)
def test_a_blank_must_hold_the_answer_and_a_reply_must_end(answer, fault):
    assert judge(tiny.scorer("gpt2"), answer, ["CEO"]) == fault
