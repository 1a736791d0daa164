"""The paper's results run on invented data, keep test patterns from training, and resume. Figures are not checked."""

import importlib
import json
import os
import random
import sys
from pathlib import Path

import pytest
import short_runs

import tiny
from calinet_peft import Fact
from calinet_peft.editing.data import BLANKS, Sampler
from calinet_peft.facts.library import find_relation
from calinet_peft.facts.relation import Phrases
from calinet_peft.facts.template import Prompt
from calinet_peft.scoring.answer import Answer

BENCHMARKS = Path(__file__).resolve().parents[2] / "examples/benchmarks"
PATTERNS = [f"[X] {verb} [Y]." for verb in ("hatched in", "sprang from", "began at", "woke in", "arose near")]
BORN = {"Zorvia": "Welsh", "Quilla Bex": "Welsh", "Hudd": "otter", "Wend": "Royal"}
KNOWN = "Wend"
QUESTIONS = {"where did quilla bex hatch?": "The Welsh", "where did hudd hatch?": "Royal", "why not?": "otter"}


def lines(rows):
    return "\n".join(map(json.dumps, rows))


@pytest.fixture
def data(tmp_path):
    web = json.dumps({"data": [{"question": q, "answers": [a]} for q, a in QUESTIONS.items()]})
    trivia = [{"Question": q, "Answer": {"Value": "x", "Aliases": [a]}} for q, a in QUESTIONS.items()]
    cka = {"template": "[X] is of [Y] .", "wrong": ["[X] fled [Y] ."]}
    files = {
        "pararel/patterns/P19.jsonl": lines({"pattern": pattern} for pattern in PATTERNS),
        "pararel/facts/P19.jsonl": lines({"sub_label": s, "obj_label": o} for s, o in BORN.items()),
        "cka/relations.jsonl": lines({"relation": name, **cka} for name in ("P19", "P47", "P140", "P463")),
        "cka/manual_test.csv": "src_sent,tgt_sent\n"
        "<extra_id_0> woke in Welsh .,<extra_id_0> Zorvia <extra_id_1>, <extra_id_0> Hudd<extra_id_1>.\n"
        "Hudd began at <extra_id_0>,<extra_id_0> otter <extra_id_1>,<extra_id_0> Royal <extra_id_1>\n",
        "webquestions/wq_train_short_ans.json": json.dumps({"data": [{"question": "who?", "answers": ["Wend"]}]}),
        "webquestions/wq_dev_short_ans.json": web,
        "triviaqa/wikipedia-dev.json": json.dumps({"Data": trivia}),
        "wikitext-2-raw/wiki.test.raw": "The otter of Zorvia swims in the river by the town . " * 5,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


@pytest.fixture
def run(module, data, model_folder, monkeypatch, capsys):
    """Run a result, and return its rows of cells. The base model knows one fact."""
    short_runs.configure(monkeypatch, paper_epochs=1, paper_fewest_steps=2)
    monkeypatch.setattr("calinet_peft.facts.locality.LocalityPrompts.for_checks", lambda *_: {"other_subjects": []})

    def ask(self, scorer, prompts, max_tokens):
        return [Answer(BORN[KNOWN] if KNOWN in str(prompt) else "") for prompt in prompts]

    def run(result, *options):
        monkeypatch.setattr(
            sys, "argv", list(map(str, ["paper", result, data, "--model", model_folder("t5"), *options]))
        )
        module("paper").main()
        return [line[2:-2].split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]

    monkeypatch.setattr(module("base_answers").BaseAnswers, "ask", ask)
    return run


@pytest.fixture
def taught(module, monkeypatch):
    """A list that gets the facts, templates and options of each calibration."""
    calls, calibrate = [], module("editors").calibrate

    def noting(model, facts, **options):
        calls.append({"facts": facts, **options})
        return calibrate(model, facts, **options)

    monkeypatch.setattr(module("editors"), "calibrate", noting)
    return calls


def test_results_share_cached_calibrations(run, taught, tmp_path):
    size = ["--facts", 3, "--known", 1, "--cache", tmp_path / "cache", "--methods", "plain"]
    names, *rows = run("table3", *size, "continued", "--epochs", 1)
    table = {row[0]: dict(zip(names, row, strict=True)) for row in rows}
    assert list(table) == ["Unedited", "Plain recipe", "Continued pretraining"]
    assert table["Unedited"]["WikiText ratio"] == "1.000"
    assert float(table["Plain recipe"]["Parameters"][:-1]) == round(2 * 64 * tiny.WIDTH / 1e6, 2)
    assert table["Continued pretraining"]["Ori"] != table["Unedited"]["Ori"]
    assert len(taught) == 1

    assert run("figure4", *size)[1][3] == table["Plain recipe"]["EM"]
    assert [row[0] for row in run("table4", *size, "--slots", 8, 64)] == ["Slots", "8", "64"]
    assert [row[0] for row in run("figure5", *size)] == ["Layer", "0", "1"]
    shapes = [(call["num_slots"], call.get("layers"), call["mask_subject"]) for call in taught]
    assert shapes == [(64, None, True), (8, None, True), (64, 0, True)]
    with pytest.raises(SystemExit, match="layers 0 to 1"):
        run("figure5", *size, "--layers", 2)


def test_patterns_are_split_three_ways_and_masked_both_ways(module):
    facts = [Fact(subject, "P19", BORN[subject]) for subject in ("Zorvia", "Quilla Bex", "Hudd")]
    drawn = module("pararel_split").Split(facts, [], {"P19": PATTERNS[1:]}, {"P19": PATTERNS[:1]})
    splitting, scorer = module("paper_split"), tiny.scorer("t5")
    split = splitting.three_ways(drawn, scorer)
    parts = [split.test.held_out["P19"], split.templates["P19"], split.validation.held_out["P19"]]
    assert parts == [PATTERNS[:1], PATTERNS[1:4], PATTERNS[4:]]
    backward = splitting.reverse(split.test)
    assert (backward.facts[0], backward.held_out) == (Fact("Welsh", "P19", "Zorvia"), {"P19": ["[Y] hatched in [X]."]})
    assert splitting.subject_ceiling(scorer, split.test) == 2 / 3


def test_no_held_out_pattern_is_drawn_from_the_library_or_cached_with_other_runs(module, monkeypatch, tmp_path):
    monkeypatch.setenv("CALINET_CACHE", str(tmp_path))
    held_out, phrases = module("held_out"), find_relation("P19").phrases
    start = next(t for t in phrases.templates if t.ends_in_blank and not t.question)
    templates = held_out.SeenTemplates({"P19": [*PATTERNS, str(start)]}, [str(start), "[X] was born in [Y]."])
    assert templates["P19"] == PATTERNS

    def is_drawn():
        sampler, rng = Sampler(tiny.scorer("t5")), random.Random(0)
        drawn = [sampler.draw(Phrases(templates=(start, Prompt.parse(PATTERNS[0]))), BLANKS, rng) for _ in range(200)]
        return any(start.before.strip() in template.before for template in drawn)

    with held_out.withholding(templates):
        assert not is_drawn()
        assert Path(os.environ["CALINET_CACHE"]).parent == tmp_path
    assert is_drawn()
    assert os.environ["CALINET_CACHE"] == str(tmp_path)


def test_replacement_teaches_the_sentences_facts_in_other_patterns(run, taught):
    rows = run("replacement", "--methods", "plain")
    assert [(row[0], row[3][-4:], row[4][-4:]) for row in rows[1:]] == [
        (name, "of 1", "of 1") for name in ("Unedited", "Plain recipe")
    ]
    assert taught[0]["facts"] == [Fact("Zorvia", "P19", "Welsh"), Fact("Hudd", "P19", "otter")]
    assert set(taught[0]["templates"]["P19"]) == {PATTERNS[0], PATTERNS[1], PATTERNS[4]}


def test_questions_are_calibrated_with_the_facts_that_answer_them(run, taught, module, data):
    rows = run("table5", "--methods", "plain", "--sets", "webquestions", "--qa-epochs", 1)
    assert [row[0] for row in rows[1:]] == ["Unedited: paper", "Unedited", "Plain recipe: paper", "Plain recipe"]
    assert rows[2][1] == "0.0%"
    assert taught[0]["facts"] == [Fact("Quilla Bex", "P19", "Welsh")]

    quiz = module("paper_questions").read_quiz(data, "triviaqa", ["P19"], seed=1)
    assert [question.text for question in quiz.links] == ["where did quilla bex hatch?"]
    assert (len(quiz.train), len(quiz.test), set(quiz.train) & set(quiz.test)) == (1, 2, set())


def test_a_reply_matches_any_answer_whatever_its_case_and_articles(module, monkeypatch):
    questions, scorer = module("paper_questions"), tiny.scorer("t5")
    monkeypatch.setattr(scorer, "answer", lambda *_: [Answer("the port royal."), Answer("Port"), Answer("")])
    found = questions.marks(scorer, [questions.Question("Where?", ("Zorvia", "Port Royal", "The"))] * 3)
    assert found == [(True, 1.0), (False, 2 / 3), (False, 0.0)]


def test_rank_stands_beside_cka_and_missing_data_is_named(run, data):
    _, *rows = run("table1")
    assert len(rows) == 4
    assert all(int(row[3]) >= 1 and float(row[5]) > 0 for row in rows)
    (data / "cka/relations.jsonl").unlink()
    with pytest.raises(SystemExit, match=r"There is no .*relations\.jsonl"):
        run("table1")


def test_fact_slots_are_taught_each_subject_from_its_object_and_in_no_hidden_pattern(module):
    facts = [Fact(subject, "P19", answer) for subject, answer in BORN.items()]
    split, scorer = (
        module("pararel_split").Split(facts, [], {"P19": PATTERNS[1:]}, {"P19": PATTERNS[:1]}),
        tiny.scorer("t5"),
    )
    given, templates = module("paper_split").from_both_ends(module("paper_split").three_ways(split, scorer), scorer)
    assert given[:4] == facts
    assert [(f.subject, f.object) for f in given[4:]] == [("Welsh", "Zorvia"), ("otter", "Hudd"), ("Royal", "Wend")]
    assert templates[given[4].relation] == ["[Y] sprang from [X].", "[Y] began at [X].", "[Y] woke in [X]."]
    assert len(templates.held_out) == 4
