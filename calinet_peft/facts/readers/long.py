"""Tables with one fact a row."""

from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.readers.aliases import alias_columns, aliases_in, subject_alias_columns
from calinet_peft.facts.readers.cells import is_placeholder, without_marks
from calinet_peft.facts.readers.edit_layouts import refuse_ripple_edits
from calinet_peft.facts.readers.edit_sets import as_prompt, fact_of_record, is_edit_record
from calinet_peft.facts.readers.refusals import Refusals
from calinet_peft.facts.readers.rows import Row, cell_text
from calinet_peft.facts.readers.selection import Selection
from calinet_peft.facts.readers.sources import columns_of
from calinet_peft.facts.readers.sparql import check_labelled
from calinet_peft.facts.readers.values import KEEP_AS_TYPED, Column, Values, is_verbatim
from calinet_peft.facts.template import template_of_row


class _Parts(NamedTuple):
    """A row whose object is still to be read."""

    row: Row
    subject: str
    relation: str
    prompt: str
    cells: dict[str, object]
    subject_aliases: tuple[str, ...]


def long_facts(rows: Sequence[Row], selection: Selection, values: Values, refusals: Refusals) -> list[Fact]:
    """The facts of each row that is not refused."""
    positions = cache(partial(columns_of, selection=selection))
    read: list[_Parts | Fact] = []
    objects: dict[str, list[object]] = {}
    for row in rows:
        with refusals.at(row.place):
            if is_edit_record(row):
                read.append(fact_of_record(row))
                continue
            refuse_ripple_edits(row)
            read.append(parts := _parts(row, positions(row.names), values))
            objects.setdefault(parts.relation, []).append(parts.cells["object"])
    columns = {relation: values.column(relation, cells) for relation, cells in objects.items()}
    facts: list[Fact] = []
    for each in read:
        if isinstance(each, Fact):
            facts.append(each)
        else:
            with refusals.at(each.row.place):
                facts += _facts(each, columns[each.relation], values)
    return facts


def _parts(row: Row, positions: dict[str, int], values: Values) -> _Parts:
    cells = {part: row.cells[position] for part, position in positions.items()}
    for part in ("subject", "object"):
        check_labelled(row, row.names[positions[part]])
    prompt, subject = cell_text(cells.get("prompt"), "prompt"), cell_text(cells["subject"], "subject")
    if prompt and not is_verbatim(row) and (prompt == "NA" or is_placeholder(without_marks(prompt))):
        prompt = ""
    if not prompt or subject not in prompt:
        subject = values.text(row, subject, "subject")
    relation = values.text(row, cells.get("relation"), "relation")
    naming = [position for position in subject_alias_columns(row.names) if position != positions["subject"]]
    names = aliases_in(row, naming, [subject], values)
    return _Parts(row, subject, "" if prompt and relation == "NA" else relation, prompt, cells, names)


def _facts(parts: _Parts, column: Column, values: Values) -> list[Fact]:
    row, subject, relation, prompt, cells, names = parts
    objects = values.objects(row, cells["object"], column, "object")
    found = {"subject": subject, "relation": relation or prompt, "object": objects}
    if missing := [part for part, value in found.items() if not value]:
        typed = next(
            (cell.strip() for part in missing if isinstance(cell := cells.get(part), str) and cell.strip()), ""
        )
        advice = f", only {typed!r}. Complete the row, or remove it. {KEEP_AS_TYPED}"
        raise CaliNetError(
            f"The row has no {' and no '.join(missing)}{advice if typed else '. Complete it, or remove it.'}"
        )
    if prompt:
        prompt = as_prompt(prompt, subject, objects[0])
        template_of_row(prompt, subject)
    aliases = aliases_in(row, alias_columns(row.names), objects, values)
    return [Fact(subject, relation, text, prompt or None, row.place, aliases, names) for text in objects]
