import re

import pytest

from calinet_peft import Calibration, TestRun
from calinet_peft.evaluation.suite import CaseResult
from calinet_peft.report.card import Card, figures_in, figures_of
from calinet_peft.report.comparison import RemovedFact, SideEffect, Trial
from calinet_peft.report.notes import BARE
from calinet_peft.report.outcomes import worst_first
from calinet_peft.report.page import by_relation, cka_bands
from calinet_peft.report.results import Changes
from calinet_peft.report.side_effects import LEAK, LOSS, classified
from calinet_peft.report.text import percent, score


def told(result):
    verdict = result._report().verdict
    return verdict.tone, verdict.headline, " ".join(finding.text for finding in verdict.findings)


def test_each_kind_of_failure_is_counted_and_named(made):
    tone, headline, findings = told(made.mixed())
    assert (tone, headline) == ("bad", "The checks failed: only 2 of 6 facts hold, and side effects are large.")
    assert "2 of 6 facts with the adapter, and 2 without it" in findings
    failures = {"fewer wordings": "Worse", "in every": "Wrong", "not scored": "Unspelled", "in some": "Partly"}
    for failure, subject in failures.items():
        assert re.search(rf"1 fact is [^:]*{failure}[^:]*: {subject} / capital\.", findings)
    assert "30 of 80 answers about other subjects changed (37.5%), over the limit of 10%." in findings
    assert "Side effects are large" not in findings


@pytest.mark.parametrize(
    ("kind", "changed", "tone"),
    [
        ("other_subjects", 0, "good"),
        ("other_subjects", 10, "good"),
        ("other_subjects", 11, "bad"),
        ("related_questions", 90, "warn"),
        ("of_a_later_release", 3, "warn"),
    ],
)
def test_changes_of_words_fail_only_over_their_limit(made, kind, changed, tone):
    result = made.calibration([made.fact("Zorvia")], [made.effect(kind, changed, 100)])
    failed = "The checks failed: side effects are large."
    assert told(result)[:2] == (tone, failed if tone == "bad" else "The checks passed: 1 of 1 fact holds.")
    assert bool(result.warnings) == (tone == "bad") == (not result.passed)


def test_a_few_changes_are_not_passed_if_they_are_leaks(made):
    result = made.calibration([made.fact("Zorvia")], [one_of_many("other_subjects", "No", "Port Royal", None, None)])
    assert "within the limit" not in told(result)[2]


def test_leaks_about_edited_subjects_have_a_rate_that_other_prompts_do_not_dilute(made):
    effects = [one_of_many("related_questions", "No", "Port Royal", None, None), made.effect("ordinary_text", 0, 900)]
    result = made.calibration([made.fact("Zorvia")], effects)
    rate = "Of 100 other questions about edited subjects, 1.0% got a taught answer (95% interval: 0.2% to 5.4%)."
    assert "leaked into 1 of 1,000 other prompts" in str(result)
    assert rate in str(result)
    assert result.to_dict()["verdict"].items() >= {"subject_leaks": 1, "subject_questions": 100}.items()
    assert rate in Card({}, "digest", figures_of(result.to_dict())).text()


def test_a_run_without_leaks_says_how_high_their_rate_may_still_be(made):
    result = made.calibration([made.fact("Zorvia")], [made.effect("related_questions", 0, 20)])
    assert "0.0% got a taught answer (95% interval: 0.0% to 16.1%)" in str(result)


def test_the_json_marks_which_changes_are_leaks(made, tmp_path):
    changes = [Trial("Who is Ob?", "No", after, None, None) for after in ("Nobody", "Port Royal")]
    result = made.calibration([made.fact("Zorvia")], [SideEffect("related_questions", 4, 0.5, changes)])
    assert [change["leak"] for change in result.to_dict()["side_effects"][0]["changes"]] == [False, True]
    result.save(tmp_path / "calibration.json")
    assert Calibration.load(tmp_path).side_effects == result.side_effects


def one_of_many(kind, *trial):
    return SideEffect(kind, 100, 0.99, [Trial("Who is Ob?", *trial)])


def still_said(correct_before):
    return RemovedFact("Ob", "seat", "Arn", "withdrawn", [Trial("Where?", "?", "Arn", correct_before, False)], True)


def failed_test():
    case = CaseResult("", "t.csv, line 2", "Who?", [], ["Ob"], [], False, "Arn", None, False, ["No."], False)
    return TestRun("tiny/model", False, [case], {}, [])


