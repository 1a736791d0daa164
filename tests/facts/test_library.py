from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from calinet_peft.facts.library import built_in_relations, find_relation, generic_relation
from calinet_peft.facts.relation import relation_key

LAMA = (
    "P17 P19 P20 P27 P30 P31 P36 P37 P39 P47 P101 P103 P106 P108 P127 P131 P136 P138 P140 P159 P176 P178 P190 P264 "
    "P276 P279 P361 P364 P407 P413 P449 P463 P495 P527 P530 P740 P937 P1001 P1303 P1376 P1412"
)


def test_the_library_has_fifty_relations_and_all_of_lamas():
    assert len(built_in_relations()) >= 50
    assert [name for name in LAMA.split() if find_relation(name) is None] == []


@pytest.mark.parametrize("relation", built_in_relations(), ids=lambda relation: relation.name)
def test_a_relation_has_varied_wordings_and_negatives(relation):
    assert len(set(relation.templates)) >= 10
    assert any(t.question for t in relation.templates)
    assert any(t.ends_in_blank and not t.question for t in relation.templates)
    assert any(not t.ends_in_blank for t in relation.templates)
    assert len({t for t in relation.negatives if t.ends_in_blank}) >= 3  # a causal model can use no others
    assert not set(relation.negatives) & set(relation.templates)


def test_no_name_belongs_to_two_relations():
    owners = Counter(key for r in built_in_relations() for key in set(map(relation_key, (r.name, *r.aliases))))
    assert [key for key, count in owners.items() if count > 1] == []


@pytest.mark.parametrize("name", ["boss", "lead", "pm", "star", "use", "due", "son", "manages", "managed by"])
def test_a_word_that_often_means_something_else_is_no_alias(name):
    assert find_relation(name) is None


@pytest.mark.parametrize("name", ["capital", " Capital ", "capital city", "capital_city", "capitalCity", "P36", "p36"])
def test_lookup_by_name_alias_or_wikidata_id(name):
    assert find_relation(name).name == "capital"


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("on-call owner", "The on-call owner of [X] is [Y]."),
        ("release_train", "The release train of [X] is [Y]."),
        ("has pager", "The pager of [X] is [Y]."),
        ("escalates to", "[X] escalates to [Y]."),
        ("audited by", "[X] is audited by [Y]."),
    ],
)
def test_any_other_relation_is_worded_from_its_name(name, first):
    assert find_relation(name) is None
    assert str(generic_relation(name).templates[0]) == first


@given(st.text(st.characters(categories=["L", "Nd"], include_characters=" -_?{}"), min_size=1).filter(str.strip))
def test_generic_wordings_always_have_a_subject_and_no_marker_left(name):
    relation = generic_relation(name)
    assert relation.templates
    assert relation.negatives
    for template in (*relation.templates, *relation.negatives):
        filled = template.about("Zorvia")
        assert "Zorvia" in str(filled)
        assert "[" not in filled.before + filled.after
