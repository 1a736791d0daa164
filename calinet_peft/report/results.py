"""What `assess`, `evaluate`, `calibrate` and `ask` return. Each prints as a table, and saves as JSON or a report."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from calinet_peft.errors import CaliNetError, counted
from calinet_peft.evaluation.cka import FactAssessment
from calinet_peft.evaluation.evaluation_set import Metrics
from calinet_peft.evaluation.served import ServedMetrics
from calinet_peft.evaluation.ways import WayOfAsking
from calinet_peft.facts.readers.cases import Case, cases_as_text, check_written
from calinet_peft.facts.revision import Revision
from calinet_peft.report.base import Loadable, Result, read_result
from calinet_peft.report.comparison import FactResult, RemovedFact, SideEffect
from calinet_peft.report.html import render
from calinet_peft.report.notes import BARE, PLAIN_TEXT
from calinet_peft.report.outcomes import Row
from calinet_peft.report.page import Report
from calinet_peft.report.sheet import as_csv
from calinet_peft.report.side_effects import LEAK, Change, classified, kind_of
from calinet_peft.report.testing import TestRun
from calinet_peft.report.text import (
    noted,
    number,
    paragraphs,
    percent,
    printable,
    printable_lines,
    score,
    spoken,
    table,
)
from calinet_peft.report.verdict import Checks, on_adapter, on_model
from calinet_peft.storage import PathLike, write_text

CHANGES_SHOWN = 2


class _Reported(Loadable):
    """A result about facts. Its repr is short, since a notebook stores that beside the HTML."""

    facts: Sequence[FactAssessment | FactResult]

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read what `save` or --json wrote, or the report in an adapter's folder. This loads no model."""
        result = read_result(cls, path, model=None, tokenizer=None)
        if not result.facts:
            raise CaliNetError(f"{path} lists no facts, so it is damaged. Copy it again.")
        return result

    def save_html(
        self, path: PathLike, overwrite: bool = False, *, command: str | None = None, reading: Sequence[str] = ()
    ) -> None:
        """Write the report as one page that loads nothing.

        Args:
            command: Quoted as the way to repeat the run.
            reading: What was skipped or folded when the tables were read. It is listed under the facts.
        """
        write_text(path, self._report().page(command, reading), overwrite)

    def save_csv(self, path: PathLike, overwrite: bool = False) -> None:
        """Write a line for each fact, for a spreadsheet."""
        report = self._report()
        write_text(path, as_csv(report.rows, report.compared), overwrite)

    def __repr__(self) -> str:
        report = self._report()
        return f"<{report.kind} of {printable(report.model_name)}: {report.verdict.headline}>"

    def _repr_html_(self) -> str:
        return self._report().fragment()

    def _report(self) -> Report:
        raise NotImplementedError


@dataclass(frozen=True, repr=False)
class Assessment(_Reported):
    """Which facts a model has wrong. `facts` keeps the input's order."""

    model_name: str
    false_rate: float
    facts: list[FactAssessment]
    settings: dict[str, Any]
    notes: list[str]

    def __str__(self) -> str:
        def row(a: FactAssessment) -> tuple[str, ...]:
            by_cka = "-" if a.cka is None else "false" if a.is_false else "known"
            by_rank = "-" if a.rank is None else "known" if a.rank == 1 else "false"
            return (
                a.subject,
                a.relation or a.prompt,
                a.object,
                score(a.cka),
                by_cka,
                str(a.rank or "-"),
                by_rank,
                spoken(a.answer),
            )

        scored = [a for a in self.facts if a.problem is None]
        header = ("Subject", "Relation", "Object", "CKA", "By CKA", "Rank", "By rank", "Model's answer")
        return paragraphs(
            table(header, map(row, self.facts), numbers=(3, 5)),
            f"False rate: {percent(self.false_rate)} of {counted(len(scored), 'fact')} by CKA, "
            f"{percent(sum(a.rank != 1 for a in scored) / len(scored))} by rank. "
            f"The model says {sum(a.correct for a in scored):,} of them itself.",
            noted([f"{a.subject} was not scored. {a.problem}" for a in self.facts if a.problem] + self.notes),
        )

    def _report(self) -> Report:
        rows, ranks = [Row.of(a) for a in self.facts], [a.rank for a in self.facts if a.rank is not None]
        figures = [
            ("Said by the model", percent(_share([a.correct for a in self.facts]))),
            ("False by CKA", percent(self.false_rate)),
            ("False by rank", percent(_share([rank != 1 for rank in ranks]))),
        ]
        return Report("Assessment", self.model_name, on_model(rows), figures, rows, self.settings, self.notes)


