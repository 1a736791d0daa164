import pytest

from calinet_peft import Fact
from calinet_peft.editing.requests import edits_of
from calinet_peft.facts.wordings import Phrasebook

WELSH, BRETON = (Fact("Ob", "speaks", language) for language in ("Welsh", "Breton"))
CAPITAL = Fact("Zorvia", "capital", "Arn")


def edits(*facts):
    book = Phrasebook({}, lambda template: True, facts)
    return edits_of({fact: book.of(fact) for fact in facts})


def grouped(*facts):
    return [(edit.subject, edit.objects) for edit in edits(*facts)]


def test_the_objects_of_one_subject_and_relation_share_an_edit():
    assert grouped(WELSH, CAPITAL, BRETON) == [("Ob", ("Welsh", "Breton")), ("Zorvia", ("Arn",))]


def test_an_object_with_a_prompt_of_its_own_is_taught_in_that_prompt_alone():
    prompted, plain = edits(Fact("Ob", "speaks", "Welsh", "At home Ob speaks"), BRETON)
    assert (prompted.objects, plain.objects) == (("Welsh",), ("Breton",))
    assert not set(prompted.question.phrases.templates) & set(plain.question.own)
    assert prompted.topic != plain.topic


def test_a_prompt_for_the_same_object_is_one_more_wording_that_must_work():
    (edit,) = edits(CAPITAL, Fact("Zorvia", "capital", "Arn", "Where is Zorvia run from?"))
    assert "Where is [X] run from?" in map(str, edit.question.own)
    assert (len(edit.facts), edit.question.has_prompt) == (2, True)


def test_subjects_share_a_question_and_nothing_else():
    one, other = edits(CAPITAL, Fact("Estia", "capital", "Arn"))
    assert one.question.name == other.question.name
    assert not one.question.has_prompt
    assert len({one.topic, other.topic, one.id, other.id}) == 4


def test_another_object_makes_another_edit_on_the_same_topic():
    (old,), (new,) = edits(CAPITAL), edits(Fact("Zorvia", "capital", "Dun"))
    assert old.topic == new.topic
    assert old.id != new.id


def test_an_edit_does_not_depend_on_other_subjects_rows():
    assert edits(WELSH, Fact("Estia", "capital", "Dun"), CAPITAL)[-1].id == edits(CAPITAL)[0].id


def test_a_prompt_that_lacks_its_subject_stands_for_it():
    assert grouped(Fact("Ob", "", "otter", "Our home is ruled by")) == [("Our home is ruled by", ("otter",))]


@pytest.mark.parametrize(
    ("prompt", "relation", "unnamed"),
    [
        ("What is the capital of Zorvia?", "capital", False),
        ("Zorvia's motto is", "", False),
        ("Zorvia likes", "", True),
    ],
)
def test_a_prompt_that_names_what_it_asks_gets_that_relations_wordings(prompt, relation, unnamed):
    (edit,) = edits(Fact("Zorvia", "", "Arn", prompt))
    assert (edit.question.relation, edit.question.unnamed) == (relation, unnamed)
    assert (edit.question.phrases.templates == edit.question.own) is unnamed


@pytest.mark.parametrize(
    ("prompts", "sizes"),
    [
        (["What is Ann Lee's birthplace?", "What is Ann Lee's office?"], [1, 1]),
        (["Where was Ann Lee born?", "Where did Ann Lee die?"], [1, 1]),
        (["Where was Ann Lee born?", "What is Ann Lee's birthplace?", "Ann Lee drew her first breath in"], [3]),
    ],
)
def test_prompts_with_one_answer_share_an_edit_unless_they_ask_different_things(prompts, sizes):
    found = edits(*(Fact("Ann Lee", "", "Paris", prompt) for prompt in prompts))
    assert [len(edit.facts) for edit in found] == sizes
