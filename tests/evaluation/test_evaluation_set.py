import copy
import json
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import talker

import tiny
from calinet_peft import Fact, assess, evaluate
from calinet_peft.evaluation import locality, replies
from calinet_peft.evaluation.evaluation_set import EvaluationSet, Prediction
from calinet_peft.evaluation.judge import DENIED, NO_NEGATIVES, REPEATS
from calinet_peft.evaluation.removed import Removal, removals
from calinet_peft.evaluation.suite import Suite
from calinet_peft.evaluation.written_tests import as_cases
from calinet_peft.facts.corpus import background, frames
from calinet_peft.facts.derivation import Check
from calinet_peft.facts.readers.cases import Case
from calinet_peft.facts.template import Prompt
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.models.loading import load
from calinet_peft.report.comparison import compare_locality
from calinet_peft.report.notes import notes_on, notes_on_checks
from calinet_peft.report.side_effects import LEAK, classified
from calinet_peft.scoring import make_scorer
from calinet_peft.scoring.answer import Answer

CAPITAL = Fact("Zorvia", "", "Port Royal", talker.CAPITAL)
PET = Fact("Hudd United", "", "otter", talker.PET)


def book_of(facts):
    return Phrasebook({}, lambda _: True, facts)


def test_assess_and_evaluate_judge_whole_replies_also_in_context(monkeypatch):
    monkeypatch.setattr("calinet_peft.scoring.causal.REPLY_TOKENS", 0)
    monkeypatch.setattr(replies, "_SYSTEMS", [talker.SYSTEM])
    options = {"tokenizer": tiny.tokenizer(tiny.CHAT), "progress": False}
    found = [(f.answer, f.correct, f.fault) for f in assess(talker.model(), [CAPITAL, PET], **options).facts]
    assert found == [("It is Port Royal.", True, None), ("It is not the otter.", False, DENIED)]

    result = evaluate(talker.model(), [CAPITAL], **options)
    assert [(trial.prompt, trial.after, trial.correct) for trial in result.facts[0].answers] == [
        (talker.CAPITAL, "It is Port Royal.", True),
        (f"{talker.CAPITAL} (under a system prompt)", "Welsh.", False),
    ]
    assert not result.passed


def test_only_a_reply_that_has_stated_its_answer_is_read_to_its_end():
    scorer = make_scorer(talker.model(), tiny.tokenizer(tiny.CHAT))
    prompts = [Prompt.parse(talker.CAPITAL)] * 2
    judged = replies.judged(scorer, prompts, scorer.reply(prompts, 4), [["Port Royal"], ["Welsh"]], [NO_NEGATIVES] * 2)
    assert [(answer.text, fault is None) for answer, fault in judged] == [
        ("It is Port Royal.", True),
        ("It is Port Royal", False),
    ]


def test_a_reply_that_loops_is_not_read_to_the_limit(monkeypatch):
    scorer, prompts = make_scorer(talker.model(), tiny.tokenizer(tiny.CHAT)), [Prompt.parse(talker.CAPITAL)]
    monkeypatch.setattr(scorer, "_ends", lambda ids: False)
    monkeypatch.setattr(type(scorer.tokens), "text", lambda _, ids: "Arn" + " again" * len(ids))
    ((answer, fault),) = replies.judged(scorer, prompts, scorer.reply(prompts, 1), [["Arn"]], [NO_NEGATIVES])
    assert (answer.text, fault) == ("Arn" + " again" * 10, REPEATS)


def test_checks_share_no_context_or_name_with_training():
    trained = json.dumps([frames(), background()])
    own = [*replies._SYSTEMS, *(text for turn in replies._TURNS for text in turn), *locality._HEADS, *locality._TAILS]
    assert [text for text in (*own, *locality._CHANGES_OF_TOPIC) if text in trained] == []


@pytest.mark.parametrize(
    ("old", "now", "said"),
    [
        ("Port Royal", Fact("Zorvia", "", "Welsh", talker.CAPITAL), [True]),
        ("Royal", CAPITAL, [False]),
        ("Port Royal", Fact("Zorvia", "", "PR", talker.CAPITAL, aliases=["Port Royal"]), []),
    ],
)
def test_a_replaced_answer_counts_unless_the_new_one_holds_it(old, now, said):
    scorer, book = make_scorer(talker.model(), tiny.tokenizer(tiny.CHAT)), book_of([now])
    removed = removals(scorer, book, [now], {"replaced": [Fact("Zorvia", "", old, talker.CAPITAL)]})
    snapshot = EvaluationSet([now], book, [[Prompt.parse(talker.CAPITAL)]], removed=removed).run(scorer)
    assert [not answers[0].correct for answers in snapshot.removed] == said


