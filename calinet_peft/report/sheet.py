"""The facts of a result as CSV, for a spreadsheet."""

import csv
import io
import json
from collections.abc import Sequence

from calinet_peft.facts.readers.cells import REPORT_COLUMN, guarded
from calinet_peft.report.outcomes import Row
from calinet_peft.report.text import printable

_BYTE_ORDER_MARK = "\ufeff"  # without it, Excel reads UTF-8 in the local code page


def as_csv(rows: Sequence[Row], compared: bool) -> str:
    """A line for each fact, in the table's order. `compared` adds what the model said without its adapter."""
    lines = [_cells(row, compared) for row in rows]
    sheet = io.StringIO()
    writer = csv.writer(sheet, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(lines[0])
    writer.writerows([_inert(cell) if isinstance(cell, str) else cell for cell in line.values()] for line in lines)
    return _BYTE_ORDER_MARK + sheet.getvalue()


def _cells(row: Row, compared: bool) -> dict[str, str | float | None]:
    fact, example = row.fact, row.example
    measured: dict[str, tuple[str | float | None, str | float | None]] = {
        "said": (example.before, example.after),
        "wordings_right": (row.right_before, row.right),
        "cka": (row.cka_before, fact.cka),
    }
    cells: dict[str, str | float | None] = {
        "subject": fact.subject,
        "relation": fact.relation,
        "object": fact.object,
        "prompt": row.row_prompt,
        "aliases": _joined(fact.aliases),
        "result": row.outcome.label,
        REPORT_COLUMN: len(row.trials),
        "asked": example.prompt,
    }
    for name, (before, after) in measured.items():
        cells |= {f"{name}_before": before, f"{name}_after": after} if compared else {name: after}
    return cells | ({"rank": row.rank} if row.is_ranked else {}) | {"problem": row.cause}


def _joined(aliases: Sequence[str]) -> str:
    """In a form that the reader of facts splits again."""
    if any("|" in alias or ";" in alias for alias in aliases):
        return json.dumps(list(aliases), ensure_ascii=False)
    return " | ".join(aliases)


def _inert(text: str) -> str:
    return guarded(printable(text))
