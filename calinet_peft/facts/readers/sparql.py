"""The results of a SPARQL query, such as Wikidata's, in which a column `xLabel` names the entities of `x`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.readers.columns import subject_column
from calinet_peft.facts.readers.rows import Row
from calinet_peft.facts.readers.selection import Selection
from calinet_peft.facts.readers.values import is_verbatim

_LABEL = re.compile(r"\??(?P<of>[a-z]\w*?)(?P<alternative>Alt)?Label")
_ENTITY = re.compile(r"<?https?://(?:[^/\s]+/entity/|(?:\w+\.)?dbpedia\.org/resource/)\S+")
_ADDRESS = re.compile(r"<?https?://\S+")
_TSV_TERM = re.compile(r'"(?P<text>.*)"(?:@[\w-]+|\^\^\S+)|<(?P<address>\w+:\S+)>', re.DOTALL)
_UNLABELLED = "holds the addresses of entities, not their labels"


def bindings_of(table: Mapping[str, Any]) -> list[object]:
    """The rows of results in the standard JSON layout. Any other object has none."""
    try:
        names = table["head"]["vars"]
        return [{n: row[n]["value"] if n in row else None for n in names} for row in table["results"]["bindings"]]
    except (KeyError, TypeError):
        return []


def is_result(names: Sequence[str]) -> bool:
    """Whether a header is that of a query's results, whose columns are known only once `labelled` has named them."""
    return any(map(_LABEL.fullmatch, names)) or {name[:1] for name in names} == {"?"}


def labelled(rows: list[Row], selection: Selection) -> tuple[list[Row], Selection]:
    """Put each label in the place of its entity. Unless told otherwise, the first column holds the subjects."""
    if not rows or is_verbatim(rows[0]) or not (is_result(rows[0].names) or any(map(_is_entity, rows[0].cells))):
        return rows, selection
    records = [{n.removeprefix("?"): _plain(cell) for n, cell in zip(r.names, r.cells, strict=True)} for r in rows]
    names = list(dict.fromkeys(name for record in records for name in record))
    labels = {name: found for name in names if (found := _LABEL.fullmatch(name)) and _replaces(found, records)}
    renamed = {name: found["of"] + " aliases" * bool(found["alternative"]) for name, found in labels.items()}
    aside = {n: _UNLABELLED for n in names if n not in renamed.values() and any(_is_entity(r.get(n)) for r in records)}
    order = tuple(dict.fromkeys(renamed.get(name, name) for name in names))
    if not selection.subject and order[0] in renamed.values() and not subject_column(order):
        selection = replace(selection, subject=order[0])

    def row_of(row: Row, record: dict[str, object]) -> Row:
        record |= {renamed[name]: _label(record, name, found) for name, found in labels.items()}
        return Row(row.place, order, tuple(map(record.get, order)), {**row.aside, **aside})

    return list(map(row_of, rows, records)), selection


def check_labelled(row: Row, name: str) -> None:
    """Fail if a column that a fact cannot do without holds only addresses."""
    if row.aside.get(name) == _UNLABELLED:
        raise CaliNetError(f"The column {name!r} {_UNLABELLED}. Select ?{name}Label in the query too.")


def _is_entity(cell: object) -> bool:
    return isinstance(cell, str) and _ENTITY.fullmatch(cell) is not None


def _plain(cell: object) -> object:
    found = _TSV_TERM.fullmatch(cell) if isinstance(cell, str) else None
    return (found["address"] or found["text"].replace('\\"', '"')) if found else cell


def _replaces(label: re.Match[str], records: list[dict[str, object]]) -> bool:
    """Whether the column that a label belongs to is absent, or holds only addresses and the labels themselves."""
    pairs = ((record.get(label["of"]), record.get(label.string)) for record in records)
    return bool(label["alternative"]) or all(not x or x == text or _ADDRESS.match(str(x)) for x, text in pairs)


def _label(record: dict[str, object], name: str, label: re.Match[str]) -> object:
    """Wikidata gives an entity's id where it has no label, and an address for a value that is unknown."""
    text, entity = record.get(name), str(record.get(label["of"]) or "")
    if not isinstance(text, str):
        return text
    if label["alternative"]:
        return text.split(", ")
    is_id = (
        entity.endswith(f"/{text}") and re.fullmatch(r"[QPL]\d+", text) if entity else re.fullmatch(r"Q\d{3,}", text)
    )
    return None if is_id or "/.well-known/genid/" in text else text