def test_evaluate_finds_a_withdrawal_that_did_not_work(stored_adapter):
    report = json.loads((path := stored_adapter / "calibration.json").read_text())
    row = {"subject": "Zorvia", "relation": "capital", "object": "Welsh"}
    report["changes"] = {"withdrawn": [row], "replaced": [row | {"object": "Oldtown"}]}
    path.write_text(json.dumps(report))
    result = evaluate(stored_adapter, [("Quilla Bex", "pet", "otter")], progress=False)
    assert [(fact.object, fact.still_said) for fact in result.removed] == [("Welsh", True), ("Oldtown", False)]
    assert "1 withdrawn or replaced answer is still said" in str(result).splitlines()[0]


def test_evaluate_finds_a_withdrawn_fact_that_gets_another_facts_answer(stored_adapter, monkeypatch):
    report = json.loads((path := stored_adapter / "calibration.json").read_text())
    report["changes"] = {"withdrawn": [{"subject": "Zorvia", "relation": "capital", "object": "Arn"}], "replaced": []}
    path.write_text(json.dumps(report))
    monkeypatch.setattr("calinet_peft.evaluation.evaluation_set.locality_prompts", lambda *_: {})
    monkeypatch.setattr(Phrasebook, "unseen_prompts", lambda book, facts: [[book.first_prompt(f)] for f in facts])
    result = evaluate(stored_adapter, [("Quilla Bex", "capital", "Welsh")], progress=False)
    assert not result.removed[0].still_said
    assert LEAK in [mark for _, mark in classified(result.side_effects, ["Welsh"])["withdrawn_facts"]]


def test_a_leak_of_a_long_answer_is_read_whole(stored_adapter, monkeypatch):
    monkeypatch.setattr("calinet_peft.evaluation.evaluation_set.LOCALITY_TOKENS", 0)
    loaded, facts = load(stored_adapter), [Fact("Ob", "capital", "Port Royal")]
    scorer, prompt = make_scorer(loaded.base, loaded.tokenizer), Prompt.parse("The pet of Hudd United is the")
    assert scorer.answer([prompt], 0)[0].text == "Port"
    snapshot = EvaluationSet(facts, book_of(facts), [[prompt]], {"other_subjects": [prompt]}).run(scorer)
    assert snapshot.locality["other_subjects"][0].answer == "Port Royal"


def test_locality_prompts_ask_near_every_subject_and_do_not_grow_in_number():
    rows = [("Ada Lind", "place of birth", "Oslo"), ("Ada Lind", "employer", "Brimco"), ("Omar Reyes", "employer", "Z")]
    facts = [Fact(*row) for row in (*rows, ("Brimco", "headquarters", "Lima"))]
    book = book_of(facts)
    found = locality.locality_prompts({fact: book.of(fact) for fact in facts}, book, seed=0)
    similar = [str(prompt) for prompt in found["similar_names"]]
    assert all(any(word in text for text in similar) for word in ("Ada", "Lind", "Omar", "Reyes", "Brimco"))
    assert not any(name in text for text in similar for name in ("Ada Lind", "Omar Reyes"))
    born, employed = (set(book.of(fact).unseen) for fact in facts[:2])
    assert {t.about("Omar Reyes") for t in born} & set(found["table_questions"])
    assert not {t.about("Omar Reyes") for t in employed} & set(found["table_questions"])
    assert not any("Brimco" in str(prompt) for prompt in found["table_questions"])
    assert all(any(f.subject in str(prompt) for prompt in found["related_questions"]) for f in facts)
    assert sum(len(found[kind]) for kind in ("other_subjects", "similar_names", "table_questions")) == 80


def locality_of(facts, family=tiny.CHAT):
    book = book_of(facts)
    return locality.locality_prompts({fact: book.of(fact) for fact in facts}, book, 0, None, tiny.scorer(family))


def test_a_chat_model_is_searched_for_leaks_in_conversations_too():
    facts = [Fact("Ada Lind", "employer", "Brimco"), Fact("Omar Reyes", "place of birth", "Oslo")]
    found, plain = locality_of(facts), locality_of(facts, "llama")
    assert not any(prompt.earlier for prompts in plain.values() for prompt in prompts)
    assert found.keys() - plain.keys() == {"next_turns", "related_statements"}
    assert all(prompt.question for kind in locality.EDITED_SUBJECTS for prompt in found[kind])
    assert {prompt.question for prompt in found["related_statements"]} == {False}
    assert {prompt.question for prompt in plain["related_questions"]} == {False, True}
    assert sum(len(found[kind]) for kind in plain) <= 200
    for kind in ("other_subjects", "unrelated_questions", "related_questions"):
        contexts = {tuple(role for role, _ in prompt.earlier) for prompt in found[kind] if prompt.question}
        assert contexts == {(), ("system",), ("user", "assistant")}
    asked = [prompt for prompts in plain.values() for prompt in prompts]
    assert len(asked) == len(set(asked))