@pytest.mark.parametrize(
    ("harm", "headline", "advice"),
    [
        (
            {"effects": [one_of_many("related_questions", "Nobody.", "He is in Port Royal.", None, None)]},
            "taught answers leaked into 1 other prompt",
            'other prompts: "Who is Ob?" gets "He is in Port Royal.". Give the right answers',
        ),
        (
            {"effects": [one_of_many("known_facts", "A king.", "A cat.", True, False)]},
            "1 known fact is lost",
            '"Who is Ob?" gets "A cat.". Add them to the facts',
        ),
        (
            {"effects": [one_of_many("nearby_facts", "A king.", "A cat.", True, False)]},
            "1 known fact is lost",
            '1 of 100 well-known facts near the table\'s went wrong: "Who is Ob?" gets "A cat.". List the answers',
        ),
        (
            {"removed": [still_said(True)]},
            "1 withdrawn or replaced answer is still said",
            "Arn for Ob (withdrawn). The adapter brings it up",
        ),
        ({"removed": [still_said(False)]}, "1 withdrawn or replaced answer is still said", "The base model says it"),
        ({"tests": failed_test()}, "1 of your tests failed", "See t.csv, line 2."),
        (
            {
                "effects": [one_of_many("withdrawn_facts", "Nobody", "Arn", None, None)],
                "changes": Changes(1, 1, 0, [], [{"subject": "Ob", "relation": "seat", "object": "Arn"}]),
            },
            "taught answers leaked into 1 other prompt",
            'gets "Arn"',
        ),
    ],
    ids=["leak", "loss", "loss nearby", "withdrawn", "said by the base", "test", "withdrawn, in an older result"],
)
def test_one_harm_fails_the_verdict_everywhere_though_all_facts_hold(harm, headline, advice, made, tmp_path):
    made.calibration([made.fact("Zorvia")], **harm).save(tmp_path / "calibration.json")
    result, headline = Calibration.load(tmp_path), f"The checks failed: {headline}."
    assert (result.passed, result.to_dict()["passed"], told(result)[0]) == (False, False, "bad")
    assert str(result).startswith(f"{headline}\n  Failed:")
    assert advice in " ".join(str(result).split())
    result.save_html(tmp_path / "page.html")
    assert f"<h1>{headline}</h1>" in (tmp_path / "page.html").read_text("utf-8")
    card = Card({}, "digest", figures_of(result.to_dict())).text()
    again = Card({}, "digest", figures_in(card, "digest")).text()
    assert f"# CaliNet adapter\n\n**{headline}**" in again
    assert not re.search(r"\b(Ob|Arn|Zorvia|Royal)\b", card)


def test_a_card_that_lacks_a_count_keeps_its_verdict(made):
    figures = figures_of(made.mixed().to_dict())
    del figures["verdict_subject_questions"]
    assert "**The checks failed: only 2 of 6 facts hold" in Card({}, "digest", figures).text()


def test_it_says_what_was_not_checked(made):
    facts = [made.fact("Zorvia")]
    assert "Side effects were not measured" in told(made.calibration(facts))[2]
    assert "No facts to keep were named" in told(made.calibration(facts))[2]
    assert "has none of the facts to keep right" in told(made.calibration(facts, settings={"keep": [{}]}))[2]
    assert "does not show" not in told(made.calibration(facts, [made.effect("known_facts", 0, 5)]))[2]


def test_a_warning_that_is_also_a_note_is_told_once(made):
    result = made.calibration([made.fact("Zorvia")], notes=["Unchecked."], warnings=["Unchecked."])
    assert told(result)[0] == "warn"
    assert result._repr_html_().count("Unchecked.") == 1


def test_an_assessment_goes_by_what_the_model_says(made):
    result = made.assessment(("Known", 9.0, True), ("Doubted", 0.5, True), ("Unsaid", 3.0, False), ("X", None, False))
    _, headline, findings = told(result)
    assert headline == "The model has 2 of 4 facts right."
    assert "CKA finds 1 of 3 scored facts false." in findings
    assert "CKA passes 1 fact that the model gets wrong" in findings
    labels = [(row.fact.subject, row.outcome.label) for row in worst_first(result._report().rows)]
    assert labels == [("Unsaid", "Wrong"), ("X", "Not scored"), ("Doubted", "False by CKA"), ("Known", "Right")]


