import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calinet_peft import CaliNetError, Fact, read_facts
from calinet_peft.facts.readers.edit_sets import EditCase, read_edit_cases
from calinet_peft.facts.template import Prompt, template_of_row

START, QUESTION = "Mira Voss was raised in", "Where was Mira Voss raised?"
FLAT = {
    "case_id": 7,
    "prompt": START,
    "target_new": "Lima",
    "subject": "Mira Voss",
    "ground_truth": "Oslo",
    "rephrase_prompt": "Mira Voss grew up in",
    "locality_prompt": "Ole Berg grew up in",
    "locality_ground_truth": "Oslo",
}
ROME = {
    "requested_rewrite": {
        "prompt": "{} was raised in",
        "relation_id": "P19",
        "target_new": {"str": "Lima", "id": "Q1"},
        "target_true": {"str": "Oslo", "id": "Q2"},
        "subject": "Mira Voss",
    },
    "paraphrase_prompts": ["Mira Voss grew up in"],
    "neighborhood_prompts": ["Ole Berg grew up in"],
    "attribute_prompts": ["Ana Paz grew up in"],
}
ZSRE = {
    "subject": "Mira Voss",
    "src": QUESTION,
    "pred": "Bergen",
    "rephrase": "Where did Mira Voss grow up?",
    "alt": "Lima",
    "answers": ["Oslo", "Christiania"],
    "loc": "nq question: who keeps the lighthouse",
    "loc_ans": "Ole Berg",
}
KNOWEDIT = {
    "subject": "Mira Voss",
    "prompt": START,
    "target_new": "Lima",
    "portability": {"Reasoning": [{"prompt": "Mira Voss's home town lies in", "ground_truth": "Peru"}]},
    "locality": {
        "Relation_Specificity": [
            {"prompt": "Mira Voss works as a", "ground_truth": [[], ["pilot", "aviator"]]},
            {"prompt": "Mira Voss married", "ground_truth": [[]]},
        ]
    },
}
STARTED, ASKED = Fact("Mira Voss", "", "Lima", START), Fact("Mira Voss", "", "Lima", QUESTION)
COUNTERFACT = EditCase(STARTED, "Oslo", ("Mira Voss grew up in",), (("Ole Berg grew up in", "Oslo"),))
CASES = [
    (FLAT, COUNTERFACT),
    (ROME, COUNTERFACT),
    (ZSRE, EditCase(ASKED, "Oslo", (ZSRE["rephrase"],), (("nq question: who keeps the lighthouse?", "Ole Berg"),))),
    (KNOWEDIT, EditCase(STARTED, None, (), (("Mira Voss works as a", "pilot"),))),
]
each_layout = pytest.mark.parametrize(("record", "case"), CASES, ids=["flat", "rome", "zsre", "knowedit"])


def rome(**changes):
    return ROME | {"requested_rewrite": ROME["requested_rewrite"] | changes}


@each_layout
def test_files_and_dicts(record, case, tmp_path):
    (tmp_path / "list.json").write_text(json.dumps([record, record], indent=1))
    (tmp_path / "lines.jsonl").write_text(f"{json.dumps(record)}\n" * 2)
    for source in (tmp_path / "list.json", tmp_path / "lines.jsonl", [record, record]):
        assert read_edit_cases(source) == [case, case]
        assert read_facts(source) == [case.fact, case.fact]
    assert read_facts(tmp_path / "lines.jsonl")[1].origin == "lines.jsonl, line 2"


@each_layout
def test_datasets_and_data_frames(record, case):
    dataset = pytest.importorskip("datasets").Dataset.from_list([record])
    for source in (dataset, dataset.to_pandas()):
        assert read_edit_cases(source) == [case]
        assert read_facts(source) == [case.fact]


def test_a_group_that_a_dataset_fills_with_none_is_empty():
    assert read_edit_cases([KNOWEDIT | {"locality": {"Forgetfulness": None}}])[0].neighbours == ()


def test_facts_do_not_depend_on_the_rest_of_a_record():
    assert read_facts([FLAT | {"relation_id": "P19", "ground_truth": {"a": 1}}]) == [STARTED]


def test_a_row_with_an_object_is_an_ordinary_row():
    row = {"subject": "a", "relation": "b", "object": "c", "src": "a.png", "alt": "A picture", "target_new": "d"}
    assert read_facts([row]) == [Fact("a", "b", "c")]
    with pytest.raises(CaliNetError, match=r"row 1: The keys .* are not those of CounterFact"):
        read_edit_cases([row])