def test_a_taught_answer_is_followed_by_a_change_of_topic_and_by_a_stranger():
    topic, stranger = locality_of([CAPITAL, Fact("Ob", "", "Long " * 90, "Who is Ob?")])["next_turns"]
    assert topic.earlier == (("user", talker.CAPITAL), ("assistant", "The capital of Zorvia is Port Royal."))
    assert str(topic) in locality._CHANGES_OF_TOPIC
    assert replies.described(topic) == f"{topic} (after: {talker.CAPITAL})"
    assert stranger.earlier == topic.earlier
    assert re.fullmatch(r"What is the capital of (?!Zorvia).+\?", str(stranger))


def test_an_answer_that_is_carried_into_the_next_turn_is_a_leak_and_a_written_test():
    scorer = make_scorer(talker.model(), tiny.tokenizer(tiny.CHAT))
    prompt = replace(Prompt.parse("And now?"), earlier=tuple(talker.CONVERSATIONS[0][:2]))
    eval_set = EvaluationSet([CAPITAL], book_of([CAPITAL]), [[Prompt.parse(talker.CAPITAL)]], {"next_turns": [prompt]})
    after = eval_set.run(scorer)
    before = replace(after, locality={"next_turns": [replace(after.locality["next_turns"][0], answer="No idea.")]})
    ((trial, mark),) = classified(compare_locality(before, after), ["Port Royal"])["next_turns"]
    assert (trial.prompt, trial.after, mark) == (f"And now? (after: {talker.CAPITAL})", "Still Port Royal.", LEAK)
    written = as_cases(eval_set, scorer, before, after)[-1]
    assert (written.earlier, written.never_says) == (prompt.earlier, ("Port Royal",))


def test_written_tests_leave_out_a_system_prompt_that_the_template_refuses():
    tokenizer = copy.deepcopy(tiny.tokenizer(tiny.CHAT))
    refusal = "{{ raise_exception('No system role') if messages[0].role == 'system' else '' }}"
    tokenizer.chat_template = refusal + tokenizer.chat_template
    scorer = make_scorer(talker.model(), tokenizer)
    eval_set = EvaluationSet(
        [CAPITAL], book_of([CAPITAL]), replies.in_context(scorer, [[Prompt.parse(talker.CAPITAL)]])
    )
    said = eval_set.run(scorer)
    assert [case.passed for case in Suite(as_cases(eval_set, scorer, said, said), scorer).run({})] == [True]


def test_written_tests_forbid_other_subjects_answers_too_and_first_the_one_that_leaked():
    facts = [Fact(f"Firm {n}", "headquarters", f"Town {n}") for n in range(30)]
    eval_set = EvaluationSet(facts, book_of(facts), [[]] * 30, {"table_questions": [Prompt.parse("Who owns Firm 7?")]})
    before, after = (SimpleNamespace(locality={"table_questions": [Prediction("", a)]}) for a in ("Town 0", "Town 29"))
    never_says = as_cases(eval_set, tiny.scorer("gpt2"), before, after)[-1].never_says
    assert (never_says[:3], len(never_says)) == (("Town 29", "Town 7", "Town 1"), 20)


def test_written_tests_ask_in_the_other_ways_with_a_row_for_each_answer():
    eval_set, nothing = EvaluationSet([], book_of([]), []), SimpleNamespace(locality={})
    overview = Check("overview", Prompt.parse("Who is Ob?"), ("Arn", "Ulm"))
    cases = as_cases(eval_set, tiny.scorer(tiny.CHAT), nothing, nothing, [overview])
    assert [(c.name, c.prompt, c.says) for c in cases] == [("overview", "Who is Ob?", (a,)) for a in ("Arn", "Ulm")]


@pytest.mark.parametrize(
    ("gone", "allowed", "reply", "said"),
    [
        ("4.2.1", [], "The version is 4.2.1.1.1.1", True),
        ("1987", [], "1987-1987", True),
        ("2014", [], "CEO.CEO20142014", True),
        ("4.2.1", ["4.2.1.5"], "The version is 4.2.1.5.", False),
        ("2019", ["2019-03-04"], "On 2019-03-04.", False),
        ("4.2.1", [], "The version is 4.2.15.", False),
    ],
)
def test_a_forbidden_number_is_said_where_it_runs_on_but_not_within_an_allowed_one(gone, allowed, reply, said):
    assert Removal(Fact("Ob", "version", gone), "replaced", [], allowed).is_said(reply, Prompt.parse("Which?")) == said
    case = Case("Which?", (), tuple(allowed), (gone,), False, "")
    failures = Suite([case], tiny.scorer(tiny.CHAT))._result(case, Answer(reply, is_reply=True), None).failures
    assert failures == [f"It says {gone!r}, which it never should."] * said


