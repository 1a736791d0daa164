"""The options that say which part of FACTS to read."""

import re
from pathlib import Path
from typing import Annotated

from typer import Option

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.readers.reading import read_facts
from calinet_peft.facts.readers.template_files import read_templates
from calinet_peft.facts.relation import Relation
from calinet_peft.facts.review import folded
from calinet_peft.facts.revision import other_names

_ONLY_FACTS = (
    "--subject, --column, --sheet and --split apply only to FACTS. To keep or withdraw the facts of such a table, "
    "save what `calinet facts` prints for it, and give that file."
)

Subject = Annotated[
    str | None,
    Option("--subject", metavar="COLUMN", help="In a table with a column per property, that of the subjects."),
]
Columns = Annotated[
    list[str] | None,
    Option(
        "--column",
        "--columns",
        metavar="COLUMN[=RELATION]",
        help="A column of such a table to take facts from; repeat for more. By default, all.",
    ),
]
Sheet = Annotated[str | None, Option("--sheet", metavar="NAME", help="The sheet, if a workbook has several tables.")]
Split = Annotated[str | None, Option("--split", metavar="NAME", help="The split of a Hub dataset or a folder.")]


def read_wordings(path: Path | None) -> dict[str, Relation] | None:
    """The file of --templates. It is read first, since it says in which relations a cell may list several objects."""
    return None if path is None else read_templates(path)


def read_table(
    facts: str | None,
    subject: str | None,
    columns: list[str] | None,
    sheet: str | None,
    split: str | None,
    templates: dict[str, Relation] | None = None,
) -> list[Fact] | None:
    """The facts that a command works on, with duplicates folded. None if it was given no table."""
    if facts is not None:
        rows = read_facts(
            facts, subject=subject, columns=columns or None, sheet=sheet, split=split, templates=templates
        )
        other_names(rows)  # refuses a name that is ambiguous
        return folded(rows)
    if columns or any(option is not None for option in (subject, sheet, split)):
        raise CaliNetError(_ONLY_FACTS)
    return None


def read_beside(path: Path | None, flag: str, templates: dict[str, Relation] | None = None) -> list[Fact] | None:
    """The table of --keep or --withdraw, which those options do not reach."""
    try:
        return None if path is None else folded(read_facts(path, templates=templates))
    except CaliNetError as error:
        advises_options = re.search(r"--(subject|sheet|split)\b", str(error))
        raise CaliNetError(f"{flag}: {error}" + (f" But {_ONLY_FACTS}" if advises_options else "")) from None
