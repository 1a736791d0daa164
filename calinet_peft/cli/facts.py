"""`calinet facts`."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from calinet_peft.cli.app import app
from calinet_peft.cli.options import Facts, Json, Overwrite, Seed
from calinet_peft.cli.report_options import Outputs
from calinet_peft.cli.table_options import Columns, Sheet, Split, Subject, read_table, read_wordings
from calinet_peft.facts.meanings import describe_meanings, meanings_of
from calinet_peft.facts.reading import as_rows
from calinet_peft.facts.review import warn_of_conflicts
from calinet_peft.report.text import printable
from calinet_peft.storage import write_json


@app.command("facts", short_help="Print the facts of a table as they are read.")
def facts_command(
    facts: Facts,
    templates: Annotated[
        Path | None, Option(metavar="FILE", help="Also check these wordings, and heed what they mark as many.")
    ] = None,
    subject: Subject = None,
    columns: Columns = None,
    sheet: Sheet = None,
    split: Split = None,
    json_file: Json = None,
    overwrite: Overwrite = False,
    seed: Seed = 0,
) -> None:
    """Print the facts as read, in JSON Lines. Loads no model."""
    Outputs(json_file, inputs=(facts, templates)).check(overwrite)
    wordings = read_wordings(templates)
    table = read_table(facts, subject, columns, sheet, split, wordings) or []
    warn_of_conflicts(table, wordings)
    for sentence in describe_meanings(table, meanings_of(wordings or {}, table)):
        print(printable(sentence), file=sys.stderr)
    rows = as_rows(table, wordings)
    if json_file:
        write_json(json_file, {"facts": rows}, overwrite)
    for row in rows:
        line = json.dumps(row, ensure_ascii=False)
        print(line if line.isprintable() or printable(line) == line else json.dumps(row))
