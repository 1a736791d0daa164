import json

import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.readers.template_files import read_templates
from calinet_peft.facts.relation import Relation
from calinet_peft.facts.template import Prompt

BORN = "[X] was born in [Y]."
ROW = {"relation": "Place_of_Birth", "templates": [BORN, "Where is [X] from?"], "negatives": ["[X] died in [Y]."]}
EXPECTED = {
    "place of birth": Relation(
        "Place_of_Birth",
        (Prompt("[X] was born in ", "."), Prompt("Where is [X] from? ", ".", question=True)),
        (Prompt("[X] died in ", "."),),
    )
}


@pytest.fixture
def read(tmp_path):
    def write_and_read(text, encoding="utf-8"):
        (tmp_path / "t.jsonl").write_bytes(text.encode(encoding))
        return read_templates(tmp_path / "t.jsonl")

    return write_and_read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [json.dumps(ROW) + "\r\n\r\n", json.dumps([ROW], indent=2)], ids=["lines", "list"])
def test_files(read, text, encoding):
    assert read(text, encoding) == EXPECTED


@pytest.mark.parametrize(
    "source",
    [
        [ROW],
        ROW,
        [{f" {key.title()}": value for key, value in ROW.items()}],
        [ROW | {"label": "x", "template_count": 2, "negotiated": True}],
    ],
)
def test_python_rows(source):
    assert read_templates(source) == EXPECTED


@pytest.mark.parametrize("templates", [[BORN], (BORN,), BORN, [" [X]\xa0was  born in [Y].\n"]])
def test_a_mapping(templates):
    assert read_templates({"P19": templates}) == {"p19": Relation("P19", (Prompt("[X] was born in ", "."),))}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ROW | {"relation": "placeOfBirth"}, r"given twice \(first at t.jsonl, line 1\)"),
        ({"relation": "a"}, "'a' has no templates"),
        ({"relation": "a", "templates": [], "negatives": [BORN]}, "'a' has no templates"),
        ({"name": "a", "templates": [BORN]}, "names no relation"),
        ({"relation": "a", "templates": ["[X] was born."]}, "has no blank"),
        ({"relation": "a", "templates": [BORN], "negatives": ["Born in [Y]."]}, "has no subject"),
        ({"relation": "a", "templates": [BORN, None]}, "is empty"),
        ({"relation": "a", "templates": [[BORN]]}, "not text"),
        ({"relation": "a", "templates": {"en": BORN}}, "not a list"),
        ({"relation": "a", "templates": [BORN + "x" * 2000]}, "over the limit"),
        ({"relation": "a", "template": BORN}, "'template' .* looks like 'templates'"),
        ({"relation": "a", "templates": [BORN], "negtives": [BORN]}, "looks like 'negatives'"),
        ({"relation": "a", "templates": [BORN], "negative_templates": [BORN]}, "looks like 'negatives'"),
        ({"relation": "a", "templates": [BORN], "Templates": [BORN]}, "comes twice"),
        ({"relation": "a", "many": "often"}, "Write true or false"),
        ({"relation": "a", "templates": [BORN], "manny": True}, "looks like 'many'"),
        (BORN, "is not a relation with its templates"),
    ],
)
def test_bad_rows_name_the_cause_and_the_line(read, row, message):
    with pytest.raises(CaliNetError, match=f"t.jsonl, line 2: .*{message}"):
        read(f"{json.dumps(ROW)}\n{json.dumps(row)}\n")


@pytest.mark.parametrize(("text", "message"), [("\n", "t.jsonl is empty"), ("relation,template", "not valid JSON")])
def test_bad_files(read, text, message):
    with pytest.raises(CaliNetError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("source", "message"),
    [({"capital": ["[X] is"]}, r"templates\['capital'\]: .*no blank"), ([ROW, ROW], "row 2: "), (7, "Pass a path")],
)
def test_bad_python_sources(source, message):
    with pytest.raises(CaliNetError, match=message):
        read_templates(source)


words = st.text("aZé東🙂\"'\\{}#/,", min_size=1, max_size=6)
wordings = st.lists(st.builds("{} [X] {} [Y]{}".format, words, words, words), min_size=1, max_size=3)


@settings(
    max_examples=50,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(st.lists(st.tuples(wordings, wordings), min_size=1, max_size=3))
def test_round_trip(read, pairs):
    rows = [{"relation": f"P{number}", "templates": pair[0], "negatives": pair[1]} for number, pair in enumerate(pairs)]
    relations = read("\n".join(json.dumps(row, ensure_ascii=False) for row in rows)).values()
    assert [(list(map(str, found.templates)), list(map(str, found.negatives))) for found in relations] == pairs
    assert list(read_templates([found.to_dict() for found in relations]).values()) == list(relations)


@pytest.mark.parametrize(
    ("row", "many"),
    [
        ({"relation": "mascot", "many": True}, True),
        ({"relation": "mascot", "Many": "True"}, True),
        ({"relation": "P47", "many": False, "negatives": [BORN]}, False),
        ({"relation": "P47", "templates": [BORN]}, True),
        ({"relation": "P47", "templates": ["Who is near [X]? [Y]"], "many": None}, True),
        (ROW, False),
    ],
)
def test_many_is_the_rows_or_else_the_librarys_and_is_written_back(read, row, many):
    relations = read_templates([row])
    [relation] = relations.values()
    assert relation.many is many
    assert read(json.dumps(relation.to_dict())) == read_templates(relation.to_dict()) == relations


TABLE = [
    ["Relation", "Template", "Negative", "Notes"],
    ["Place_of_Birth", BORN, "[X] died in [Y].", "usual"],
    ["place of birth", "Where is [X] from?", "", ""],
]


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(map(",".join, TABLE)),
        "Our wordings\n\n" + "\r\n".join(map(";".join, TABLE)),
        f"wording 1,wording 2,negatives,relation\n{BORN},Where is [X] from?,[X] died in [Y].,Place_of_Birth",
    ],
)
def test_a_csv(text, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    assert read_templates(tmp_path / "t.csv") == EXPECTED


def test_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    for row in ([*TABLE[0], "many"], *TABLE[1:], ["sponsor", None, None, None, True]):
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    assert read_templates(tmp_path / "t.xlsx") == EXPECTED | {"sponsor": Relation("sponsor", (), many=True)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("subject,relation,object\na,b,c", "line 1: Expected the columns relation and template"),
        (f"relation,template,negatve\nr,{BORN},", "line 1: The column 'negatve' is not read"),
        (f"relation,template\nr,{BORN}\nr,[X] was born.", "line 3: The template .* has no blank"),
        (f"relation,template\nr,{BORN}\n,{BORN}", "line 3: The row names no relation"),
        ("relation,template\nr,In [X], it is [Y].\ns,[X] is [Y].", "line 2: The row has 3 cells"),
        ("relation,many\nr,true\nr,FALSE", "line 3: 'many' is 'FALSE' here"),
        ("relation,template\nr,", "line 2: The relation 'r' has no templates"),
        ("relation,template\n", "is empty"),
    ],
)
def test_a_bad_csv(text, message, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(CaliNetError, match=message):
        read_templates(tmp_path / "t.csv")
