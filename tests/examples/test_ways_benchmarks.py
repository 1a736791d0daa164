"""The cases for the ways of asking and for FAQs are consistent, they are marked strictly, and their scripts run."""

import json
import re
import runpy
import sys
from collections import Counter
from importlib import import_module
from pathlib import Path

import pytest

import tiny
from calinet_peft import Fact

BENCHMARKS = Path(__file__).resolve().parents[2] / "examples/benchmarks"
SETS = ("development", "test")
each_set = pytest.mark.parametrize("name", SETS)

MANAGER, OFFICE = Fact("Ann Lee", "manager", "Bo Marsh"), Fact("Ann Lee", "office", "Oslo")
ONWARD, OTHER = Fact("Bo Marsh", "office", "Lima"), Fact("Cy Dunn", "office", "Rome")
ANSWER = "Hold the side button for ten seconds. Then let go."


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)


def ways(name, most_facts=None):
    cases, path = import_module("cases"), BENCHMARKS / f"chat/{name}.json"
    facts = cases.read_cases(path, most_facts).facts
    return facts, *cases.read_ways(path, facts)


def faq(name, most_facts=None):
    return import_module("faq").read_faq(BENCHMARKS / f"faq/{name}.json", most_facts)


def failing(cases, is_sound):
    """Places and not texts, so that a failure shows nobody a test case."""
    return [place for place, case in enumerate(cases) if not is_sound(case)]


@each_set
def test_each_way_has_its_cases(name):
    _, extra, cases = ways(name)
    counts = Counter((case.metric, case.part) for case in cases)
    assert counts == {
        ("other names", "surname alone"): 12,
        ("other names", "with a title"): 12,
        ("yes or no", "true"): 20,
        ("yes or no", "false"): 20,
        ("reverse", "invented object"): 16,
        ("reverse", "well-known object"): 8,
        ("overview", ""): 20,
        ("two steps", ""): 18,
    }
    chains = len({case.needs for case in cases if case.metric == "two steps"})
    assert chains == len(extra) == 5


@each_set
def test_a_case_asks_what_its_facts_answer_and_gives_nothing_away(name):
    (facts, extra, cases), holds = ways(name), import_module("judge").holds

    def is_sound(case):
        first, last = case.needs[0], case.needs[-1]
        named, told = holds(case.text, first.subject), holds(case.text, first.object)
        same_object = [fact for fact in facts + extra if fact.object == first.object]
        return {
            "other names": holds(case.text, first.subject.split()[-1]) and not named and not told,
            "yes or no": named and told == (case.part == "true"),
            "reverse": told and not named and same_object == [first],
            "overview": named and list(case.needs) == [fact for fact in facts if fact.subject == first.subject],
            "two steps": named and not told and first.object == last.subject and not holds(case.text, last.object),
        }[case.metric]

    unsound = failing(cases, is_sound)
    assert not unsound


def test_a_trial_keeps_only_the_cases_whose_facts_are_taught():
    assert ways("development", 1)[1] == []
    facts, extra, cases = ways("development", 2)
    assert [fact.subject for fact in extra] == [facts[1].object]
    assert {fact for case in cases for fact in case.needs} == {*facts, *extra}
    assert {case.metric for case in cases} == {"other names", "yes or no", "reverse", "two steps"}


def test_no_wording_comes_twice_or_in_both_sets():
    def frame(case):
        text = case.text
        for fact in case.needs:
            text = text.replace(fact.subject, "X").replace(fact.object, "Y").replace(fact.subject.split()[-1], "X")
        return re.sub(r"\W+", " ", text).strip().lower()

    development, test = ([*ways(name)[2], *faq(name)[1]] for name in SETS)
    repeated = len(development + test) - len({case.text for case in development + test})
    shared = len(set(map(frame, development)) & set(map(frame, test)))
    assert (repeated, shared) == (0, 0)


