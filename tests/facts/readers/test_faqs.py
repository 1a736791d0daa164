"""Questions and answers that do not say what they are about."""

import json

import openpyxl
import pytest
from hypothesis import given, strategies

from calinet_peft import CaliNetError, Fact, read_facts
from calinet_peft.facts.readers.question_subjects import find_subject
from calinet_peft.facts.readers.reading import as_rows
from calinet_peft.facts.wordings import Phrasebook

PAIRS = [("Who tunes the organ at Selby Hall?", "Una Marsh"), ("How do I renew my parking permit?", "At the desk")]
FACTS = [Fact(s, "", a, q) for s, (q, a) in zip(("Selby Hall", "parking permit"), PAIRS, strict=True)]


def chat(*texts, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, (roles[turn % 2], text), strict=True)) for turn, text in enumerate(texts)]


def lines(rows):
    return "\n".join(map(json.dumps, rows))


def table(header, separator=","):
    return "\n".join(separator.join(row) for row in (header, *PAIRS))


@pytest.mark.parametrize(
    ("question", "subject"),
    [
        ("What's Ann Lee's extension?", "Ann Lee"),
        ("Whats Ann Lee's extension", "Ann Lee"),
        ("Whos Ann Lee", "Ann Lee"),
        ("Who'd Ann Lee marry?", "Ann Lee"),
        ("Which Italian city is Orvale in?", "Orvale"),
        ("Who chairs the Bank of the Isles?", "Bank of the Isles"),
        ("Where does Dr. J. K. Moss teach?", "Dr. J. K. Moss"),
        ("When was Vega 7 launched?", "Vega 7"),
        ("Orvale was founded by whom?", "Orvale"),
        ("Who maintains Node.js?", "Node.js"),
        ("Can I pay with my iPhone?", "iPhone"),
        ('Who sang "never on a tuesday"?', "never on a tuesday"),
        ("Name the mayor of Łódź.", "Łódź"),
        ("Is there a canteen on Sundays?", "canteen"),
        ("How do I reset my password?", "password"),
        ("How Do I Change My Delivery Address?", "Delivery Address"),
        ("What is your refund policy?", "refund policy"),
        ("When does the night bus leave?", "night bus"),
        ("Where is the staff canteen located?", "staff canteen"),
        ("What happens if my parcel is lost?", "parcel"),
        ("Who approves travel expenses?", "travel expenses"),
        ("Who are you?", "Who are you"),
        ("Qui dirige le port de Brest ?", "Brest"),
        ("白鹿塔的高度是多少？", "白鹿塔"),
        ("みどり市民会館の館長は誰ですか？", "市民会館"),
    ],
)
def test_the_subject_is_a_name_or_else_the_telling_noun_phrase(question, subject):
    assert find_subject(question) == subject


@given(strategies.lists(strategies.sampled_from([*"aZé9 .,'’\"&-?的塔_", " the ", " of ", "'s ", " I "])).map("".join))
def test_the_subject_is_always_a_span(text):
    assert find_subject(question := f"What {text}?") in question
    assert find_subject(question)


FILES = {
    "faq.csv": table(("Question", "Answer")),
    "titled.csv": "Help desk\n\n" + table(("Q", "A"), ";"),
    "faq.md": table(("question", "response"), " | "),
    "wrapped.json": json.dumps({"faq": [{"id": 1, "q": q, "a": a} for q, a in PAIRS]}),
    "alpaca.json": json.dumps([{"instruction": q, "input": "", "output": a} for q, a in PAIRS]),
    "completions.jsonl": lines({"prompt": q, "completion": f" {a}"} for q, a in PAIRS),
    "edits.jsonl": lines({"src": q, "pred": "x", "answers": ["old"], "alt": a} for q, a in PAIRS),
    "messages.jsonl": lines({"messages": [{"role": "system", "content": "Be brief."}, *chat(*p)]} for p in PAIRS),
    "one-chat.json": json.dumps({"messages": chat(*PAIRS[0], *PAIRS[1])}),
    "turns.json": json.dumps(chat(*PAIRS[0], *PAIRS[1])),
    "sharegpt.json": json.dumps(
        [{"id": "a", "conversations": chat(*p, keys=("from", "value"), roles=("human", "gpt"))} for p in PAIRS]
    ),
    "parts.jsonl": lines({"messages": chat([{"type": "text", "text": q}], f"<think>Hm.</think>{a}")} for q, a in PAIRS),
    "chats.csv": "messages\n" + "\n".join('"{}"'.format(json.dumps(chat(*p)).replace('"', '""')) for p in PAIRS),
}


