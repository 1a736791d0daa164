import json
from pathlib import Path

import openpyxl
import pyarrow.parquet
import pytest

from calinet_peft import CaliNetError
from calinet_peft.facts.readers.cases import Case, cases_as_text, read_cases

TALK = [{"role": role, "content": role.upper()} for role in ("user", "assistant", "user")]
EXPECTED = [
    Case("Who?\nSay it.", (("system", "Be brief."),), says=("Arn", "Bex, Jr.")),
    Case("USER", (("user", "USER"), ("assistant", "ASSISTANT")), never_says=("007",), unchanged=True),
]
HEADER = ["Prompt", "Messages", "System", "Says", "Never says", "Unchanged"]
CELLS = [["Who?\nSay it.", "", "Be brief.", "Arn | Bex, Jr.", "", "no"], ["", json.dumps(TALK), "", "", "007", "TRUE"]]
ROWS = [
    {"prompt": "Who?\nSay it.", "system": "Be brief.", "says": ["Arn", "Bex, Jr."]},
    {"messages": TALK, "never_says": "007", "unchanged": True},
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["c.csv", "c.jsonl", "c.json", "c.xlsx", "c.parquet", "."])
def test_every_kind_of_table_gives_the_same_cases(name):
    if name.endswith("xlsx"):
        book = openpyxl.Workbook()
        for row in (HEADER, *CELLS):
            book.active.append(row)
        book.save(name)
    elif name.endswith("parquet"):
        keys = dict.fromkeys(key for row in ROWS for key in row)
        pyarrow.parquet.write_table(pyarrow.table({key: [row.get(key) for row in ROWS] for key in keys}), name)
    elif name.endswith("csv"):
        quoted = (";".join('"' + cell.replace('"', '""') + '"' for cell in row) for row in (HEADER, *CELLS))
        Path(name).write_text("\n".join(quoted))
    else:
        text = json.dumps({"tests": ROWS}) if name == "c.json" else "\n".join(map(json.dumps, ROWS))
        Path(name if name != "." else "c.jsonl").write_text(text)
    assert read_cases(name) == EXPECTED == read_cases(ROWS)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "A?"}, "needs a column says or never_says or unchanged"),
        ({"question": "A?", "says": "b"}, "needs a column prompt or messages, and found 'question'"),
        ({"prompt": "A?", "says": "b", "never_say": "c"}, "'never_say' is not known. Rename it never_says"),
        ({"prompt": "A?", "says": "b", "Says": "c"}, "comes twice"),
        ({"prompt": "A?", "says": " | ", "unchanged": False}, "checks nothing"),
        ({"prompt": "", "says": "b"}, "no prompt and no messages"),
        ({"prompt": "A?", "messages": TALK, "says": "b"}, "both a prompt and messages"),
        ({"prompt": "A?", "unchanged": "maybe"}, "Write true or false"),
        ({"prompt": "A?", "says": "b", "never_says": ["b"]}, "in both says and never_says"),
        ({"prompt": "A\0?", "says": "b"}, "not text"),
        ({"messages": "[{role: user}]", "says": "b"}, "not JSON"),
        ({"messages": 3, "says": "b"}, "Message 1 needs the role"),
        ({"messages": TALK[:2], "says": "b"}, "not the user's"),
        ({"messages": [TALK[0], {"role": "system", "content": "x"}], "says": "b"}, "Message 2 needs the role user or"),
        ({"messages": [{"role": "user"}], "says": "b"}, "no content"),
        ({"messages": [{"role": "system", "content": "x"}, TALK[0]], "system": "y", "says": "b"}, "Keep one"),
        (("A?", "b"), "is not a row"),
    ],
)
def test_a_bad_row_is_named(row, message):
    with pytest.raises(CaliNetError, match=f"^row 2: .*{message}"):
        read_cases([ROWS[0], row])


def test_an_empty_table_and_a_column_that_is_passed_over(caplog):
    Path("c.csv").write_text("prompt,says\n")
    with pytest.raises(CaliNetError, match="has no tests"):
        read_cases("c.csv")
    Path("c.csv").write_text("prompt,says,forbidden\nA?,b,c\n")
    assert read_cases("c.csv")[0].origin == "c.csv, line 2"
    assert "Passed over 'forbidden'" in caplog.text


@pytest.mark.parametrize("name", ["c.csv", "c.jsonl"])
def test_written_cases_read_back_and_run_no_formula(name):
    cases = [*EXPECTED, Case('=HYPERLINK("x")', says=("-5",), never_says=("a|b",), name="@me")]
    Path(name).write_text(text := cases_as_text(cases, name), "utf-8", newline="")
    assert read_cases(name) == cases
    if name.endswith("csv"):
        assert text.splitlines()[-1] == '"\'@me","\'=HYPERLINK(""x"")","","[""-5""]","[""a|b""]",""'