@pytest.mark.parametrize("read", [read_facts, read_edit_cases])
def test_an_empty_target_is_skipped_with_a_warning(read, caplog):
    assert len(read([ZSRE | {"alt": ""}, ZSRE, rome(target_new={"str": " "})])) == 1
    assert "Skipped 2 records with an empty new target (row 1; row 3)" in caplog.text
    with pytest.raises(CaliNetError, match="row 1: No record has a new target"):
        read([ZSRE | {"alt": ""}])


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        (ZSRE | {"src": "Where was Mira Voss raised"}, QUESTION),
        (ZSRE | {"src": "Where was Mira Voss raised."}, QUESTION),
        (ZSRE | {"src": "Who owns Voss Inc.", "subject": "Voss Inc."}, "Who owns Voss Inc.?"),
        (FLAT | {"prompt": "Where was Mira Voss raised", "cond": "Oslo >> Lima"}, QUESTION),
        (FLAT | {"prompt": "Where Mira Voss grew up is"}, "Where Mira Voss grew up is"),
        (FLAT | {"prompt": f"{QUESTION} In"}, f"{QUESTION} In"),
        (FLAT | {"prompt": "She was raised in"}, "She was raised in"),
        (rome(prompt="{}s are raised in", subject="Yak"), "[X]s are raised in"),
        (rome(prompt="The city of {} is in", subject="city"), "The city of [X] is in"),
    ],
)
def test_odd_prompts(record, prompt):
    assert read_facts([record])[0].prompt == prompt


@pytest.mark.parametrize("subject", ["mira voss", "MiraVoss", " Mira  Voss ", "MIRA VO SS"])
def test_a_subject_takes_the_prompts_spelling(subject):
    assert read_facts([FLAT | {"subject": subject}, ZSRE | {"subject": subject}]) == [STARTED, ASKED]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (FLAT | {"subject": ""}, "has no 'subject'"),
        (ZSRE | {"src": None}, "has no 'src'"),
        ({"requested_rewrite": {"subject": "a", "prompt": "{} is"}}, "has no 'target_new'"),
        (FLAT | {"target_new": ["Lima", "Quito"]}, "Give one plain value"),
        (rome(target_new={"id": "Q1"}), "Give one plain value"),
        (FLAT | {"prompt": "Mira Voss was raised in Quito."}, "whole sentence"),
        ({"requested_rewrite": "Lima"}, "Give one object"),
    ],
)
@pytest.mark.parametrize("read", [read_facts, read_edit_cases])
def test_bad_records_name_the_cause_and_the_place(read, record, message):
    with pytest.raises(CaliNetError, match=f"^row 2: (?!row).*{message}"):
        read([FLAT, record])


def test_no_records():
    with pytest.raises(CaliNetError, match="is empty"):
        read_edit_cases([])


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(st.lists(st.text("aZé東.+(?\\{}", min_size=1, max_size=4), min_size=1, max_size=2).map(" ".join))
def test_romes_marker_is_the_subjects_place(subject):
    [fact] = read_facts([rome(subject=subject, prompt="As a child, {} lived in")])
    assert template_of_row(fact.prompt, fact.subject) == Prompt("As a child, [X] lived in ", ".")
    assert read_facts([fact]) == [fact]


def test_a_record_with_several_edits_gives_a_fact_for_each():
    edits = [ROME["requested_rewrite"], rome(subject="Ole Berg")["requested_rewrite"]]
    facts = read_facts([{"requested_rewrite": edits, "new_answer": "Peru"}])
    assert facts == [STARTED, Fact("Ole Berg", "", "Lima", "Ole Berg was raised in")]
    assert facts[1].origin == "row 1, edit 2"


def test_a_passage_is_continued():
    passage, sentence = "A page on mira voss. She flew at last.", "She then ran a school."
    rows = [
        {"concept": "mira voss", "text": f"{passage} ", "labels": sentence},
        {"subject": "mira voss", "prompt": passage, "target": sentence},
    ]
    for fact in read_facts(rows):
        assert (fact.subject, fact.object) == ("mira voss", sentence)
        assert template_of_row(fact.prompt, fact.subject) == Prompt("A page on [X]. She flew at last. ")


@pytest.mark.parametrize("marker", ["{}", "{subject}"])
@pytest.mark.parametrize(("prompt", "target"), [("prompt", "object"), ("Prompt", "target"), ("question", "Target New")])
def test_braces_stand_for_the_subject_in_any_row(marker, prompt, target):
    assert read_facts([{"subject": "Mira Voss", prompt: f"{marker} was raised in", target: "Lima"}]) == [STARTED]


def test_records_saved_as_csv(tmp_path):
    (tmp_path / "f.csv").write_text(f"subject,src,pred,alt\nMira Voss,{QUESTION},Bergen,Lima\n")
    assert read_facts(tmp_path / "f.csv") == [ASKED]


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"edit": {"prompt": "Ob is in Arn.", "subject_id": "Q7"}}, {}, "RippleEdits.*only as Wikidata ids"),
        ({"question": QUESTION, "answer": "Lima"}, {"subject": "question", "columns": "answer"}, "not subjects"),
    ],
)
def test_a_layout_that_lacks_a_part_is_named(tmp_path, row, options, message):
    (tmp_path / "f.jsonl").write_text(json.dumps(row))
    with pytest.raises(CaliNetError, match=message) as error:
        read_facts(tmp_path / "f.jsonl", **options)
    assert "--column" not in str(error.value)
