import json

import pytest

from calinet_peft import CaliNetError, Fact, read_facts

ENTITY = "http://www.wikidata.org/entity/"
NAMES = ["river", "riverLabel", "mouth", "mouthLabel", "basin", "surveyed"]
ROWS = [
    [f"{ENTITY}Q11", "Oss", f"{ENTITY}Q12", "Grey Sea", f"{ENTITY}Q13", "1871-06-02T00:00:00Z"],
    [f"{ENTITY}Q21", "Yarl", f"{ENTITY}Q22", "Q22", f"{ENTITY}Q23", ""],
]
RECORDS = [{name: cell for name, cell in zip(NAMES, row, strict=True) if cell} for row in ROWS]
FACTS = [Fact("Oss", "mouth", "Grey Sea"), Fact("Oss", "surveyed", "1871-06-02")]
BINDINGS = [{name: {"type": "literal", "value": cell} for name, cell in record.items()} for record in RECORDS]
TERMS = [[f"<{cell}>" if cell.startswith("http") else cell and f'"{cell}"@en' for cell in row] for row in ROWS]
FILES = {
    "csv": "\n".join(map(",".join, [NAMES, *ROWS])),
    "tsv": "\n".join(map("\t".join, [[f"?{name}" for name in NAMES], *TERMS])),
    "json": json.dumps(RECORDS),
    "verbose json": json.dumps({"head": {"vars": NAMES}, "results": {"bindings": BINDINGS}}),
}


@pytest.mark.parametrize("content", FILES.values(), ids=FILES)
def test_labels_stand_for_their_entities(tmp_path, caplog, content):
    (path := tmp_path / "query").write_text(content)
    assert read_facts(path) == read_facts(path, subject="river") == FACTS
    assert read_facts(path, subject="riverLabel", columns="mouthLabel") == FACTS[:1]
    assert "'basin', which holds the addresses of entities" in caplog.text


def test_triples_with_aliases():
    row = {"item": f"{ENTITY}Q11", "itemLabel": "Oss", "propertyLabel": "mouth", "valueLabel": "Grey Sea"}
    assert read_facts([row]) == FACTS[:1]
    assert read_facts([RECORDS[0] | {"mouthAltLabel": "Grey, the Grey"}])[0].aliases == ("Grey", "the Grey")


@pytest.mark.parametrize(
    ("row", "subject"),
    [({"river": ROWS[0][0], "km": "40"}, "river"), ({"subject": "Oss", "relation": "a", "object": ROWS[0][2]}, None)],
)
def test_an_entity_without_its_label_is_not_taught(row, subject):
    with pytest.raises(CaliNetError, match=r"row 1: .*addresses of entities.*Select \?\w+Label"):
        read_facts([row], subject=subject)
