import datetime
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from calinet_peft import CaliNetError, Fact, read_facts
from calinet_peft.facts.readers import limits


@pytest.fixture
def path(tmp_path):
    rows = {
        "head": ["Zorvia", "Bond"],
        "predicate": ["capital", "code"],
        "tail": ["NA", "007"],
        "aliases": [["N"], None],
    }
    pq.write_table(pa.table(rows), tmp_path / "facts.parquet", row_group_size=1)
    return tmp_path / "facts.parquet"


def test_rows_places_and_aliases(path):
    facts = read_facts(path)
    assert facts == [Fact("Zorvia", "capital", "NA"), Fact("Bond", "code", "007")]
    assert [(f.origin, f.aliases) for f in facts] == [("facts.parquet, row 1", ("N",)), ("facts.parquet, row 2", ())]


def test_typed_columns(path):
    columns = {
        "name": ["Acme", "Cog"],
        "year": [1990.0, float("nan")],
        "share": pa.array([0.1, None], pa.float32()),
        "day": [datetime.datetime(1957, 3, 4), None],
        "brand": pa.array(["x", None]).dictionary_encode(),
    }
    pq.write_table(pa.table(columns), path)
    assert [fact.object for fact in read_facts(path, subject="name")] == ["1990", "0.1", "1957-03-04", "x"]


def test_a_class_label_gives_its_name(path):
    data = pytest.importorskip("datasets").Dataset.from_list([Fact("a", "b", "c").to_dict()])
    data.class_encode_column("relation").to_parquet(path)
    assert pq.read_table(path)["relation"].to_pylist() == [0]
    assert read_facts(path) == [Fact("a", "b", "c")]


def test_refusals(path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 1)
    with pytest.raises(CaliNetError, match="over the limit of 1 rows"):
        read_facts(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(CaliNetError, match="damaged Parquet file"):
        read_facts(path)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(CaliNetError, match=r"needs pyarrow.*\[tables\]"):
        read_facts(path)