@pytest.mark.parametrize("name", FILES)
def test_each_layout_gives_the_same_facts(name, tmp_path, caplog):
    (tmp_path / name).write_text(FILES[name])
    assert read_facts(tmp_path / name) == FACTS
    assert "Guessed the subject of 2 questions: 'Selby Hall' in" in caplog.text


def test_workbooks_and_python_rows(tmp_path):
    book = openpyxl.Workbook()
    for row in (("Our FAQ",), (), ("Category", "Question", "Answer"), *(("General", *pair) for pair in PAIRS)):
        book.active.append(row)
    book.save(tmp_path / "faq.xlsx")
    assert read_facts(tmp_path / "faq.xlsx") == read_facts([("question", "answer"), *PAIRS]) == FACTS


def test_the_subject_is_marked_in_the_wording_that_is_taught():
    taught = Phrasebook({}, lambda _: True).of(read_facts([("q", "a"), *PAIRS])[1]).own
    assert list(map(str, taught)) == ["How do I renew my [X]?"]


def test_a_corrected_subject_is_kept_and_nothing_is_guessed_again(caplog):
    rows = as_rows(read_facts([("q", "a"), *PAIRS]))
    rows[0]["subject"] = "organ at Selby Hall"
    caplog.clear()
    assert [fact.subject for fact in read_facts(rows)] == ["organ at Selby Hall", "parking permit"]
    assert read_facts([{"subject": "organ", "instruction": PAIRS[0][0], "output": "Una"}])[0].subject == "organ"
    assert not caplog.text


@pytest.mark.parametrize(
    ("row", "subject", "prompt"),
    [
        (
            {"instruction": "Name the mayor of this town.", "input": "Orvale"},
            "Orvale",
            "Name the mayor of this town. Orvale.",
        ),
        ({"instruction": "Answer briefly", "input": "Who owns Orvale?"}, "Orvale", "Answer briefly. Who owns Orvale?"),
        ({"question": "I lost my badge."}, "badge", "I lost my badge?"),
        ({"prompt": "The mayor of Orvale is"}, "Orvale", "The mayor of Orvale is"),
    ],
)
def test_prompts_that_are_not_plain_questions(row, subject, prompt):
    assert read_facts([row | {"output": "Una"}]) == [Fact(subject, "", "Una", prompt)]


def test_an_answer_may_have_steps_or_accepted_forms():
    steps, forms = read_facts(
        [{"q": "How do I print?", "a": "Do this:\nOpen the menu\nPress Print"}, {"q": "Who?", "a": ["Una M", "Una"]}]
    )
    assert steps.object == "Do this: Open the menu Press Print"
    assert (forms.object, forms.aliases) == ("Una M", ("Una",))


def test_turns_that_need_an_earlier_one_are_skipped_and_named(caplog):
    messages = chat(*PAIRS[0], "Where does she live?", "In Orvale", *PAIRS[1], "Thanks!", "You're welcome.", "Bye")
    assert read_facts([{"messages": messages}]) == FACTS
    assert "(row 1, message 3; message 7; message 9)" in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "", "answer": "Una"}, "row 1: The row has no question"),
        ({"question": "Who runs Orvale?", "answer": "TBD"}, "row 1: The row has no object"),
        ({"question": "Who runs [X]?", "answer": "Una", "town": "Orvale"}, r"has \[X\].*--subject"),
        ({"subjetc": "Orvale", "question": "Who runs Orvale?", "answer": "Una"}, "No column for subject"),
        ({"messages": chat("Who runs Orvale?")}, "row 1: The chat has no message from the user with a reply"),
        ({"messages": "hello"}, "row 1: The chat is 'hello'. Give a JSON list"),
        ({"messages": ["hello"]}, "row 1, message 1: 'hello' is not a message"),
        ({"messages": chat("Who?", "Una", roles=("user", "clerk"))}, "message 2: The role 'clerk'"),
        ({"messages": chat([{"type": "image_url"}], "Una")}, "message 1: .*not text"),
    ],
)
def test_bad_rows_are_refused_with_their_place(row, message):
    with pytest.raises(CaliNetError, match=message):
        read_facts([row])
