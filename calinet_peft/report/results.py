"""What `assess`, `evaluate`, `calibrate` and `ask` return. Each prints as a table, and saves as JSON or a report."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from calinet_peft.errors import CaliNetError
from calinet_peft.evaluation import Metrics
from calinet_peft.evaluation.cka import FactAssessment
from calinet_peft.facts.revision import Revision
from calinet_peft.report.base import Loadable, Result
from calinet_peft.report.comparison import FactResult, SideEffect
from calinet_peft.report.files import read_result
from calinet_peft.report.html import render
from calinet_peft.report.outcomes import Row
from calinet_peft.report.page import Report
from calinet_peft.report.sheet import as_csv
from calinet_peft.report.text import (
    counted,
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
from calinet_peft.report.verdict import on_adapter, on_model
from calinet_peft.report.warnings import kind_of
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
    """A model's figures, beside its base model's (`before`) when it has an adapter."""

    model_name: str
    before: Metrics | None
    after: Metrics
    facts: list[FactResult]
    side_effects: list[SideEffect]
    settings: dict[str, Any]
    notes: list[str]

    @property
    def wrong(self) -> list[FactResult]:
        """The facts that the model gets wrong in at least one wording."""
        return [fact for fact in self.facts if not fact.correct]

    def __str__(self) -> str:
        figures = table(("", "Before", "After") if self.before else ("", "Model"), self._figures(), numbers=(1, 2))
        return paragraphs(self._headline(), figures, self._side_effects(), self._wrong(), noted(self.notes))

    def _report(self, warnings: Sequence[str] = ()) -> Report:
        rows, kept = [Row.of(fact) for fact in self.facts], len(self.settings.get("keep", ()))
        return Report(
            kind=type(self).__name__,
            model_name=self.model_name,
            verdict=on_adapter(rows, self.side_effects, kept, warnings) if self.before else on_model(rows),
            figures=self._figures(),
            rows=rows,
            settings=self.settings,
            notes=[note for note in self.notes if note not in warnings],
            compared=self.before is not None,
            side_effects=self.side_effects,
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

    def _side_effects(self) -> str:
        shares = [(kind_of(e).title, f"{e.count:,}", percent(e.unchanged)) for e in self.side_effects]
        changes = [
            (c.prompt, spoken(c.before), spoken(c.after)) for e in self.side_effects for c in e.changes[:CHANGES_SHOWN]
        ]
        return paragraphs(
            table(("Other answers", "Prompts", "Unchanged"), shares, numbers=(1, 2)) if shares else "",
            table(("Some that changed", "Before", "After"), changes) if changes else "",
        )

    def _wrong(self) -> str:
        rows = [
            (fact.subject, fact.object, answer.prompt, fact.problem or spoken(answer.after))
            for fact in self.wrong
            for answer in [a for a in (fact.first_wording, *fact.answers) if not a.correct][:1]
        ]
        if not rows:
            return "Every fact is right in every wording asked."
        title = f"{'Still wrong' if self.before else 'Wrong'} in at least one wording: {counted(len(rows), 'fact')}"
        return f"{title}\n{table(('Subject', 'Object', 'Prompt', 'Answer'), rows)}"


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
    """

    model: Any = field(repr=False)
    tokenizer: Any = field(repr=False)
    changes: Changes | None = None
    warnings: list[str] = field(default_factory=list)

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
        return super()._figures(wordings)

    def _report(self, warnings: Sequence[str] = ()) -> Report:
        report = super()._report([*self.warnings, *warnings])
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