@dataclass(frozen=True, repr=False)
class Evaluation(_Reported):
    """A model's figures, beside its base model's (`before`) when it has an adapter.

    Attributes:
        removed: The facts that the adapter's last run withdrew or replaced, and whether they are still said.
    """

    model_name: str
    before: Metrics | None
    after: Metrics | ServedMetrics
    facts: list[FactResult]
    side_effects: list[SideEffect]
    settings: dict[str, Any]
    notes: list[str]
    removed: list[RemovedFact] = field(default_factory=list, kw_only=True)

    @property
    def passed(self) -> bool:
        """Whether every fact holds, and no other check has failed."""
        return self._checks().tally.passed

    @property
    def wrong(self) -> list[FactResult]:
        """The facts that the model gets wrong in at least one wording."""
        return [fact for fact in self.facts if not fact.correct]

    def to_dict(self) -> dict[str, Any]:
        """The result as plain data, with the counts that its verdict rests on, and each leak marked."""
        checks, data = self._checks(), super().to_dict()
        for effect, plain in zip(self.side_effects, data["side_effects"], strict=True):
            leaks = {change.trial for change in checks.changes[effect.kind] if change.mark == LEAK}
            plain["changes"] = [asdict(trial) | {"leak": trial in leaks} for trial in effect.changes]
        return {"passed": checks.tally.passed, "verdict": asdict(checks.tally), **data}

    def __str__(self) -> str:
        report = self._report()
        figures = table(("", "Before", "After") if self.before else ("", "Model"), self._figures(), numbers=(1, 2))
        details = (
            self._side_effects(report.changes),
            self._wrong(),
            str(report.tests) if report.tests is not None else "",
        )
        return paragraphs(str(report.verdict), self._headline(), figures, *details, noted(report.notes))

    def _checks(self, taught: Sequence[str] = ()) -> Checks:
        """`taught` are answers that must not leak, besides those of the facts."""
        answers = [*(answer for fact in self.facts for answer in (fact.object, *fact.aliases)), *taught]
        rows, changes = [Row.of(fact) for fact in self.facts], classified(self.side_effects, answers)
        warnings = [note for note in self.notes if note.endswith((BARE, PLAIN_TEXT))]
        return Checks(
            rows, self.side_effects, changes, self.removed, None, len(self.settings.get("keep", ())), warnings
        )

    def _report(self) -> Report:
        checks = self._checks()
        return Report(
            kind=type(self).__name__,
            model_name=self.model_name,
            verdict=on_adapter(checks) if self.before else on_model(checks.rows),
            figures=self._figures(),
            rows=checks.rows,
            settings=self.settings,
            notes=[note for note in self.notes if note not in checks.warnings],
            compared=self.before is not None,
            side_effects=self.side_effects,
            changes=checks.changes,
            removed=self.removed,
            tests=checks.tests,
        )

    def _headline(self) -> str:
        return f"{printable(self.model_name)}: {counted(len(self.facts), 'fact')}"

    def _figures(self, wordings: str = "test") -> list[tuple[str, ...]]:
        asked = sum(len(fact.answers) for fact in self.facts)
        labels = {
            "exact_match": f"Right in {wordings} wordings ({counted(asked, 'prompt')})",
            "f1": f"F1 in {wordings} wordings",
            "first_wording_match": "Right in the first wording",
            "false_rate": "False by CKA",
            "ori_perplexity": "Perplexity of the right object",
            "adv_perplexity": "Perplexity of a wrong object",
            "lm_perplexity": "Perplexity of masked words",
        }
        columns = (self.before, self.after) if self.before else (self.after,)
        return [
            (label, *((number if "perplexity" in name else percent)(getattr(m, name)) for m in columns))
            for name, label in labels.items()
            if getattr(self.after, name) is not None
        ]

    def _side_effects(self, changes: Mapping[str, Sequence[Change]]) -> str:
        leaks = {kind: sum(change.mark == LEAK for change in found) for kind, found in changes.items()}
        shares = [
            (kind_of(e).title, f"{e.count:,}", percent(e.unchanged), f"{leaks[e.kind]:,}") for e in self.side_effects
        ]
        shown = [change for found in changes.values() for change in found[:CHANGES_SHOWN]]
        some = [(trial.prompt, spoken(trial.before), spoken(trial.after), mark) for trial, mark in shown]
        return paragraphs(
            table(("Other answers", "Prompts", "Unchanged", "Leaks"), shares, numbers=(1, 2, 3)) if shares else "",
            table(("Some that changed", "Before", "After", ""), some) if some else "",
        )

    def _wrong(self) -> str:
        rows = [
            (fact.subject, fact.object, answer.prompt, fact.problem or spoken(answer.after), answer.fault or "")
            for fact in self.wrong
            for answer in [a for a in (fact.first_wording, *fact.answers) if not a.correct][:1]
        ]
        if not rows:
            return ""
        title = f"{'Still wrong' if self.before else 'Wrong'} in at least one wording: {counted(len(rows), 'fact')}"
        return f"{title}\n{table(('Subject', 'Object', 'Prompt', 'Answer', 'Fault'), rows)}"


