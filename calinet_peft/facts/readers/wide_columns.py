"""Which columns of a wide table hold the subjects, and which are learnt."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from functools import lru_cache
from typing import NamedTuple

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.library import find_relation
from calinet_peft.facts.readers.aliases import alias_columns_by_owner, subject_alias_columns
from calinet_peft.facts.readers.cells import without_marks
from calinet_peft.facts.readers.columns import column_key, count_known, quoted_names, subject_column
from calinet_peft.facts.readers.faqs import refuse_questions_as_subjects
from calinet_peft.facts.readers.rows import Row, cell_text, folded_text
from calinet_peft.facts.readers.selection import Selection
from calinet_peft.facts.readers.values import VERBATIM
from calinet_peft.facts.relation import Relation, relation_key

logger = logging.getLogger(__name__)

_COUNTER = re.compile(r"Unnamed: \d+|__index_level_\d+__|index|#|No\.?|Nr\.?|Row", re.IGNORECASE)


# Model-labelled. The library knows these names, but above a column they often mean something else.
# The names of loose relations are not listed: their objects and the other columns decide, as in any table.
_VAGUE = {
    *("affiliation", "artist", "category", "channel", "class", "club", "company", "denomination"),
    *("discipline", "education", "field", "home", "kind", "label", "language", "membership", "money"),
    *("network", "origin", "ownership", "party", "passport", "place", "position", "president"),
    *("school", "site", "state", "style", "symbol", "team", "teams", "trade", "type"),
}
_STANDARD = re.compile(r"^(?:GICS|ICB|NAICS|SIC|NACE|UN|ISO[ -]?\d*)[ _-]+")
_ORNAMENTS = re.compile(r"\[\w+\]|\*|\((?:s|name|city)\)|[ _-](?:name|label)$", re.IGNORECASE)


class Property(NamedTuple):
    column: str
    relation: str


def count_named(names: Sequence[str], selection: Selection) -> int:
    """How many of the user's columns are among these names. A header scores two or more."""
    wanted = [name for name, _ in _wanted(names, selection)]
    has_subject = _matches(names, selection.subject) if selection.subject else subject_column(names)
    others = sum(bool(_matches(names, name)) for name in wanted) if wanted else sum(map(bool, names)) > 1
    return bool(has_subject) + others


def is_wide(names: Sequence[str], selection: Selection) -> bool:
    """A table with relation and object columns is an ordinary one, even if its subject column had to be named."""
    return selection.columns is not None or (selection.subject is not None and count_known(["subject", *names]) < 3)


def position_of(names: Sequence[str], name: str) -> int:
    """Where the column that the user named stands."""
    found = _matches(names, name)
    if len(found) > 1:
        raise CaliNetError(f"{len(found)} columns are called {name!r}. Rename all but one.")
    if not found:
        close = get_close_matches(name, names, n=1) or [each for each in names if name_key(name) in name_key(each)]
        hint = f"Did you mean {close[0]!r}?" if close else "Give one of them."
        raise CaliNetError(f"There is no column {name!r}. The columns are {quoted_names(names)}. {hint}")
    return found[0]


def check_columns(names: Sequence[str], selection: Selection) -> None:
    """Fail if a header lacks a column that the user named."""
    _subject(names, selection)
    for name, _ in _wanted(names, selection):
        position_of(names, name)


def choose_columns(names: tuple[str, ...], selection: Selection, rows: Sequence[Row]) -> tuple[str, list[Property]]:
    """The subject's column, and the columns to learn: by default, all others that have a name and are not aside."""
    subject = _subject(names, selection)
    refuse_questions_as_subjects(subject, names)
    wanted = {names[position_of(names, name)]: relation for name, relation in _wanted(names, selection)}
    if subject in wanted:
        raise CaliNetError(f"The column {subject!r} holds the subjects, so it cannot be learnt. Name another.")
    if not wanted:
        aliases = alias_columns_by_owner(names)
        apart = {subject, *(names[position] for name in names for position in aliases.get(column_key(name), ()))}
        apart.update(names[position] for position in subject_alias_columns(names))
        aside = {name_key(name): why for row in rows for name, why in row.aside.items()}
        wanted = {name: None for name in names if name.strip() and name not in apart and name_key(name) != VERBATIM}
        aside |= {name_key(name): "numbers the rows" for name in wanted if _counts_rows(name, rows)}
        for name in [name for name in wanted if name_key(name) in aside]:
            logger.warning(
                "Left out the column %r, which %s. To learn it, name it with --column.", name, aside[name_key(name)]
            )
            del wanted[name]
    if not wanted:
        raise CaliNetError(f"The table has only the column {subject!r} to read. Add a column for each property.")
    unstated = [name for name, relation in wanted.items() if relation is None]
    guessed = dict(
        zip(unstated, relations_of([cell_text(_bare(name), "column name") for name in unstated]), strict=True)
    )
    return subject, [Property(name, relation or guessed[name]) for name, relation in wanted.items()]


