"""The probes' sets in their published layouts. Every row here is invented."""

import csv
import gzip
import json
from collections import Counter
from types import SimpleNamespace

import datasets
import huggingface_hub
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calinet_peft import CaliNetError
from calinet_peft.analysis.probes.items import TASKS, Event, Question
from calinet_peft.analysis.probes.reading import drawn, read_sets
from calinet_peft.facts.template import Prompt


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


TREX = {"predicate_id": "P36", "sub_label": "Zorvia", "obj_label": "Quill", "evidences": [{"masked_sentence": "x"}]}
PAIR = {"sentence_good": "Otters swim.", "sentence_bad": "Otters swims.", "UID": "agreement"}
HELLA = {
    "activity_label": "Home",
    "ctx_a": "[header] How to nap [title] Lie down.",
    "ctx_b": "then you",
    "endings": ["sleep [step] Rest.", "run."],
    "label": 0,
    "source_id": "wikihow~1",
}
SWAG = ',startphrase,sent1,sent2,ending0,ending1,ending2,ending3,label\n0,It rains. He,It rains.,He,a,"b, c",NA,007,1\n'
FILES = {
    "lama/relations.jsonl": lines({"relation": "P36", "template": "[X] is run from [Y] ."}, {"relation": "test"}),
    "lama/TREx/P36.jsonl": lines(TREX),
    "lama/Google_RE/date_of_birth_test.jsonl": lines(
        {"pred": "/people/person/date_of_birth", "sub_label": "Bex", "obj_label": 1901, "masked_sentences": ["[MASK]!"]}
    ),
    "lama/Squad/test.jsonl": lines(
        {"masked_sentences": ["A [MASK] is a [MASK]."], "obj_label": "b", "sub_label": "Squad"}
    ),
    "lama/ConceptNet/test.jsonl": lines(
        {"pred": "IsA", "masked_sentences": ["Hm.", "It is [MASK]."], "obj_label": "c"}
    ),
    "cats/ability/smr.txt": "2\x01A. [SEP] b\x01c \x01d\r\n\n",
    "cats/Robust/add.txt": "1\x01a\x01b\x010\x01not a\x01not b",
    "cats/requirements.txt": "torch",
    "BLiMP/data/agreement.jsonl": lines(PAIR),
    "BLiMP/raw_results/gpt2.jsonl": lines({"score": 1}),
    "swag/data/val.csv": SWAG,
    "swag/data/val_full.csv": "gold-ending\nx\n",
    "swag/data/test.csv": SWAG.replace(",label", "").replace(",1\n", "\n"),
    "hellaswag/hellaswag_val.jsonl": lines(HELLA),
    "hellaswag/hellaswag_train.jsonl": lines(HELLA, HELLA),
    "pep-3k/pos-all.txt": "otter crack shell\n",
    "pep-3k/neg-all.txt": "shell crack  otter\n",
}