@dataclass(frozen=True)
class Changes:
    """How an adapter's facts changed.

    Attributes:
        earlier: How many stayed. They come first among the result's facts.
        earlier_correct: How many of those are right in every wording asked.
        added: How many are new, replacements included.
        replaced: The rows that gave way to another object.
        withdrawn: The rows that were taken out.
    """

    earlier: int
    earlier_correct: int
    added: int
    replaced: list[dict[str, Any]]
    withdrawn: list[dict[str, Any]]

    @classmethod
    def of(cls, revision: Revision, results: list[FactResult]) -> "Changes":
        earlier = len(revision.facts) - len(revision.added)
        gone = ([fact.to_dict() for fact in facts] for facts in (revision.replaced, revision.withdrawn))
        return cls(earlier, sum(fact.correct for fact in results[:earlier]), len(revision.added), *gone)

    def __str__(self) -> str:
        return (
            f"Added {self.added:,}, replaced {len(self.replaced):,}, withdrew {len(self.withdrawn):,}. "
            f"Checked {counted(self.earlier, 'earlier fact')} again: {self.earlier_correct:,} right in every wording."
        )


@dataclass(frozen=True, repr=False)
class Calibration(Evaluation):
    """A calibrated model and its verification.

    Attributes:
        model: An ordinary PeftModel, loaded back from the saved adapter. None after `load`.
        tokenizer: Its tokenizer.
        changes: What became of an earlier adapter's facts, if it listed any.
        warnings: On large side effects, earlier facts lost or unchecked, and facts that could not be kept. They are
            also logged.
        tests: The outcome of the user's own, if any were given.
        ways: How the other ways of asking fared.
        cases: The run's own checks, for `save_tests`. Empty after `load`.
    """

    model: Any = field(repr=False)
    tokenizer: Any = field(repr=False)
    changes: Changes | None = None
    warnings: list[str] = field(default_factory=list)
    tests: TestRun | None = None
    cases: list[Case] = field(default_factory=list, repr=False)
    ways: list[WayOfAsking] = field(default_factory=list)

    def save_tests(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the run's own checks as cases for `test`, in JSON Lines or CSV as the path's ending says."""
        check_written(path)
        if not self.cases:
            raise CaliNetError("A stored result does not hold its checks. Save them from what `calibrate` returns.")
        write_text(path, cases_as_text(self.cases, path), overwrite)

    def _checks(self, taught: Sequence[str] = ()) -> Checks:
        """An older result has no `removed`, and shows a withdrawn answer only among its side effects."""
        gone = [row["object"] for row in self.changes.withdrawn] if self.changes and not self.removed else []
        checks = super()._checks([*taught, *gone])
        return replace(checks, ways=self.ways, tests=self.tests, warnings=[*self.warnings, *checks.warnings])

    def _headline(self) -> str:
        calibrated = sum(bool(fact.calibrated) for fact in self.facts)
        counts: Counter[str] = Counter()
        for group in self.settings.get("slots", ()):
            counts[group["kind"]] += group["count"]
        slots = " and ".join(counted(count, f"{kind} slot") for kind, count in counts.items()) or "no slots"
        if len(counts) > 2:  # fact slots come with several kinds that serve them
            slots = counted(counts.total(), "slot")
        if "slots" not in self.settings:  # the report of a version 1 adapter
            slots = counted(self.settings["num_slots"], "slot")
        headline = f"{super()._headline()}, {calibrated:,} calibrated, with {slots}"
        return f"{headline}\n{self.changes}" if self.changes else headline

    def _figures(self, wordings: str = "unseen") -> list[tuple[str, ...]]:
        ways = [
            (f"Right when asked: {w.way} ({counted(w.count, 'prompt')})", "-", percent(w.right / w.count))
            for w in self.ways
        ]
        return [*super()._figures(wordings), *ways]

    def _report(self) -> Report:
        report = super()._report()
        if self.changes is None:
            return report
        gone = {"Replaced": self.changes.replaced, "Withdrawn": self.changes.withdrawn}
        notes = [str(self.changes), *report.notes]
        return replace(report, notes=notes, gone=[(how, row) for how, rows in gone.items() for row in rows])


@dataclass(frozen=True)
class Reply(Result):
    """A model's answer, and its answer without the adapter (`base_answer`) when it has one."""

    prompt: str
    answer: str
    base_answer: str | None

    def __str__(self) -> str:
        if self.base_answer is None:
            return printable_lines(self.answer)
        answers = {"With the adapter:    ": self.answer, "Without the adapter: ": self.base_answer}
        return "\n".join(printable_lines(answer or spoken(answer), label) for label, answer in answers.items())

    def _repr_html_(self) -> str:
        return render("reply.html", notebook=True, reply=self)


def _share(flags: Sequence[bool]) -> float | None:
    return sum(flags) / len(flags) if flags else None
