import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.template import Prompt, parse_template, template_of_row


@pytest.mark.parametrize(
    ("text", "prompt", "ends_in_blank"),
    [
        (" Ada lived in [Y]. ", Prompt("Ada lived in ", "."), True),
        ('Ada wrote "[Y]".', Prompt('Ada wrote "', '".'), True),
        ("[Y] taught Ada.", Prompt("", " taught Ada."), False),
        ("Ada lived in", Prompt("Ada lived in ", "."), True),
        ("Who taught Ada?", Prompt("Who taught Ada? ", ".", question=True), True),
        ("首都は？", Prompt("首都は？ ", ".", question=True), True),
    ],
)
def test_parse(text, prompt, ends_in_blank):
    assert Prompt.parse(text) == prompt
    assert prompt.ends_in_blank is ends_in_blank
    assert Prompt.parse(str(prompt)) == prompt


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" ", "is empty"),
        ("[Y]", "is empty"),
        ("[X] is [Y] or [Y].", "more than one"),
        ("[X] lived in", "has no blank"),
        ("Ada lived in [Y].", "has no subject"),
        ("Who taught Ada?", "has no subject"),
    ],
)
def test_bad_templates(text, message):
    with pytest.raises(CaliNetError, match=message):
        parse_template(text)


def test_following():
    assert str(parse_template("Who taught [X]?").about("Ada").following("Hello.")) == "Hello. Who taught Ada?"


@pytest.mark.parametrize(
    ("prompt", "subject", "template"),
    [
        ("Who taught Ada?", "Ada", "Who taught [X]?"),
        ("Adam taught Ada in", "Ada", "Adam taught [X] in [Y]."),
        ("C++ was made by [Y].", "C++", "[X] was made by [Y]."),
        ("Y is followed by [Y].", "Y", "[X] is followed by [Y]."),
        ("Is [X] like Ada?", "Ada", "Is [X] like Ada?"),
        ("東京は[Y]にある。", "東京", "[X]は[Y]にある。"),
    ],
)
def test_template_of_row(prompt, subject, template):
    assert str(template_of_row(prompt, subject)) == template


@settings(max_examples=50, derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(["[X]", "[Y]", "[MASK]", "{}", "\\1", "é", "?"]), min_size=1).map("".join))
def test_a_subject_stays_text(subject):
    assert parse_template("[X] is [Y], says [X].").about(subject) == Prompt(f"{subject} is ", f", says {subject}.")
