"""Read the user's own wordings of relations."""

import os
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from calinet_peft.errors import CaliNetError, at
from calinet_peft.facts.library import find_relation
from calinet_peft.facts.readers.cells import is_placeholder
from calinet_peft.facts.readers.columns import column_key, is_misspelling, quoted_names
from calinet_peft.facts.readers.json_records import is_json, read_records
from calinet_peft.facts.readers.lama import as_template_rows, wording_files
from calinet_peft.facts.readers.refusals import Refusals
from calinet_peft.facts.readers.rows import Record, Row, cell_text, numbered, within_limit
from calinet_peft.facts.readers.tables import find_header, read_rows
from calinet_peft.facts.readers.text import File, TextFile, as_text, read_file
from calinet_peft.facts.readers.workbooks import is_workbook, read_workbook
from calinet_peft.facts.relation import Phrases, Relation, relation_key
from calinet_peft.facts.template import Prompt, parse_template
from calinet_peft.facts.wordings import letters_of

TemplateSource: TypeAlias = (
    str | os.PathLike[str] | Mapping[str, Sequence[str] | Relation] | Iterable[Mapping[str, Any]]
)
"""A path ("-" is standard input), rows as a file would hold them, {relation: [templates]}, or what was read."""

_WORDING_KEYS = ("templates", "negatives", "paraphrases", "near_misses")
_KEYS = ("relation", "many", "means", "reply", "modelwrittenby", *map(column_key, _WORDING_KEYS))
_EXAMPLE = '{"relation": "capital", "templates": ["The capital of [X] is [Y]."]}'


_COLUMN = re.compile(
    r"(?P<relation>relations?)|(?P<many>many)"
    r"|(?P<templates>(?:template|wording|pattern)s?\d*)|(?P<negatives>negative(?:template|wording)?s?\d*)"
    r"|(?P<paraphrases>paraphrases?\d*)|(?P<near_misses>nearmiss(?:es)?\d*)|(?P<reply>reply)"
    r"|(?P<model_written_by>modelwrittenby)"
)


def read_templates(source: TemplateSource) -> dict[str, Relation]:
    """Read relations and their wordings, keyed by `relation_key`.

    Args:
        source: The path of a JSON Lines or JSON file whose rows hold "relation", "templates" and optionally
            "negatives", "many" and "means"; an iterable of such dicts; or a mapping from each relation to its
            templates. A row that gives "many" or "means" needs no templates. Without "many" it gets the library's.
            Nor does one with "paraphrases", "near_misses" or a "reply", which join the relation's other wordings.
            A CSV file or a workbook has these as columns. The folder of LAMA or ParaRel gives its published wordings.

    Raises:
        CaliNetError: The file is empty, a relation comes twice or has no templates, or a template is malformed.
    """
    if isinstance(source, Mapping) and (read := {k: v for k, v in source.items() if isinstance(v, Relation)}):
        return read
    relations: dict[str, Relation] = {}
    places: dict[str, str] = {}
    with Refusals() as refusals:
        for place, row in _records(source):
            with refusals.at(place):
                relation = _to_relation(row)
                if (key := relation_key(relation.name)) in relations:
                    raise CaliNetError(
                        f"The relation {relation.name!r} is given twice (first at {places[key]}). "
                        "Put all its templates in one list."
                    )
                relations[key], places[key] = relation, place
    return relations


def _records(source: TemplateSource) -> Iterable[Record]:
    if isinstance(source, str | os.PathLike):
        location = os.fspath(source)
        is_folder = location != "-" and os.path.isdir(os.path.expanduser(location))
        paths: Sequence[str | os.PathLike[str]] = wording_files(location) if is_folder else [location]
        return [record for path in paths for record in _records_of_file(path)]
    if isinstance(source, Mapping):
        if "relation" in source and any(key in source for key in (*_WORDING_KEYS, "many", "means", "reply")):
            return numbered([source])  # one row, not two relations
        return [Record(f"templates[{name!r}]", {"relation": name, "templates": source[name]}) for name in source]
    if isinstance(source, bytes) or hasattr(source, "read") or not isinstance(source, Iterable):
        raise CaliNetError(f"Cannot read templates from {reprlib.repr(source)}. Pass a path, a list of rows or a dict.")
    return numbered(within_limit(source, "The list of templates"))


