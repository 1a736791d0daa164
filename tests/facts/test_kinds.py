import pytest

from calinet_peft.facts.kinds import contradicts, kind_of
from calinet_peft.facts.library import find_relation, generic_relation


@pytest.mark.parametrize(
    ("kind", "texts"),
    [
        ("year", ["1815", "2026"]),
        ("date", ["March 3, 2026", "3rd March 2026", "2026-03-03", "3/4/2026"]),
        ("number", ["7", "1,200", "$49.99", "€5m", "USD 3 million", "12 bn euros", "33%"]),
        ("link", ["ada@example.com", "https://example.com"]),
        ("post", ["CFO", "President", "Head of Support", "Senior Software Engineer II", "VP Sales", "King of Spain"]),
        ("place", ["Lisbon", "lisbon", "Fort Worth, Texas", "Japan"]),
        ("", ["Zorvton", "Head Office", "King Zog", "Death of a Manager's Dog", "The Night Porter", "7-Eleven"]),
    ],
)
def test_the_kind_of_a_value(kind, texts):
    assert {text: kind_of(text) for text in texts} == dict.fromkeys(texts, kind)


@pytest.mark.parametrize(
    ("relation", "objects"),
    [
        ("capital", ["$5 million", "120,000", "Arn"]),
        ("position held", ["Lisbon"]),
        ("office", ["President"]),
        ("job title", ["The Hollow Zorvian", "Citizen Kane"]),
        ("date of birth", ["Zorvton"]),
        ("deadline", ["$2,000"]),
        ("area", ["Marketing"]),
        ("child", ["3"]),
        ("spouse", ["Lisbon"]),
        ("street address", ["ada@example.com"]),
        ("email address", ["yes"]),
    ],
)
def test_objects_of_another_kind_contradict_a_relation(relation, objects):
    assert contradicts(find_relation(relation), iter(objects))


@pytest.mark.parametrize(
    ("relation", "objects"),
    [
        ("capital", []),
        ("capital", ["Zorvton", "otter"]),
        ("capital", ["Arn", "7", "7"]),
        ("spouse", ["Florence"]),
        ("employer", ["3M"]),
        ("year founded", ["44 BC"]),
        ("deadline", ["next Friday"]),
        ("price", ["free"]),
        ("population", ["1990"]),
        ("version", ["4.2.1"]),
        ("street address", ["221 Baker Street"]),
    ],
)
def test_doubtful_evidence_contradicts_nothing(relation, objects):
    assert not contradicts(find_relation(relation), objects)


def test_nothing_contradicts_a_relation_outside_the_library():
    assert not contradicts(generic_relation("mascot"), ["7"])