def naming_columns(names: tuple[str, ...], subject: str, learnt: Sequence[Property]) -> list[str]:
    """The columns of other names for the subject. One that is learnt, or has a property's aliases, is none of them."""
    owned = alias_columns_by_owner(names)
    own = owned.pop(column_key(subject), [])
    taken = {subject, *(column for column, _ in learnt)}
    taken.update(names[position] for name in names for position in owned.get(column_key(name), ()))
    return [names[i] for i in sorted({*own, *subject_alias_columns(names)}) if names[i] not in taken]


def _subject(names: Sequence[str], selection: Selection) -> str:
    name = selection.subject or subject_column(names)
    if name is None:
        raise CaliNetError(f"Name the column of subjects with --subject. The columns are {quoted_names(names)}.")
    return names[position_of(names, name)]


def _wanted(names: Sequence[str], selection: Selection) -> list[tuple[str, str | None]]:
    """Each column with the relation stated for it. A comma or = is part of a name only if a column has that name."""

    def parsed(text: str) -> tuple[str, str | None]:
        name, equals, relation = text.rpartition("=")
        return (text, None) if not equals or _matches(names, text) else (name, _relation(name, relation))

    if isinstance(selection.columns, Mapping):
        return [(name, _relation(name, relation)) for name, relation in selection.columns.items()]
    wanted = []
    for text in selection.named_columns:
        whole = _matches(names, parsed(text)[0])
        parts = [] if whole else [part for part in text.split(",") if part.strip()]
        wanted += [parsed(part.strip()) for part in parts or [text]]
    return wanted


def _relation(column: str, relation: object) -> str:
    if not (text := cell_text(relation, "relation")):
        raise CaliNetError(f'The relation for the column {column!r} is empty. Write "{column}=RELATION".')
    return text


def _matches(names: Sequence[str], name: str) -> list[int]:
    """The columns with this very name, or failing that with the same letters and digits."""
    found = [i for i, each in enumerate(names) if each == name]
    for wanted in (name_key(name), name_key(name.removesuffix("Label"))):  # SPARQL's labels have been renamed
        found = found or [i for i, each in enumerate(names) if name_key(each) == wanted]
    return found


@lru_cache(maxsize=4096)
def name_key(name: str) -> str:
    """The form in which the names of a wide table's columns are compared."""
    return column_key(_bare(name)) or name.strip()


def _bare(name: str) -> str:
    return without_marks(folded_text(name))


def _counts_rows(name: str, rows: Sequence[Row]) -> bool:
    """Whether a column only numbers the rows, as the index that pandas saves does."""
    if not _COUNTER.fullmatch(name):
        return False
    texts = [str(row.cells[row.names.index(name)]).strip() for row in rows if name in row.names]
    is_index = "_" in name or ":" in name
    return all(map(str.isdecimal, texts)) and (is_index or texts[:2] in (["0"], ["1"], ["0", "1"], ["1", "2"]))


# The relation that a wide table's column stands for.


def relations_of(names: Sequence[str]) -> list[str]:
    """For each column the library's relation if one clearly fits, and otherwise a name that gets generic wordings."""
    fits = [_fit(name) for name in names]
    claims = Counter(fit.name for fit in fits if fit)
    relations = []
    for name, fit in zip(names, fits, strict=True):
        known = find_relation(name)
        if fit and (claims[fit.name] == 1 or relation_key(name) == fit.name):
            relations.append(name if known else _without_ornaments(name) if fit.loose else fit.name)
        elif known and not known.loose:
            relations.append(f"has {relation_key(name)}")  # worded "The symbol of [X] is [Y]."
            logger.warning(
                "The column %r need not mean the built-in relation %r, so it was read as %r. To choose, give "
                '--column "%s=RELATION".',
                *(name, known.name, relations[-1], name),
            )
        else:
            relations.append(name)
    return relations


def _fit(name: str) -> Relation | None:
    """The library's relation for a name, also for "GICS Sector" or "currency_name"."""
    return None if relation_key(_without_ornaments(name)) in _VAGUE else find_relation(_without_ornaments(name))


def _without_ornaments(name: str) -> str:
    return _ORNAMENTS.sub("", _STANDARD.sub("", name)).strip()