@pytest.fixture
def data(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    return tmp_path


def items(task, source, **options):
    return read_sets(task, source, **options)[0].items


def test_one_folder_gives_every_task_in_its_published_layout(data):
    lama, cats, blimp, swag, hellaswag, pep3k = (each.items for each in read_sets(TASKS, data))
    assert [(c.subset, c.prompt, c.object, c.later) for c in lama] == [
        ("conceptnet", Prompt("Hm. It is ", "."), "c", ()),
        ("google_re/date_of_birth", Prompt("Bex (born ", ")."), "1901", ()),
        ("squad", Prompt("A ", " is a "), "b", (".",)),
        ("trex/P36", Prompt("Zorvia is run from ", " ."), "Quill", ()),
    ]
    assert (lama[3].subject, lama[3].relation, lama[3].template) == ("Zorvia", "P36", "[X] is run from [Y] .")
    assert [(c.subset, *c.questions) for c in (*cats, *blimp, *swag, *hellaswag)] == [
        ("add", Question("", ("a", "b"), 1), Question("", ("not a", "not b"), 0)),
        ("smr", Question("", ("A. b", "c", "d"), 2)),
        ("agreement", Question("", ("Otters swim.", "Otters swims."), 0)),
        ("all", Question("It rains. He", ("a", "b, c", "NA", "007"), 1)),
        ("wikihow", Question("Home: How to nap. Lie down. Then you", ("sleep. Rest.", "run."), 0)),
    ]
    assert pep3k == [
        Event("all", "The shell can crack the otter.", False),
        Event("all", "The otter can crack the shell.", True),
    ]


@pytest.mark.parametrize("part", ["TREx", "TREx/P36.jsonl"])
def test_a_part_of_lama_finds_the_templates_above_it(data, part):
    assert items("lama", data / "lama" / part) == items("lama", data)[3:]
    (data / "lama/relations.jsonl").unlink()
    [found] = read_sets("lama", data / "lama" / part)
    assert "capital" in found.items[0].template
    assert "P36, so built-in wordings were used" in found.notes[0]


def test_templates_beside_a_data_folder_are_read(data):
    expected = items("lama", data / "lama/TREx")
    (data / "lama/TREx").rename(data / "lama/data")
    assert items("lama", data / "lama") == expected


def test_a_header_of_any_case_names_the_subset(tmp_path):
    (tmp_path / "pairs.csv").write_text("Sentence_Good;Sentence_Bad;Subset\nIt is.;It are.;number\n")
    assert [item.subset for item in items("blimp", tmp_path / "pairs.csv")] == ["number"]


def test_datasets_frames_parquet_and_gzip_give_the_same_items(data):
    rows = datasets.Dataset.from_list([HELLA | {"label": "0"}])
    rows.to_parquet(data / "validation.parquet")
    (data / "val.jsonl.gz").write_bytes(gzip.compress(lines(HELLA).encode()))
    for source in (
        rows.with_format("numpy"),
        rows.to_pandas(),
        [HELLA],
        data / "validation.parquet",
        data / "val.jsonl.gz",
    ):
        assert items("hellaswag", {"hellaswag": source}) == items("hellaswag", data)


def test_a_fact_that_datasets_repeats_for_each_sentence_counts_once():
    row = TREX | {"uuid": "1", "template": "[X] has [Y] .", "masked_sentence": "Long [MASK] text."}
    assert [str(c.prompt) for c in items("lama", [row, row, row | {"uuid": "2"}])] == ["Zorvia has [Y] ."] * 2


def test_a_hub_dataset_gives_its_validation_split_alone(data, monkeypatch):
    fetched = []

    def download(repo, name, **_):
        fetched.append(name)
        return data / "hellaswag" / name

    tree = [huggingface_hub.RepoFile(path=path.name, size=1, oid="0") for path in (data / "hellaswag").iterdir()]
    api = SimpleNamespace(endpoint=None, list_repo_tree=lambda *_, **__: tree, hf_hub_download=download)
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda: api)
    assert items("hellaswag", "hf://datasets/acme/endings") == items("hellaswag", data)
    assert fetched == ["hellaswag_val.jsonl"]


def test_a_task_may_be_spelled_as_its_paper_does_wherever_it_is_named(data):
    found = read_sets("BLiMP, PEP-3K", {"PEP_3K": data / "pep-3k", "BLiMP": [PAIR]})
    assert [(each.task, len(each.items)) for each in found] == [("blimp", 1), ("pep3k", 2)]


def test_each_task_has_a_sample_that_says_what_it_is():
    for found in read_sets(TASKS):
        assert len(set(found.items)) == len(found.items) >= 12
        assert "model-written" in found.notes[0]


@pytest.mark.parametrize(
    ("task", "path", "text", "message"),
    [
        ("lama", "absent", None, "There is no file"),
        ("lama", "BLiMP", None, "agreement.jsonl, line 1: The row has no 'obj_label', only 'sentence_good'"),
        ("lama", "P0.jsonl", lines(TREX | {"predicate_id": "P0"}), "line 1: P0 has no template"),
        ("lama", "a.jsonl", lines(TREX | {"template": "[X] is."}), "line 1: The template .* has no blank"),
        ("lama", "a.jsonl", lines({"masked_sentences": ["No."], "obj_label": "a"}), r"Write \[MASK\]"),
        ("lama", "a.jsonl", lines({"sub_label": "a", "obj_label": "a"}), "no 'masked_sentences'"),
        ("blimp", "cats", None, "has no file of blimp, such as"),
        ("blimp", "a.jsonl", "", "There is no item of blimp"),
        ("blimp", "a.jsonl", lines(PAIR, PAIR | {"sentence_bad": " "}), "line 2: 'sentence_bad' is empty"),
        ("blimp", "a.jsonl", lines(PAIR, 3), "line 2: '3' is not a row"),
        ("cats", "a.txt", "0\x01a\x01b\n0\ta\tb\n", "a.txt, line 2: This is not a line of CATs"),
        ("cats", "a.txt", "2\x01a\x01b\n", "line 1: The label is '2'. Give a number from 0 to 1"),
        ("swag", "swag/data/test.csv", None, "test.csv, line 2: The row has no 'label'. Test splits hide"),
        ("hellaswag", "a.jsonl", lines(HELLA | {"endings": "ab"}), "Give a list of 2 or more"),
        ("pep3k", "pep-3k/pos-all.txt", None, "has one kind"),
        ("pep3k", "events.txt", "a b c\n", "does not say if its events are plausible"),
        ("pep3k", "pos-all.txt", "a b c\nd e\n", "line 2: 'd e' is not an event"),
        ("pep3k", "a.csv", "text,label\na b c,-1\n", "line 2: The label is '-1'. Give a number from 0 to 1. If"),
        ("glue", "lama", None, "There is no task 'glue'. Choose from lama, "),
        ([], "lama", None, "No task was given"),
    ],
)
def test_bad_data_is_refused_with_its_place(data, task, path, text, message):
    if text is not None:
        (data / path).write_text(text)
    with pytest.raises(CaliNetError, match=message):
        read_sets(task, data / path)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("swag", {"data": {"train": [], "validation": []}}, "none is for swag"),
        (["swag", "cats"], {"data": []}, "Rows can serve one task"),
        ("swag", {"data": 3}, "Cannot read items from 3"),
        ("swag", {"data": ""}, "is empty"),
        ("swag", {"limit": 0}, "`limit` is 0"),
        ("swag", {"vocabulary": "answers"}, "for the task lama alone"),
        ("lama", {"vocabulary": []}, "has no words"),
    ],
)
def test_bad_arguments_are_refused(task, options, message):
    with pytest.raises(CaliNetError, match=message):
        read_sets(task, **options)


