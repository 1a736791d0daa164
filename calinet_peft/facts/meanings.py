"""Which built-in relation each name in a table means, in the light of its objects and of the table's other names."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

from calinet_peft.facts.fact import Fact
from calinet_peft.facts.kinds import contradicts, kind_of
from calinet_peft.facts.library import find_relation, other_meaning
from calinet_peft.facts.relation import Relation, relation_key

_MOST_JUDGED = 1000  # distinct objects of one name
# Books, films and actors have these too, so they mean a job title only if a third of their objects are known posts.
_NEED_POSTS = ("title", "role", "designation")
_MISFIT = "its objects do not fit it"
_SHARED = "another name among the facts could mean it too. If the two mean the same, use one of them throughout"


@dataclass(frozen=True)
class Meaning:
    """How a name was read.

    Attributes:
        relation: The built-in relation, or None for generic wordings.
        reason: Why a name that the library knows got none, where that is known.
    """

    relation: Relation | None
    reason: str = ""


def meanings_of(given: Mapping[str, Relation], *tables: Sequence[Fact]) -> dict[str, Meaning]:
    """The meaning of each name in the tables that the library knows, by `relation_key`.

    Args:
        given: The user's relations. One that states what it `means` is not judged.
        tables: The first that has a name decides its meaning, so an adapter's facts come before new ones.
    """
    found = {key: Meaning(find_relation(row.means)) for key, row in given.items() if row.means is not None}
    found = {key: meaning for key, meaning in found.items() if not _is_id(key)}
    in_use: set[str] = set()
    for table in tables:
        objects = _objects_by_name(table, found)
        new = {key: _judged(key, texts) for key, texts in objects.items() if key not in found}
        found |= new
        in_use |= objects.keys()
        claims = Counter(meant.name for key in in_use if (meant := found[key].relation))
        overruled = {key: find_relation(key) for key in objects if found[key].relation is None}
        for key, meaning in new.items():
            if (meant := meaning.relation) and _is_exclusive(key, meant):
                # The wordings of "job title" ask for a title too, so they would reach a person's "title" of "Dr".
                near = [other for other, usual in overruled.items() if usual is meant]
                if claims[meant.name] > 1 or (near and _subjects(table, near) & _subjects(table, [key])):
                    found[key] = Meaning(None, _SHARED)
    return found


def with_meanings(given: Mapping[str, Relation], meanings: Mapping[str, Meaning]) -> dict[str, Relation]:
    """The user's relations, and a row for each other name. With these, no table can change the meanings."""
    rows = {}
    for key, meaning in meanings.items():
        known = meaning.relation or find_relation(key)
        row = given.get(key) or Relation(key, (), many=known is not None and known.many)
        rows[key] = replace(row, means=meaning.relation.name if meaning.relation else "")
    return {key: rows[key] for key in rows if key not in given} | {key: rows.get(key, given[key]) for key in given}


def rows_to_store(given: Mapping[str, Relation], *tables: Sequence[Fact]) -> list[Relation]:
    """The user's relations. Meanings are stated only if the tables alone would now be read in another way."""
    plain = {}
    for key, row in given.items():
        if not find_relation(key):
            plain[key] = row
        elif row.templates or row.negatives or row.states_many or row.adds_wordings:
            plain[key] = replace(row, means=None)
    stated, afresh = meanings_of(given, *tables), meanings_of(plain, *tables)
    differ = any(stated[key].relation != meaning.relation for key, meaning in afresh.items())
    return list(with_meanings(plain, {key: stated[key] for key in afresh if differ}).values())


def describe_meanings(facts: Sequence[Fact], meanings: Mapping[str, Meaning]) -> list[str]:
    """Sentences on each name that was read as a built-in relation of another name, or was denied one."""
    names = {relation_key(name): name for name in dict.fromkeys(fact.relation for fact in facts)}
    sentences, ids = [], []
    for key, objects in _objects_by_name(facts, meanings).items():
        name, meaning, usual = names[key], meanings.get(key, Meaning(find_relation(key))), find_relation(key)
        if (meant := meaning.relation) is None:
            why = f", because {meaning.reason}" if meaning.reason else ""
            sentences += [f"{name!r} was not read as the built-in relation {usual.name!r}{why}."] if usual else []
        elif _is_id(key):
            ids.append(f"{name!r} as {meant.name!r}")
        elif key != relation_key(meant.name):
            sentences.append(f"{name!r} was read as the built-in relation {meant.name!r}.")
        if meant and other_meaning(key) and (odd := [text for text in objects if contradicts(meant, [text])]):
            sentences.append(
                f"{name!r} means {meant.name!r} in every row, which does not fit {odd[0]!r}. "
                "Give such rows another relation."
            )
    return sentences + [f"Wikidata ids were read as built-in relations: {', '.join(ids)}."] * bool(ids)


def _objects_by_name(facts: Sequence[Fact], stated: Container[str]) -> dict[str, list[str]]:
    """The objects of each name that the library knows, or whose meaning is stated."""
    keys = {name: relation_key(name) for name in {fact.relation for fact in facts}}
    keys = {name: key for name, key in keys.items() if key in stated or find_relation(key)}
    objects: dict[str, dict[str, None]] = {}
    for fact in facts:
        if fact.relation in keys:
            objects.setdefault(keys[fact.relation], {})[fact.object] = None
    return {key: list(texts)[:_MOST_JUDGED] for key, texts in objects.items()}


def _subjects(facts: Sequence[Fact], keys: Container[str]) -> set[str]:
    names = {name for name in {fact.relation for fact in facts} if relation_key(name) in keys}
    return {fact.subject for fact in facts if fact.relation in names}


def _judged(key: str, objects: Sequence[str]) -> Meaning:
    usual, other = find_relation(key), other_meaning(key)
    if usual is None or _is_id(key):
        return Meaning(usual)
    lacks_posts = key in _NEED_POSTS and 3 * sum(kind_of(text) == "post" for text in objects) < len(objects)
    if not lacks_posts and not contradicts(usual, objects):
        return Meaning(usual)
    # "died" with "cancer" is no date, and no place either.
    if other and not contradicts(other, objects) and any(kind_of(text) or text[:1].isupper() for text in objects):
        return Meaning(other)
    return Meaning(None, _MISFIT)


def _is_id(key: str) -> bool:
    known = find_relation(key)
    return known is not None and key == relation_key(known.wikidata)


def _is_exclusive(key: str, meant: Relation) -> bool:
    """Whether a name has this meaning only if no other name does, so that its rows never conflict with another's."""
    return not _is_id(key) and (meant.loose or meant != find_relation(key))
