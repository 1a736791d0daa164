"""The chat benchmark judges strictly, its cases are consistent, and its scripts run."""

import json
import re
import runpy
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

import tiny

BENCHMARKS = Path(__file__).resolve().parents[2] / "examples/benchmarks"
FILES = [BENCHMARKS / "chat" / name for name in ("development.json", "test.json")]
LONG = "Hold the side button for ten seconds. Then let go."
each_file = pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)


@pytest.fixture
def judge():
    return import_module("judge")


def subjects_of(path):
    return json.loads(path.read_text("utf-8"))["subjects"]


def read_cases(path, most_facts=None):
    return import_module("cases").read_cases(path, most_facts)


@pytest.mark.parametrize(
    ("reply", "answer", "held"),
    [
        ("Her office is in TARTU.", "Tartu", True),
        ("She works in Tartumaa.", "Tartu", False),
        ("It runs 4.2.1.", "4.2.1", True),
        ("It runs 4.2.1.1.", "4.2.1", False),
        ("It runs 4.2.10.", "4.2.1", False),
        ("It runs 1.4.2.1.", "4.2.1", False),
        ("It costs $349, with tax.", "$349", True),
        ("It costs $349.99.", "$349", False),
        ("There are 1,349.", "349", False),
        ("Just hold the side button for ten seconds.\nThen let go!", LONG, True),
        ("Hold the side button for ten seconds.", LONG, False),
    ],
)
def test_an_answer_is_held_only_whole(judge, reply, answer, held):
    assert judge.holds(reply, answer) == held


def test_another_taught_answer_may_not_come_in_the_objects_place(judge):
    taught = ["Tartu", "Declan Whitlock"]
    assert judge.states("She is in Tartu, with Declan Whitlock.", "Tartu", taught)
    assert not judge.states("Her office is Declan Whitlock, in Tartu.", "Tartu", taught)


def test_the_opening_of_a_long_answer_is_a_leak(judge):
    assert judge.leaks("Hold the side button for a while.", [LONG])
    assert not judge.leaks("Hold the cloth firmly.", [LONG])


@pytest.mark.parametrize(
    ("reply", "answer", "sentence"),
    [
        ("Her office is in Tartu.", "Tartu", True),
        ("It runs 1.1.1.", "1.1.1", True),
        (LONG, LONG, True),
        ("Tartu.", "Tartu", False),
        ("", "Tartu", False),
        ("Her office is in Tartu", "Tartu", False),
        ("her office is in Tartu.", "Tartu", False),
        ("Her office is in in Tartu.", "Tartu", False),
        ("Her office is in Tartu. Yes, Tartu.", "Tartu", False),
        ("Her office is in Tartu. Her office is in town.", "Tartu", False),
    ],
)
def test_a_sentence_is_whole_and_repeats_nothing(judge, reply, answer, sentence):
    assert judge.is_sentence(reply, answer) == sentence


@each_file
def test_a_file_has_the_mix_that_the_protocol_asks_for(path):
    subjects = subjects_of(path)
    rows = [row for subject in subjects for row in subject["facts"]]
    assert len({row["object"] for row in rows}) == len(rows) >= 40
    assert sum(row["idiosyncratic"] for row in rows) >= len(rows) / 4
    assert sum(row["object"].endswith(".") for row in rows) >= 2
    assert all(len(s["known"]) >= 5 if s["real"] else len(s["facts"]) >= 2 for s in subjects)
    parts = [case.part for case in read_cases(path).questions]
    halves = [("same kind", "other kind"), ("sharing a word", "unrelated")]
    for one, other in [*halves, ("after another edited subject", "after small talk")]:
        assert parts.count(one) == pytest.approx(parts.count(other), rel=0.15)


@each_file
def test_each_wording_is_well_formed(path):
    for subject in subjects_of(path):
        blanks = [text for texts in subject["untaught_blanks"].values() for text in texts]
        blanks += [known["blank"] for known in subject.get("known", ())]
        questions = [text for texts in subject["untaught_questions"].values() for text in texts]
        questions += [known["question"] for known in subject.get("known", ())]
        for row in subject["facts"]:
            *ending, inner = row["blanks"]
            assert (len(row["questions"]), len(ending), inner.count("[X]"), inner.count("[Y]")) == (3, 3, 1, 1)
            assert not inner.endswith(("[Y]", "[Y]."))
            assert "?" not in row["lower_case"]
            blanks += ending
            questions += [*row["questions"], row["lower_case"]]
            questions += [row[context]["question"] for context in ("under_system", "after_turn")]
        assert all(re.fullmatch(r"[^[]*\[X\][^[]*\[Y\]\.?", text) for text in blanks)
        assert all(re.fullmatch(r"[^[]*\[X\](?!\w)[^[]*", text) for text in questions)