def test_a_folder_never_lends_one_set_or_split_for_another(data):
    (data / "swag/data/val.csv").rename(data / "swag/data/train.csv")
    (data / "swag/data/val_full.csv").unlink()
    with pytest.raises(CaliNetError, match=r"no validation split, only 'data/test\.csv', 'data/train\.csv'"):
        read_sets("swag", data)
    (data / "swag").rename(data / "other")
    with pytest.raises(CaliNetError, match="but no swag/"):
        read_sets("swag", data)


@given(st.lists(st.tuples(st.sampled_from("ab"), st.booleans()), max_size=30), st.integers(1, 12), st.integers(0, 9))
def test_a_draw_is_seeded_nested_ordered_and_keeps_both_labels(kinds, limit, seed):
    events = [Event(subset, f"{i:02}", label) for i, (subset, label) in enumerate(kinds)]
    found = drawn(events, limit, seed)
    assert found == drawn(events, limit, seed) == sorted(found, key=events.index)
    assert set(found) <= set(drawn(events, limit + 1, seed))
    assert Counter(e.subset for e in found) == {s: min(n, limit) for s, n in Counter(e.subset for e in events).items()}
    assert [e for e in found if e.subset == "a"] == drawn([e for e in events if e.subset == "a"], limit, seed)
    assert limit == 1 or {(e.subset, e.plausible) for e in found} == set(kinds)


def test_the_seed_changes_the_draw_but_not_the_answers_to_rank():
    first, second = (read_sets("lama", limit=3, seed=seed)[0] for seed in (0, 1))
    assert first.items != second.items
    assert first.answers == second.answers == read_sets("lama")[0].answers


TEXT = st.text(st.sampled_from("ab é東,;\"'{}$"), min_size=1, max_size=8).map(lambda text: " ".join(f"x{text}".split()))


@given(st.lists(st.tuples(TEXT, st.tuples(TEXT, TEXT, TEXT, TEXT), st.integers(0, 3)), min_size=1, max_size=3))
def test_any_text_comes_back_as_written(tmp_path_factory, rows):
    folder = tmp_path_factory.getbasetemp()
    with (folder / "val.csv").open("w", newline="", encoding="utf-8-sig") as file:
        header = ["startphrase", *(f"ending{i}" for i in range(4)), "label"]
        csv.writer(file).writerows([header, *([context, *options, right] for context, options, right in rows)])
    assert [item.questions[0] for item in items("swag", folder / "val.csv")] == rows
    (folder / "ca.txt").write_text(
        "\n".join("\x01".join([str(right), *options]) for _, options, right in rows), "utf-16"
    )
    assert [item.questions[0][1:] for item in items("cats", folder / "ca.txt")] == [row[1:] for row in rows]


FIELDS = sorted({*TREX, *PAIR, *HELLA, "masked_sentences", "template", "sentences", "startphrase", "text", "subset"})
VALUES = st.sampled_from([None, 0, 1.5, True, "", "a b c", "[X] [Y]", "a [MASK]", [], ["a [MASK]", "b"], [None, 1], {}])


@given(st.sampled_from([TREX, PAIR, HELLA]), st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=4))
def test_a_damaged_row_is_read_or_refused_in_words(row, damage):
    for task in TASKS:
        try:
            outcome = len(items(task, [row | damage]))
        except CaliNetError as error:
            outcome = str(error)
        assert outcome == 1 or outcome.startswith(("row 1: ", "AUC needs"))
