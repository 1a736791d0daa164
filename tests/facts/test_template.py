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


QUESTIONS = {
    "Who painted Ada": "Who painted [X]?",
    "who painted Ada.": "who painted [X]?",
    "Where was Ada born": "Where was [X] born?",
    "In which year did Ada marry": "In which year did [X] marry?",
    "How many books did Ada write": "How many books did [X] write?",
    "Which Italian city is Ada from": "Which Italian city is [X] from?",
    "whats the job of Ada": "whats the job of [X]?",
    "Whos Ada married to": "Whos [X] married to?",
    "whens Ada's birthday": "whens [X]'s birthday?",
    "wheres Ada from": "wheres [X] from?",
    "Who’d Ada marry": "Who’d [X] marry?",
    "hi, who painted Ada": "hi, who painted [X]?",
    "When exactly did Ada marry": "When exactly did [X] marry?",
    "Where in Kent did Ada live": "Where in Kent did [X] live?",
    "since when is Ada a countess": "since when is [X] a countess?",
    "Do you know who painted Ada": "Do you know who painted [X]?",
    "Was the father of Ada a poet": "Was the father of [X] a poet?",
    "Is Ada a poet": "Is [X] a poet?",
    "“Who painted Ada?”": "Who painted [X]?",
    'Who wrote "Why Ada?"': 'Who wrote "Why [X]?"',
    "Who painted Ada? [full name]": "Who painted [X]? [full name]",
    "Who painted Ada? Reply in two words": "Who painted [X]? Reply in two words",
    "Who painted Ada? I need the surname.": "Who painted [X]? I need the surname.",
    "Who painted Ada? Surname only": "Who painted [X]? Surname only",
    "Who painted Ada. Answer briefly.": "Who painted [X]. Answer briefly.",
    "Give Ada's year of birth in digits.": "Give [X]'s year of birth in digits.",
    "Tell me who painted Ada": "Tell me who painted [X].",
    "Please name the painter of Ada.": "Please name the painter of [X].",
}


@pytest.mark.parametrize(("prompt", "template"), QUESTIONS.items())
def test_questions_as_people_type_them(prompt, template):
    assert template_of_row(prompt, "Ada") == Prompt(f"{template} ", ".", question=True)


@pytest.mark.parametrize(
    ("prompt", "subject"),
    [
        ("When Ada died, she was living in", "Ada"),
        ("What Ada liked most was", "Ada"),
        ("What made Ada famous is", "Ada"),
        ("Where is Ada? She is in", "Ada"),
        ("Q: Who painted Ada? A:", "Ada"),
        ("Who painted Ada? Answer:", "Ada"),
        ("Name of the painter of Ada:", "Ada"),
        ("State of birth of Ada", "Ada"),
        ("Who goes there was written by", "Who goes there"),
        ("Whats Up was sung by", "Whats Up"),
        ("Whys and wherefores of Ada can be found in", "Ada"),
        ("Why me? was sung by", "Why me?"),
        ("Tell the bees was written by", "Tell the bees"),
    ],
)
def test_sentence_starts_that_look_like_questions(prompt, subject):
    assert template_of_row(prompt, subject).about(subject) == Prompt(f"{prompt} ", ".")


@given(st.sampled_from(list(QUESTIONS)), st.sampled_from(["[X]", "Cog Inc.", "Why me?", "Who", "of mice", "(a)", "東"]))
def test_a_stored_question_is_read_again_as_it_was(prompt, subject):
    asked = template_of_row(prompt, "Ada").about(subject)
    for each in (asked, asked.following("Hello there.")):
        assert Prompt.parse(str(each)) == each