def _records_of_file(path: str | os.PathLike[str]) -> list[Record]:
    file = read_file(path)
    if is_workbook(file):
        records = records_of_workbook(file)
    else:
        text = as_text(file)
        records = within_limit(read_records(text), file.name) if is_json(text) else records_of_csv(text)
    if not records:
        raise CaliNetError(f"{file.name} is empty: it has no templates. Write a line such as {_EXAMPLE}")
    return as_template_rows(file.name, records)


def _to_relation(row: object) -> Relation:
    if not isinstance(row, Mapping):
        raise CaliNetError(f"{reprlib.repr(row)} is not a relation with its templates. Write it as {_EXAMPLE}")
    fields = _known_fields(row)
    name = cell_text(fields.get("relation"), "relation")
    if not relation_key(name):
        raise CaliNetError(f"The row names no relation; its keys are {reprlib.repr(list(row))}. Write it as {_EXAMPLE}")
    templates = _parse_all(fields.get("templates"), "templates")
    many = _parse_many(fields.get("many"))
    means = _parse_means(fields.get("means"))
    paraphrases = _parse_all(fields.get("paraphrases"), "paraphrases")
    near_misses = _parse_all(fields.get("nearmisses"), "near misses")
    lead = _parse_reply(fields.get("reply"))
    if both := {letters_of(t) for t in (*templates, *paraphrases)} & set(map(letters_of, near_misses)):
        text = next(str(t) for t in near_misses if letters_of(t) in both)
        raise CaliNetError(f"{text!r} is both a wording of {name!r} and a near miss of it. Remove one.")
    if not (templates or paraphrases or near_misses or lead) and many is None and means is None:
        raise CaliNetError(f"The relation {name!r} has no templates. Give at least one, as in {_EXAMPLE}")
    stated = many is not None
    if many is None:
        known = find_relation(means or name)
        many = known is not None and known.many
    negatives = _parse_all(fields.get("negatives"), "negatives")
    return Relation(
        name,
        templates,
        negatives,
        many=many,
        states_many=stated,
        phrases=Phrases(templates=paraphrases),
        near_misses=Phrases(templates=near_misses),
        lead=lead,
        means=means,
        written_by=cell_text(fields.get("modelwrittenby"), "key 'model_written_by'"),
    )


def _parse_reply(value: object) -> str:
    if not (text := cell_text(value, "reply")):
        return ""
    reply = parse_template(text)
    if reply.question or not reply.ends_in_blank:
        raise CaliNetError(f"The reply {text!r} does not end in its answer. Write a sentence that ends in [Y].")
    return reply.before


def _parse_means(value: object) -> str | None:
    if value is None:
        return None
    text = cell_text(value, "key 'means'")
    if text and not find_relation(text):
        raise CaliNetError(f"The key 'means' is {text!r}, which is no built-in relation. Name one, or write \"\".")
    return text


def _parse_many(value: object) -> bool | None:
    if value is None:
        return None
    text = str(value).strip().lower()
    if text not in ("true", "false"):
        raise CaliNetError(f"The key 'many' is {reprlib.repr(value)}. Write true or false.")
    return text == "true"


def _known_fields(row: Mapping[Any, object]) -> dict[str, object]:
    """Other keys are ignored, unless the user seems to have meant one that we read."""
    fields: dict[str, object] = {}
    for name, value in row.items():
        key = column_key(str(name))
        if key in fields:
            raise CaliNetError(f"The key {key!r} comes twice. Keep one.")
        if key in _KEYS:
            fields[key] = value
        elif meant := _meant_key(key, value):
            raise CaliNetError(f"The key {name!r} is not read, but looks like {meant!r}. Rename it, or remove it.")
    return fields


