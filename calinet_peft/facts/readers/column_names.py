"""The relation that a wide table's column stands for."""

import logging
import re
from collections import Counter
from collections.abc import Sequence

from calinet_peft.facts.library import find_relation
from calinet_peft.facts.relation import Relation, relation_key

logger = logging.getLogger(__name__)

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


def relations_of(names: Sequence[str]) -> list[str]:
    """For each column the library's relation if one clearly fits, and otherwise a name that gets generic wordings."""
    fits = [_fit(name) for name in names]
    claims = Counter(fit.name for fit in fits if fit)
    relations = []
    for name, fit in zip(names, fits, strict=True):
        known = find_relation(name)
        if fit and (claims[fit.name] == 1 or relation_key(name) == fit.name):
            relations.append(name if known else _bare(name) if fit.loose else fit.name)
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
    return None if relation_key(_bare(name)) in _VAGUE else find_relation(_bare(name))


def _bare(name: str) -> str:
    return _ORNAMENTS.sub("", _STANDARD.sub("", name)).strip()