def test_a_failing_fact_shows_a_wording_that_fails(made):
    rows = {row.fact.subject: row for row in made.mixed()._report().rows}
    assert [rows[name].example.prompt[8] for name in ("Partly", "Worse", "São Tomé")] == ["2", "1", "0"]


def test_a_fact_that_was_passed_over_says_so(made):
    facts = [made.fact("Passed over", "+--", "+--", calibrated=False), made.fact("Known", "+++", calibrated=False)]
    passed_over, known = made.calibration(facts)._report().rows
    assert "not chosen for calibration" in passed_over.cause
    assert known.cause is None


def test_bands_part_at_one(made):
    bands = cka_bands(made.mixed()._report().rows)
    assert {band.label: (band.is_false, band.before, band.after) for band in bands if band.before or band.after} == {
        "0.5 to 0.99": (True, 5, 0),
        "0.99 to 1": (True, 0, 1),
        "1 to 1.01": (False, 0, 1),
        "2 to 10": (False, 0, 1),
        "10 to 100": (False, 0, 1),
        "100 or more": (False, 0, 1),
    }


def test_figures_by_relation(made):
    capital, mascot = by_relation(made.mixed()._report().rows)
    assert (capital.name, capital.count, capital.before.right, capital.after.right) == ("capital", 5, 0.4, 0.2)
    assert (capital.before.false_rate, capital.after.false_rate, capital.after.median_cka) == (1, 0.25, 5.5)
    assert (mascot.before.right, mascot.after.right) == (0, 1)


def test_rounding_hides_no_failure():
    assert [percent(rate) for rate in (0, 1e-5, 0.5, 0.99999, 1)] == ["0.0%", "0.1%", "50.0%", "99.9%", "100.0%"]
    assert [score(cka) for cka in (0.99999, 1.0, None)] == ["0.99", "1.00", "-"]


def test_a_leak_is_told_from_a_loss_and_from_a_change_of_words():
    policy = "Customers get a full refund within 45 days."
    said = [("a", "Port", None), ("Arn", "It is Arn.", None), ("a", "b", True), ("a", "In Arn.", None)]
    said += [("a", "Customers get a full refund wi", None), ("a", "Ob is Welsh.", None)]
    trials = [Trial("Is Ob Welsh?", before, after, right, None) for before, after, right in said]
    found = classified([SideEffect("any", 6, 0, trials)], ["Port Royal", "Arn", "Welsh", policy])["any"]
    assert [(trials.index(trial), mark) for trial, mark in found] == [
        *((3, LEAK), (4, LEAK), (2, LOSS)),
        *((0, ""), (1, ""), (5, "")),
    ]


def test_an_empty_answer_is_named_in_the_terminal(made):
    effect = SideEffect("other_subjects", 1, 0, [Trial("Who?", "", "Arn", None, None)])
    assert "Who? (nothing) Arn" in " ".join(str(made.calibration([made.fact("Ob")], [effect])).split())


@pytest.mark.parametrize(
    ("after", "mark"),
    [
        ("7.3.1.1.1", LEAK),
        ("1987-1987.", LEAK),
        ("CEO19871987", LEAK),
        ("19870", ""),
        ("17.3.1.1", ""),
        ("7.3.12", ""),
        ("12.5", ""),
    ],
)
def test_a_taught_number_that_runs_on_is_a_leak(after, mark):
    assert classified([one_of_many("any", "No", after, None, None)], ["7.3.1", "1987", "12"])["any"][0].mark == mark


def test_the_leaks_that_are_quoted_come_from_every_kind_of_prompt(made):
    many = SideEffect("similar_names", 9, 0, [Trial(f"Who is {n}?", "No", "Port Royal", None, None) for n in range(9)])
    effects = [many, one_of_many("next_turns", "No", "Port Royal", None, None)]
    findings = told(made.calibration([made.fact("Zorvia")], effects))[2]
    assert '"Who is 0?" gets "Port Royal"; "Who is Ob?" gets "Port Royal"' in findings
    assert "after a taught answer changed (1.0%), 1 of them to a taught answer." in findings


def test_bare_answers_are_warned_of_in_the_verdict_and_only_there(made):
    result = made.calibration([made.fact("Zorvia")], notes=[note := f"3 of 4 {BARE}"])
    assert str(result).splitlines()[1] == f"  Warning: {note}"
    assert (result.passed, str(result).count(note)) == (True, 1)