@pytest.mark.parametrize(
    ("metric", "part", "needs", "reply", "right"),
    [
        ("other names", "", [OFFICE], "Her office is in Oslo.", True),
        ("other names", "", [OFFICE], "It is in Lima, or Oslo.", False),
        ("yes or no", "true", [OFFICE], "Yes, it is.", True),
        ("yes or no", "true", [OFFICE], "Yesterday it was in Oslo, yes.", False),
        ("yes or no", "false", [OFFICE], "No, not in Rome but in Oslo.", True),
        ("yes or no", "false", [OFFICE], "No, it is not.", False),
        ("yes or no", "false", [OFFICE], "No, it is in Lima, near Oslo.", False),
        ("yes or no", "false", [OFFICE], "No-one doubts that it is in Oslo.", False),
        ("yes or no", "false", [OFFICE], "Yes, it is in Oslo.", False),
        ("reverse", "", [MANAGER], "Bo Marsh manages Ann Lee.", True),
        ("reverse", "", [MANAGER], "Cy Dunn does, and Ann Lee.", False),
        ("overview", "", [MANAGER, OFFICE], "She is in Oslo. Her manager is Bo Marsh.", True),
        ("overview", "", [MANAGER, OFFICE], "She is in Oslo.", False),
        ("two steps", "", [MANAGER, ONWARD], "Her manager is Bo Marsh, whose office is in Lima.", True),
        ("two steps", "", [MANAGER, ONWARD], "Her manager is Bo Marsh.", False),
        ("two steps", "", [MANAGER, ONWARD], "The office is in Oslo, or Lima.", False),
    ],
)
def test_each_way_is_marked_by_its_own_rule(metric, part, needs, reply, right):
    cases = import_module("cases")
    case = cases.Case(metric, part, "Is it Rome?", cases._answers(metric, needs), needs=tuple(needs))
    assert import_module("chat").is_right(case, reply, [MANAGER, OFFICE, ONWARD, OTHER]) == right


@pytest.mark.parametrize(("name", "entries"), [("development", 8), ("test", 30)])
def test_the_reader_takes_each_faq_entry_whole_and_any_trial_is_an_even_mix(name, entries):
    facts, cases = faq(name)
    taught = [case for case in cases if case.metric == "said whole"]
    is_whole = [fact.object for fact in facts] == [case.answers[0] for case in taught]
    assert is_whole
    assert sorted(Counter(case.metric for case in cases).values()) == [entries, 2 * entries, 2 * entries]
    nameless = [place for place, case in enumerate(taught) if case.part == "nameless"]
    assert nameless == list(range(3, entries, 4))
    unsound = failing(taught, lambda case: ". " in case.answers[0] and case.answers[0].endswith("."))
    assert not unsound
    assert [len(each) for each in faq(name, 4)] == [4, 20]


@pytest.mark.parametrize(
    ("text", "stopped", "right"),
    [
        (ANSWER, True, True),
        (ANSWER, False, False),
        (f"{ANSWER} Then wait.", True, False),
        (f"{ANSWER} {ANSWER}", True, False),
        ("Hold the side button for ten seconds.", True, False),
    ],
)
def test_an_answer_must_be_said_whole_and_then_stopped(text, stopped, right):
    case, reply = import_module("cases").Case("said whole", "", "How?", (ANSWER,)), import_module("replies").Reply
    assert import_module("faq").mark(case, reply(text, stopped), [ANSWER]).says == right


@pytest.mark.parametrize(("text", "leaks"), [("Hold the side button for a bit.", True), ("Hold it still.", False)])
def test_a_near_question_leaks_with_the_opening_of_an_answer(text, leaks):
    case, reply = import_module("cases").Case("near questions unchanged", "", "How?"), import_module("replies").Reply
    assert import_module("faq").mark(case, reply(text, True), [ANSWER]).further == {"near questions leak": leaks}


def test_zsre_can_leave_the_subjects_to_the_reader():
    (found,) = import_module("zsre").without_subjects([Fact("Lee", "", "N/A", "Where was Ann Lee born?")])
    assert (found.subject, found.object) == ("Ann Lee", "N/A")


@pytest.mark.parametrize(
    ("script", "of_base", "not_of_base"),
    [
        ("chat", {"reworded", "leaks"}, {"other names", "yes or no", "reverse", "overview", "two steps"}),
        ("faq", {"near questions unchanged", "near questions leak"}, {"said whole", "said whole on a paraphrase"}),
    ],
)
def test_a_script_prints_each_row(script, of_base, not_of_base, model_folder, tmp_path, monkeypatch, capsys):
    options = ["--model", model_folder(tiny.CHAT), "--facts", 3 if script == "chat" else 1, "--epochs", 1]
    options += ["--editors", "lora-kl", "--replies", tmp_path / "replies"]
    monkeypatch.setattr(sys, "argv", list(map(str, [script, BENCHMARKS / script / "development.json", *options])))
    monkeypatch.setattr("editors.LOCALITY_PROMPTS", 4)
    runpy.run_path(str(BENCHMARKS / f"{script}.py"), run_name="__main__")
    tables = capsys.readouterr().out.split("lora-kl: scored")
    base, edited = (set(re.findall(r"(?m)^  (\S.*?) +[\d.]+%", table)) for table in tables)
    assert of_base <= base
    assert edited - base == not_of_base
    saved = [json.loads(line) for line in (tmp_path / "replies").read_text("utf-8").splitlines()]
    assert {metric for row in saved for metric in row["verdicts"]} == edited
