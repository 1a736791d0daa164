"""Read facts from a file or from Python objects."""

import reprlib
from collections.abc import Iterable
from functools import cache

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.columns import find_columns
from calinet_peft.facts.edit_sets import fact_of_record, is_edit_record, with_targets
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.rows import Row, at, cell_text
from calinet_peft.facts.sources import TRIPLE, FactSource, rows_of
from calinet_peft.facts.template import template_of_row

__all__ = ["FactSource", "read_facts"]


def read_facts(source: FactSource) -> list[Fact]:
    """Read every row as a fact, in input order, duplicates and conflicts included.

    Args:
        source: The path of a CSV, TSV, JSON Lines or JSON file ("-" is standard input); an iterable of Facts,
            dicts or (subject, relation, object) tuples; a `datasets.Dataset`; or a pandas DataFrame.
            Records of CounterFact, zsRE and KnowEdit are recognised by their keys.

    Raises:
        CaliNetError: There are no facts, or a row cannot be read for certain.
    """
    name, rows = rows_of(source)
    facts = _to_facts(with_targets(rows))
    if not facts:
        raise CaliNetError(f"{name} is empty: it has no facts. Add a row with a subject, a relation and an object.")
    return facts


def _to_facts(rows: Iterable[Row]) -> list[Fact]:
    facts = []
    columns = cache(find_columns)
    for row in rows:
        with at(row.place):
            facts.append(fact_of_record(row) if is_edit_record(row) else _to_fact(row, columns(row.names)))
    return facts


def _to_fact(row: Row, columns: dict[str, int]) -> Fact:
    cells = {part: cell_text(row.cells[position], part) for part, position in columns.items()}
    prompt = cells.get("prompt") or None
    missing = [part for part in TRIPLE if not cells.get(part) and not (part == "relation" and prompt)]
    if missing:
        lacks = " and no ".join(missing)
        raise CaliNetError(f"The row {reprlib.repr(list(row.cells))} has no {lacks}. Complete the row, or remove it.")
    if prompt:
        template_of_row(prompt, cells["subject"])
    return Fact(cells["subject"], cells.get("relation", ""), cells["object"], prompt, origin=row.place)
