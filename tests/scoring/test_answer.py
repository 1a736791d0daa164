import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from calinet_peft.scoring.answer import Answer


@pytest.mark.parametrize(
    ("answer", "expected", "equal"),
    [
        (Answer("Paris"), "Paris", True),
        (Answer(" Paris."), "Paris", True),
        (Answer("AT & T"), "AT&T", True),
        (Answer("Apple Inc"), "Apple Inc.", True),
        (Answer("paris"), "Paris", False),
        (Answer("Paris, Texas"), "Paris", False),
        (Answer("New"), "New York", False),
        (Answer(""), ".", False),
        (Answer(" Paris. It is", runs_on=True), "Paris", True),
        (Answer(" Paris, which", runs_on=True), "Paris", True),
        (Answer(" Paris\n", runs_on=True), "Paris", True),
        (Answer(" Canberra. 2 million", runs_on=True), "Canberra", True),
        (Answer(" Kyoto, 1889", runs_on=True), "Kyoto", True),
        (Answer("Tux'.", runs_on=True), "Tux", True),
        (Answer(" 1889. 2 more", runs_on=True), "1889", True),
        (Answer(" Paris's mayor", runs_on=True), "Paris", False),
        (Answer(" Parisian.", runs_on=True), "Paris", False),
        (Answer(" New York City.", runs_on=True), "New York", False),
        (Answer(" 3.14.", runs_on=True), "3", False),
        (Answer(" 1,000.", runs_on=True), "1", False),
        (Answer(" Paris is the", runs_on=True, next_word="is"), "Paris", True),
        (Answer("The capital is Paris.", is_reply=True), "Paris", True),
        (Answer("It is Parisian.", is_reply=True), "Paris", False),
        (Answer("It costs $4.99.", is_reply=True), "$4.99", True),
        (Answer("It costs 14.99.", is_reply=True), "4.99", False),
        (Answer("It is version 3.14.", is_reply=True), "3", False),
    ],
)
def test_equals(answer, expected, equal):
    assert answer.equals(expected) is equal


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        (Answer(" Paris "), "Paris"),
        (Answer(" Paris. It is", runs_on=True), "Paris"),
        (Answer(" St. Louis. It", runs_on=True), "St. Louis"),
        (Answer(" J. Smith\nand", runs_on=True), "J. Smith"),
        (Answer(" 3.14. So", runs_on=True), "3.14"),
        (Answer(" Paris is the", runs_on=True, next_word="is"), "Paris"),
    ],
)
def test_text(answer, text):
    assert answer.text == text


@given(st.text(st.characters(categories=["L", "Nd"]), min_size=1), st.booleans())
def test_an_answer_equals_itself_and_nothing_longer_or_shorter(word, runs_on):
    assert Answer(f" {word}.", runs_on).equals(word)
    assert not Answer(f" {word}s.", runs_on).equals(word)
    assert not Answer(f" {word}.", runs_on).equals(f"{word}s")


@pytest.mark.parametrize(("family", "accepted"), [("distilbert", True), ("bert", False)])
def test_only_an_uncased_model_may_answer_in_lower_case(family, accepted):
    assert tiny.scorer(family).says(Answer("port royal"), "Port Royal") is accepted
