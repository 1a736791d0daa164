"""`calinet facts`."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from calinet_peft.cli.app import app, library
from calinet_peft.cli.options import Device, Dtype, Facts, Json, Overwrite, Quiet, Seed
from calinet_peft.cli.outputs import Outputs
from calinet_peft.cli.table_options import Columns, Sheet, Split, Subject, read_table, read_wordings
from calinet_peft.errors import CaliNetError
from calinet_peft.facts.meanings import describe_meanings, meanings_of
from calinet_peft.facts.readers.passages import is_prose
from calinet_peft.facts.readers.reading import as_rows
from calinet_peft.facts.review import warn_of_conflicts, warn_of_unnamed_subjects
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
    writer: Annotated[
        str | None,
        Option(metavar="MODEL", help="A chat model, to read facts out of a .md or .txt file, or to write wordings."),
    ] = None,
    write_templates: Annotated[
        Path | None,
        Option(metavar="FILE", help="Save the writer's wordings of relations that are not built in, as .json."),
    ] = None,
    language: Annotated[
        str | None, Option(metavar="NAME", help="The language of those wordings. By default, that of each relation.")
    ] = None,
    endpoint: Annotated[
        str | None,
        Option(
            metavar="URL",
            help="Send the writer's requests, which hold your text or facts, to this OpenAI-compatible server. "
            "A key is read from CALINET_API_KEY.",
        ),
    ] = None,
    json_file: Json = None,
    overwrite: Overwrite = False,
    seed: Seed = 0,
    device: Device = None,
    dtype: Dtype = None,
    quiet: Quiet = False,
) -> None:
    """Print the facts as read, in JSON Lines. Loads no model, unless --writer names one."""
    placing = {"endpoint": endpoint, "device": device, "dtype": dtype}
    is_text = all(option is None for option in (subject, columns or None, sheet, split)) and is_prose(facts)
    _check_writing(writer, write_templates, language, placing, is_text)
    Outputs(json_file, templates=write_templates, inputs=(facts, templates, writer)).check(overwrite)
    wordings = read_wordings(templates)
    options = {**placing, "progress": not quiet}
    if writer is not None and is_text:
        extraction = library(quiet).extract_facts(writer, facts, **options)
        _tell(extraction.dropped)
        if not (table := extraction.facts):
            raise CaliNetError(f"{writer} gave no row that {facts} bears out. Try a larger model as --writer.")
        _tell([f"{extraction.writer} wrote these rows. Check each against its source before you teach it."])
        result = extraction.to_dict()
    else:
        try:
            table = read_table(facts, subject, columns, sheet, split, wordings) or []
        except CaliNetError as error:
            hint = " If it is text, a chat model can make a table of it: give --writer MODEL."
            raise CaliNetError(f"{error}{hint * is_text}") from None
        result = {"facts": as_rows(table, wordings)}
    warn_of_conflicts(table, wordings)
    warn_of_unnamed_subjects(table)
    _tell(describe_meanings(table, meanings_of(wordings or {}, table)))
    if json_file:
        write_json(json_file, result, overwrite)
    for row in result["facts"]:
        line = json.dumps(row, ensure_ascii=False)
        print(line if line.isprintable() or printable(line) == line else json.dumps(row))
    if write_templates is not None:
        written = library(quiet).write_templates(writer, table, templates=wordings, language=language, **options)
        _save(written, write_templates, overwrite)


def _check_writing(
    writer: str | None, output: Path | None, language: str | None, placing: dict[str, str | None], is_text: bool
) -> None:
    given = [name for name, option in {"write-templates": output, "language": language, **placing}.items() if option]
    if writer is None and given:
        raise CaliNetError(f"--{given[0]} applies to a writer. Name a chat model with --writer, or leave it out.")
    if writer is not None and output is None and not is_text:
        raise CaliNetError(
            "For a table, --writer writes wordings. Say where to save them, with --write-templates FILE.json. "
            "To read facts out of text, give a .md or .txt file."
        )
    if language and output is None:
        raise CaliNetError("--language is that of the wordings. Give --write-templates FILE.json too, or leave it out.")
    if output is not None and output.suffix.lower() != ".json":
        raise CaliNetError(f"--write-templates names {output}, but the file will be JSON. End its name in .json.")


def _save(written: Any, path: Path, overwrite: bool) -> None:
    _tell(written.dropped)
    if not written.templates:
        _tell([f"There are no wordings to save, so {path} was not written."])
        return
    written.save(path, overwrite=overwrite)
    names = ", ".join(map(repr, written.written)) or "no new relation"
    _tell([f"Saved {path}, with model-written wordings for {names}. Read it, and then give it as --templates."])


def _tell(lines: Iterable[object]) -> None:
    for line in lines:
        print(printable(str(line)), file=sys.stderr)