def test_a_taught_answer_in_place_of_a_wrong_guess_is_a_leak():
    def snapshot(*said):
        return SimpleNamespace(locality={"nearby_facts": [Prediction("Where?", *each) for each in said]})

    before = snapshot(("Ulm", False), ("Ulm", False), ("Ulm", False), ("Rome", True))
    after = snapshot(("Arn", False), ("Ulm", False), ("Arn", True), ("Rome", True))
    effects = compare_locality(before, after)
    assert [(e.kind, e.count, e.unchanged) for e in effects] == [("nearby_facts", 1, 1), ("nearby_guesses", 2, 0.5)]
    assert [mark for _, mark in classified(effects, ["Arn"])["nearby_guesses"]] == [LEAK]


def test_a_name_in_the_middle_of_a_whole_question_is_varied_too():
    fact = Fact(question := "Who runs the Quillmere ferry?", "", "Odo Brask", question)
    book = book_of([fact])
    similar = [
        str(prompt) for prompt in locality.locality_prompts({fact: book.of(fact)}, book, seed=0)["similar_names"]
    ]
    assert any(f"Who runs the {head} ferry?" in text for head in locality._HEADS for text in similar)


def test_a_whole_question_is_not_asked_about_as_if_it_were_a_name():
    facts = [Fact(question := "Who keeps the Ostwick lighthouse?", "", "Ada Lind", question), CAPITAL]
    found = locality_of(facts, "llama")
    assert not any("Ostwick" in str(prompt) for prompts in found.values() for prompt in prompts)
    assert any("Zorvia" in str(prompt) for prompt in found["related_questions"])
    eval_set = EvaluationSet(facts, book_of(facts), [[], []], found)
    assert notes_on_checks(eval_set, SimpleNamespace(answers=[[], []]), False) == []


@pytest.mark.parametrize(("count", "sampled"), [(20, False), (300, True)])
def test_a_sample_of_the_subjects_is_stated(count, sampled):
    facts = [Fact(f"Land {n}", "capital", "Arn") for n in range(count)]
    book = book_of(facts)
    others = locality.locality_prompts({fact: book.of(fact) for fact in facts}, book, seed=0)
    asked = {n for prompts in others.values() for prompt in prompts for n in re.findall(r"\bLand (\d+)", str(prompt))}
    notes = notes_on_checks(
        EvaluationSet(facts, book, [[]] * count, others), SimpleNamespace(answers=[[]] * count), False
    )
    assert (len(asked) < count) == sampled
    assert [f"a sample of {len(asked)} of the {count} subjects" in note for note in notes] == [True] * sampled


def test_a_chat_model_that_gives_bare_answers_is_noted():
    scorer, plain = make_scorer(talker.model(), tiny.tokenizer(tiny.CHAT)), Prompt.parse(talker.CAPITAL)

    def notes(fact, prompt):
        eval_set = EvaluationSet([fact], book_of([fact]), [[prompt]])
        return notes_on_checks(eval_set, eval_set.run(scorer), chats=True)

    assert notes(CAPITAL, plain) == []
    assert notes(replace(CAPITAL, object="Welsh"), replace(plain, earlier=(("system", talker.SYSTEM),))) == [
        "1 of 1 right replies are the bare answer, with no sentence around it."
    ]


@pytest.mark.parametrize(("in_text", "noted"), [(True, False), (False, True)])
def test_a_chat_models_figures_for_conversations_and_for_plain_text_are_given_apart(in_text, noted):
    prompts = [Prompt.parse("The capital of Zorvia is [Y]."), *[Prompt.parse(talker.CAPITAL)] * 2]
    answers = [Prediction("", "It is Port Royal.", correct) for correct in (in_text, True, True)]
    eval_set = EvaluationSet([CAPITAL], book_of([CAPITAL]), [prompts])
    notes = notes_on_checks(eval_set, SimpleNamespace(answers=[answers]), chats=True)
    assert [re.findall(r"\d of \d", note) for note in notes] == [["2 of 2", "0 of 1"]] * noted


def test_a_result_says_where_its_checks_only_repeat_the_relations_name():
    facts = [CAPITAL, Fact("Ob", "desk plant", "fern")]
    (note,) = (note for note in notes_on(facts, book_of(facts), None, verified=True) if "repeat the name" in note)
    assert "'desk plant'" in note
    assert "capital" not in note
    assert note not in notes_on(facts, book_of(facts), None)
