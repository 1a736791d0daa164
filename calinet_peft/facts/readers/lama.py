"""The published layouts of LAMA and ParaRel."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath

from calinet_peft.errors import CaliNetError, listed_places
from calinet_peft.facts.readers.columns import lacks_relation
from calinet_peft.facts.readers.rows import Record, Row
from calinet_peft.facts.template import BLANK

logger = logging.getLogger(__name__)

_RELATION_FILE = re.compile(r"(?:.*/)?(P\d+)\.\w+(?:\.gz)?")
_RELATIONS = "relations.jsonl"  # LAMA's templates
_RELATION_KEYS = {"relation", "template", "label", "description", "type"}
_PATTERN_FOLDERS = ("patterns", "pattern_data/graphs_json", "data/pattern_data/graphs_json", "graphs_json")
_SENTENCES = "masked_sentences"


def relation_of_file(name: str) -> str | None:
    """The Wikidata id of a file such as P36.jsonl. ParaRel's rows state their relation nowhere else."""
    found = _RELATION_FILE.fullmatch(name)
    return found[1] if found else None


def holds_wordings(path: PurePosixPath) -> bool:
    """Whether a file below a LAMA or ParaRel folder has templates, not facts."""
    return path.name == _RELATIONS or not {"patterns", "pattern_data", "graphs_json"}.isdisjoint(path.parts[:-1])


def with_relations(name: str, rows: Iterable[Row]) -> Iterator[Row]:
    """Give rows that have no relation and no prompt their file's relation, or their own masked sentence."""
    relation, skipped = relation_of_file(name), []
    for row in rows:
        if not (relation or _SENTENCES in row.names) or not lacks_relation(row.names):
            yield row
        elif relation:
            yield Row(row.place, (*row.names, "relation"), (*row.cells, relation))
        elif (prompt := _masked_sentence(row)).count(BLANK) > 1:
            skipped.append(row.place)
        else:
            yield Row(row.place, (*row.names, "prompt"), (*row.cells, prompt))
    if skipped:
        logger.warning("Skipped the sentences with several masks (%s).", listed_places(skipped))


def wording_files(location: str) -> list[Path]:
    """ParaRel's patterns, or LAMA's templates, in a folder that was given as templates."""
    root = Path(location).expanduser()
    if (root / _RELATIONS).is_file():
        return [root / _RELATIONS]
    for folder in (*(root / name for name in _PATTERN_FOLDERS), root):
        if files := sorted(path for path in folder.glob("P*.jsonl") if relation_of_file(path.name)):
            return files
    raise CaliNetError(f"{location} is a folder, and has no LAMA or ParaRel wordings. Give the path of a file in it.")


def as_template_rows(name: str, records: list[Record]) -> list[Record]:
    """The rows of a templates file that say what LAMA's or ParaRel's do. Any others stay as they are."""
    rows = [record.value for record in records if isinstance(record.value, Mapping)]
    if len(rows) < len(records):
        return records
    if (relation := relation_of_file(name)) and all("pattern" in row and "relation" not in row for row in rows):
        return [Record(name, {"relation": relation, "templates": [row["pattern"] for row in rows]})]
    if all({"relation", "template"} <= row.keys() <= _RELATION_KEYS for row in rows) and "label" in rows[0]:
        return [
            Record(record.place, {"relation": row["relation"], "templates": row["template"]})
            for record, row in zip(records, rows, strict=True)
            if row["template"]  # the sets that are asked in their own sentences have none
        ]
    return records


def _masked_sentence(row: Row) -> str:
    sentences = row.cells[row.names.index(_SENTENCES)]
    sentence = sentences[0] if isinstance(sentences, list) and sentences else sentences
    return sentence.replace("[MASK]", BLANK) if isinstance(sentence, str) else ""
