"""Tell the user of a table's duplicates, conflicts and unnamed subjects, with their lines."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

from calinet_peft.errors import listed, listed_places
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.relation import Relation
from calinet_peft.facts.revision import conflicts, describe_conflict
from calinet_peft.facts.template import SUBJECT, template_of_row
from calinet_peft.facts.wordings import Phrasebook

logger = logging.getLogger(__name__)


def folded(facts: Sequence[Fact]) -> list[Fact]:
    """Each fact once, at its first row and with the aliases of all its rows. A warning gives the rows folded."""
    name_of = cache(Phrasebook({}, lambda _: True, facts).name_of)
    kept: dict[tuple[str, str, str, str | None], Fact] = {}
    repeats = []
    for fact in facts:
        key = (fact.subject, name_of(fact.relation), fact.object, fact.prompt)
        if (first := kept.get(key)) is None:
            kept[key] = fact
            continue
        kept[key] = replace(
            first,
            aliases=tuple(dict.fromkeys(first.aliases + fact.aliases)),
            subject_aliases=tuple(dict.fromkeys(first.subject_aliases + fact.subject_aliases)),
        )
        repeats.append(f"{fact.origin} repeats {first.origin}")
    if repeats:
        count = "a duplicate" if len(repeats) == 1 else f"{len(repeats):,} duplicates"
        logger.warning("Folded %s (%s).", count, listed(repeats))
    return list(kept.values())


def warn_of_unnamed_subjects(facts: Sequence[Fact]) -> None:
    """Name the rows whose prompt lacks their subject, as a slip in correcting a guessed one leaves it."""
    unnamed = [f for f in facts if f.prompt and SUBJECT not in str(template_of_row(f.prompt, f.subject))]
    if unnamed:
        logger.warning(
            "The prompt does not name its row's subject (%s), so the fact would hold in little more than that wording. "
            "Spell the subject as the prompt does.",
            listed_places([fact.origin for fact in unnamed]),
        )


def warn_of_conflicts(facts: Sequence[Fact], templates: Mapping[str, Relation] | None = None) -> None:
    """Name the rows that give several objects where the user's templates, or else the library, allow one."""
    if groups := conflicts(facts, Phrasebook(templates or {}, lambda _: True, facts)):
        logger.warning(
            'Found %s, which calibration refuses unless --templates marks the relation "many": %s.',
            "a conflict" if len(groups) == 1 else f"{len(groups):,} conflicts",
            listed([describe_conflict(rows) for rows in groups]),
        )
