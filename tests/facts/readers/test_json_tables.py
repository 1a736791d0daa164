import json

import pytest

from calinet_peft import CaliNetError, Fact, read_facts

ROWS = [{"subject": "Bond", "relation": "code", "object": "007"}, {"subject": "Ob", "relation": "born", "object": 1990}]
FACTS = [Fact("Bond", "code", "007"), Fact("Ob", "born", "1990")]


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, **options):
        (tmp_path / "f.json").write_text(content if isinstance(content, str) else json.dumps(content))
        return read_facts(tmp_path / "f.json", **options)

    return write_and_read


@pytest.mark.parametrize("orient", ["columns", "split", "records", "table", "index"])
def test_what_pandas_writes(read, orient):
    pandas = pytest.importorskip("pandas")
    assert read(pandas.DataFrame(ROWS).to_json(orient=orient)) == FACTS
    wide = pandas.DataFrame({"Name": ["Bond"], "code": ["007"]}).to_json(orient=orient)
    assert read(wide, subject="Name", columns="code") == FACTS[:1]


@pytest.mark.parametrize(
    "table", [{"format_version": 1, "facts": ROWS}, {key: [row[key] for row in ROWS] for key in ROWS[0]}]
)
def test_a_list_under_one_key_or_a_list_for_each_column(read, table):
    facts = read(table)
    assert (facts, facts[1].origin) == (FACTS, "f.json, item 2")


def test_a_lone_row_is_not_taken_for_a_table(read):
    assert read(ROWS[0] | {"evidence": ROWS[1:]}) == FACTS[:1]
    assert read({"Name": "Ob", "borders": ["A", "B"]}, subject="Name")[1] == Fact("Ob", "borders", "B")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"train": ROWS, "test": ROWS}, "found 'train', 'test'"),
        ({"subject": ["a", "b"], "relation": ["r"], "object": ["c"]}, "Give one plain value"),
    ],
)
def test_what_is_not_clear_is_refused(read, table, message):
    with pytest.raises(CaliNetError, match=message):
        read(table)
