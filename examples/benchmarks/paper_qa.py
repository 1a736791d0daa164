"""The paper's Table 5: calibrate, fine-tune on closed-book questions, and ask others."""

import argparse
from collections.abc import Sequence
from statistics import fmean

from baselines import fit
from editors import Templates
from paper_cache import Figures, cached_figures
from paper_methods import NAMES, UNEDITED, options_of, teach
from paper_patterns import read_patterns, to_teach
from paper_printing import as_published, header, percent, row
from paper_published import QUESTIONS
from paper_questions import Question, Quiz, marks, read_quiz

from calinet_peft import Fact

Marks = dict[Question, tuple[bool, float]]


def table5(args: argparse.Namespace) -> None:
    """EM and F1 on the questions whose facts were calibrated, and on the others."""
    patterns = read_patterns(args.data)
    for name in args.sets:
        _compare(args, name, read_quiz(args.data, name, patterns, args.seed), to_teach(patterns, args.seed))


def _compare(args: argparse.Namespace, name: str, quiz: Quiz, templates: Templates) -> None:
    train, sample = quiz.train[: args.train], quiz.test[: args.test]
    asked = list(dict.fromkeys([*quiz.links, *sample]))
    base = _fine_tuned(args, UNEDITED, [], None, train, asked)
    calibrated = [question for question in quiz.links if not base[question][0]][: args.questions]
    others = [question for question in sample if question not in calibrated]
    if not calibrated or not others:
        raise SystemExit(f"{name} needs wrong answers that a ParaRel fact corrects, and others. Give more questions.")
    facts = list(dict.fromkeys(fact for question in calibrated for fact in quiz.links[question]))
    share = len(calibrated) / len(quiz.test)

    print(
        f"\n{name}: fine-tuned on {len(train):,} questions. Of {len(quiz.test):,} test questions, {len(calibrated)} "
        f"are calibrated with {len(facts)} facts, and {len(others):,} stand for the others."
    )
    header("Method", *(f"{part} {mark}" for part in ("Calibrated", "Others", "All") for mark in ("EM", "F1")))
    for method in (UNEDITED, *args.methods):
        if theirs := QUESTIONS.get((name, method)):
            row(f"{NAMES[method]}: paper", *as_published(*theirs))
        found = base if method == UNEDITED else _fine_tuned(args, method, facts, templates, train, asked)
        ours, rest = ([fmean(found[q][i] for q in part) for i in (0, 1)] for part in (calibrated, others))
        overall = (share * a + (1 - share) * b for a, b in zip(ours, rest, strict=True))
        row(NAMES[method], *percent(*ours, *rest, *overall))


def _fine_tuned(
    args: argparse.Namespace,
    method: str,
    facts: Sequence[Fact],
    templates: Templates,
    train: Sequence[Question],
    asked: Sequence[Question],
) -> Marks:
    """Teach the facts, fine-tune every weight, slots included, and ask."""
    options = options_of(method, args)

    def measure() -> Figures:
        scorer = teach(method, options, args, facts, templates).scorer
        scorer.model.requires_grad_(True)
        examples = [scorer.encode(question.prompt, question.answers[0]) for question in train]
        fit(scorer, examples, args.qa_rate, args.qa_epochs, args.seed)
        return {"marks": marks(scorer, asked)}

    key = ["questions", method, options, facts, templates, train, asked, args.qa_rate, args.qa_epochs]
    return dict(zip(asked, cached_figures(args, key, measure)["marks"], strict=True))