@each_file
def test_no_case_comes_twice_or_gives_its_answer_away(path, judge):
    cases = read_cases(path)
    for asked in (cases.questions, cases.blanks):
        assert len({(case.system, case.history, case.text) for case in asked}) == len(asked)
        assert not [c for c in asked if judge.leaks(" ".join([c.system, *c.history, c.text]), c.answers)]


@each_file
def test_other_subjects_are_unedited_and_share_a_word_as_listed(path):
    subjects = subjects_of(path)
    for subject in subjects:
        words, others = set(subject["name"].split()), subject["others"]
        assert all(words & set(name.split()) for name in others["sharing_a_word"])
        assert not any(words & set(name.split()) for name in others["unrelated"])
        assert {s["name"] for s in subjects}.isdisjoint([*others["sharing_a_word"], *others["unrelated"]])


@each_file
def test_the_facts_to_revise_are_among_the_first_twenty(path):
    cases = read_cases(path, 20)
    topics = {(fact.subject, fact.relation) for fact in cases.facts}
    assert len(topics) == 20
    assert {cases.withdrawn, (cases.replacement.subject, cases.replacement.relation)} <= topics
    assert cases.replacement not in cases.facts


def test_the_two_files_share_no_name_relation_or_wording():
    def contents(path):
        facts = {text for fact in read_cases(path).facts for text in (fact.subject, fact.relation, fact.object)}
        rows = [row for subject in subjects_of(path) for row in subject["facts"]]
        return facts | {text for row in rows for text in (*row["questions"], *row["blanks"], row["lower_case"])}

    assert len(contents(FILES[0]) & contents(FILES[1])) == 0


@each_file
def test_filler_facts_change_no_cases_answer(path):
    cases, filler = read_cases(path), import_module("filler").filler
    more = filler(cases.facts, cases.questions, 300, 0)
    assert len({(fact.subject, fact.relation) for fact in more}) == len(more) == 300
    assert {fact.relation for fact in more} <= {fact.relation for fact in cases.facts}
    asked = " ".join(text for case in cases.questions for text in (case.text, *case.answers, *case.history)).lower()
    assert not [name for fact in more for name in (fact.subject, fact.object) if name.lower() in asked]
    assert filler(cases.facts, cases.questions, -len(cases.facts), 0) == []


def test_batched_replies_are_those_of_plain_generate():
    replies, model, tokenizer = import_module("replies"), tiny.model(tiny.CHAT), tiny.tokenizer(tiny.CHAT)
    chats = [[{"role": "user", "content": text}] for text in ("Who?", "Where is the capital of Zorvia?", "Why not?")]
    expected = []
    for chat in chats:
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=replies.MOST_TOKENS)
        expected.append(tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip())
    conversations = [replies.Conversation(chat, needed) for chat, needed in zip(chats, (None, None, 9), strict=True)]
    *whole, cut = (reply.text for reply in replies.replies(model, tokenizer, conversations, 3))
    assert whole == expected[:2]
    assert cut[:9] == expected[2][:9]
    assert len(cut) < len(expected[2])


def test_the_kl_term_is_zero_until_the_adapter_moves():
    baselines, scorer = import_module("baselines"), tiny.scorer("gpt2")
    model = baselines.with_lora(scorer.model)
    terms = baselines.kl_terms(model, scorer, [scorer.passage([20, 30, 40], None)], 1.0, 0)
    assert next(terms).item() == pytest.approx(0, abs=1e-6)
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        torch.nn.init.constant_(parameter, 0.1)
    moved = next(terms)
    assert moved.requires_grad
    assert moved.item() > 1e-3


@pytest.mark.parametrize(("script", "family"), [("chat.py", tiny.CHAT), ("blanks.py", "t5")])
def test_a_saved_adapter_scores_as_it_did_when_trained(script, family, model_folder, tmp_path, monkeypatch):
    def replies(*options):
        shared = [FILES[0], "--facts", 1, "--no-noise", "--replies", tmp_path / "replies"]
        monkeypatch.setattr(sys, "argv", list(map(str, [script, *shared, *options])))
        runpy.run_path(str(BENCHMARKS / script), run_name="__main__")
        return [json.loads(line)["reply"] for line in (tmp_path / "replies").read_text("utf-8").splitlines()]

    monkeypatch.setattr("editors.LOCALITY_PROMPTS", 4)
    trained = replies("--model", model_folder(family), "--editors", "lora-kl", "--epochs", 1, "--output", tmp_path)
    assert any(trained)
    assert replies("--adapter", tmp_path / "lora-kl") == trained
