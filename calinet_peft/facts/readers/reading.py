"""Read facts from a file or from Python objects."""

import logging
from collections.abc import Sequence
from typing import Any

from calinet_peft.errors import CaliNetError, at
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.readers.aliases import alias_columns, subject_alias_columns
from calinet_peft.facts.readers.chats import with_chats_opened
from calinet_peft.facts.readers.columns import has_column, quoted_names
from calinet_peft.facts.readers.edit_sets import edits_of, is_edit_record
from calinet_peft.facts.readers.faqs import with_subjects
from calinet_peft.facts.readers.long import long_facts
from calinet_peft.facts.readers.refusals import Refusals
from calinet_peft.facts.readers.rows import Row
from calinet_peft.facts.readers.selection import Columns, Selection
from calinet_peft.facts.readers.sources import FactSource, columns_of, rows_of
from calinet_peft.facts.readers.sparql import labelled
from calinet_peft.facts.readers.template_files import TemplateSource, read_templates
from calinet_peft.facts.readers.values import VERBATIM, Values
from calinet_peft.facts.readers.wide import wide_facts
from calinet_peft.facts.readers.wide_columns import is_wide
from calinet_peft.facts.wordings import Phrasebook

__all__ = ["FactSource", "read_facts"]

logger = logging.getLogger(__name__)


def read_facts(
    source: FactSource,
    *,
    subject: str | None = None,
    columns: Columns | None = None,
    sheet: str | None = None,
    split: str | None = None,
    templates: TemplateSource | None = None,
) -> list[Fact]:
    """Read every row as a fact, in input order, duplicates and conflicts included.

    Args:
        source: The path of a CSV, TSV, JSON Lines, JSON or Parquet file or of a workbook ("-" is standard input), or
            of a folder of these, such as LAMA's or ParaRel's; "hf://datasets/OWNER/NAME"; an iterable of Facts, dicts
            or (subject, relation, object) tuples; a `datasets.Dataset`; or a pandas DataFrame.
            The records of editing benchmarks and the results of SPARQL queries are recognised by their keys.
            So are questions and answers, and chats. A span of each question becomes its subject.
        subject: The column of subjects, in a wide table: one with a column for each property.
        columns: The columns of a wide table that give facts: names, or {name: relation}. By default, all.
        sheet: The sheet of a workbook. By default, the one that has the columns.
        split: The split of a Hub dataset or a folder, if it has several.
        templates: Your wordings. In a relation that they mark as many, a cell may list several objects.

    Raises:
        CaliNetError: There are no facts, or a row cannot be read for certain.
    """
    selection = Selection(subject, columns, sheet, split)
    values = _values(templates)
    with Refusals() as refusals:
        name, found = rows_of(source, refusals, selection)
        rows, selection = labelled(list(found), selection)
        wide = bool(rows) and is_wide(rows[0].names, selection)
        if wide:
            facts = wide_facts(rows, selection, values, refusals)
        else:
            if rows and selection.names_columns:
                _warn_if_maybe_wide(rows[0], selection)
            else:
                rows = list(with_subjects(with_chats_opened(rows, refusals), refusals))
            facts = long_facts(edits_of(rows, refusals), selection, values, refusals)
    values.warn()
    if facts:
        return facts
    if wide:
        raise CaliNetError(f"{name} has no row in which the subject and a column to learn are filled. Name others.")
    raise CaliNetError(f"{name} is empty: it has no facts. Add a row with a subject, a relation and an object.")


def as_rows(facts: Sequence[Fact], templates: TemplateSource | None = None) -> list[dict[str, Any]]:
    """Rows from which `read_facts` gives these facts again. Those that it would change are marked as verbatim."""
    dicts = [fact.to_dict() for fact in facts]
    rows = [Row(str(number), tuple(each), tuple(each.values())) for number, each in enumerate(dicts)]
    read = long_facts(rows, Selection(), _values(templates), Refusals())
    again = {(fact.origin, fact, fact.aliases, fact.subject_aliases) for fact in read}
    return [
        each if (row.place, fact, fact.aliases, fact.subject_aliases) in again else each | {VERBATIM: True}
        for fact, row, each in zip(facts, rows, dicts, strict=True)
    ]


def _values(templates: TemplateSource | None) -> Values:
    return Values(Phrasebook({} if templates is None else read_templates(templates), lambda _: True).allows_many)


def _warn_if_maybe_wide(row: Row, selection: Selection) -> None:
    """A wide table can have properties called Value and Attribute."""
    if has_column(row.names, "object") or is_edit_record(row):
        return
    with at(row.place):
        used = columns_of(row.names, selection).values()
    read = (*used, *alias_columns(row.names), *subject_alias_columns(row.names))
    if others := [name for i, name in enumerate(row.names) if name and i not in read]:
        logger.warning(
            "Read one fact a row, from %s, and passed over %s. If each column is a property, name them with --column.",
            *(quoted_names([row.names[i] for i in used]), quoted_names(others)),
        )