def _meant_key(key: str, value: object) -> str | None:
    if key.startswith("neg") and isinstance(value, list | tuple):  # "neg", "negative_templates"
        return "negatives"
    if key == "nearmiss":
        return "near_misses"
    if isinstance(value, bool) and is_misspelling(key, "many"):
        return "many"
    return next((word for word in _WORDING_KEYS if is_misspelling(key, column_key(word))), None)


def _parse_all(texts: object, key: str) -> tuple[Prompt, ...]:
    if texts is None:
        return ()
    if isinstance(texts, str):
        texts = [texts]
    if not isinstance(texts, list | tuple):
        raise CaliNetError(f"The {key} are {reprlib.repr(texts)}, not a list. Give a list of sentences.")
    return tuple(parse_template(cell_text(text, "template")) for text in texts)


# Templates kept in a spreadsheet, with a row or a column for each wording.


def records_of_workbook(file: File) -> list[Record]:
    """A record for each relation, as a line of JSON would give it."""
    return _gathered(read_workbook(file, None, _score, _check))


def records_of_csv(file: TextFile) -> list[Record]:
    """A record for each relation, as a line of JSON would give it."""
    if (header := find_header(file, _score)) is None:
        return []
    with at(file.place(header.line)):
        _check(header.names)
    return _gathered(read_rows(file, header, None))


def _key(name: str) -> str | None:
    found = _COLUMN.fullmatch(column_key(name))
    return found.lastgroup if found else None


def _score(names: Sequence[str]) -> int:
    return len(set(map(_key, names)) - {None})


def _check(names: Sequence[str]) -> None:
    keys = list(map(_key, names))
    if keys.count("relation") != 1 or not {"templates", "many", "paraphrases", "near_misses", "reply"} & set(keys):
        raise CaliNetError(
            "Expected the columns relation and template, and optionally negative and many; "
            f"found {quoted_names(names)}. Correct the column names, or write JSON Lines."
        )
    for name, key in zip(names, keys, strict=True):
        if key is None and any(is_misspelling(name.rstrip("0123456789"), word) for word in ("template", "negative")):
            raise CaliNetError(f"The column {name!r} is not read, but looks like one of wordings. Rename it.")


def _gathered(rows: Iterable[Row]) -> list[Record]:
    places: dict[str, str] = {}
    relations: dict[str, dict[str, Any]] = {}
    with Refusals() as refusals:
        for row in rows:
            with refusals.at(row.place):
                keyed = ((_key(name), cell) for name, cell in zip(row.names, row.cells, strict=True))
                texts = ((key, cell_text(cell, "cell")) for key, cell in keyed if key)
                cells = [(key, text) for key, text in texts if text and not is_placeholder(text)]
                if not (name := dict(cells).get("relation")):
                    raise CaliNetError("The row names no relation. Complete the row, or remove it.")
                places.setdefault(relation_key(name), row.place)
                _add(relations.setdefault(relation_key(name), {"relation": name}), cells)
    return [Record(places[key], relation) for key, relation in relations.items()]


def _add(relation: dict[str, Any], cells: Iterable[tuple[str, str]]) -> None:
    for key, text in cells:
        if key == "many" and relation.setdefault(key, text.lower()) != text.lower():
            raise CaliNetError(f"'many' is {text!r} here, and {relation[key]!r} above. Keep one.")
        if key in ("reply", "model_written_by") and relation.setdefault(key, text) != text:
            raise CaliNetError(f"{key!r} is {text!r} here, and {relation[key]!r} above. Keep one.")
        if key in ("templates", "negatives", "paraphrases", "near_misses"):
            parse_template(text)  # so that an error gives this row
            relation.setdefault(key, []).append(text)
