"""What `assess`, `evaluate`, `calibrate` and `ask` return. Each prints as a table and saves as JSON."""

from collections import Counter
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from typing import Any

from calinet_peft.assessment import FactAssessment
from calinet_peft.evaluation import Metrics
from calinet_peft.facts.revision import Revision
from calinet_peft.report.comparison import FactResult, SideEffect
from calinet_peft.report.text import counted, number, paragraphs, percent, printable, table
from calinet_peft.storage import PathLike, write_json

CHANGES_SHOWN = 2
_SIDE_EFFECTS = {
    "other_subjects": "Other subjects",
    "unrelated_questions": "These subjects, unrelated questions",
    "related_questions": "These subjects, related questions",
    "ordinary_text": "Ordinary text",
    "known_facts": "Known facts",
    "withdrawn_facts": "Withdrawn facts, against the base model",
}


class _Result:
    def to_dict(self) -> dict[str, Any]:
        """The result as plain data."""
        return {f.name: _plain(getattr(self, f.name)) for f in fields(self) if f.repr}  # type: ignore[arg-type]

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the result as JSON."""
        write_json(path, self.to_dict(), overwrite)


@dataclass(frozen=True)
class Assessment(_Result):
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
                number(a.cka),
                by_cka,
                str(a.rank or "-"),
                by_rank,
                a.answer,
            )

        scored = [a for a in self.facts if a.problem is None]
        header = ("Subject", "Relation", "Object", "CKA", "By CKA", "Rank", "By rank", "Model's answer")
        return paragraphs(
            table(header, map(row, self.facts), numbers=(3, 5)),
            f"False rate: {percent(self.false_rate)} of {counted(len(scored), 'fact')} by CKA, "
            f"{percent(sum(a.rank != 1 for a in scored) / len(scored))} by rank. "
            f"The model says {sum(a.correct for a in scored):,} of them itself.",
            _notes([f"{a.subject} was not scored. {a.problem}" for a in self.facts if a.problem] + self.notes),
        )


@dataclass(frozen=True)
class Evaluation(_Result):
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
        return paragraphs(self._headline(), self._figures(), self._side_effects(), self._wrong(), _notes(self.notes))

    def _headline(self) -> str:
        return f"{printable(self.model_name)}: {counted(len(self.facts), 'fact')}"

    def _figures(self, wordings: str = "test") -> str:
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
        columns = {"Before": self.before, "After": self.after} if self.before else {"Model": self.after}
        rows = [
            (label, *((number if "perplexity" in name else percent)(getattr(m, name)) for m in columns.values()))
            for name, label in labels.items()
            if getattr(self.after, name) is not None
        ]
        return table(("", *columns), rows, numbers=(1, 2))

    def _side_effects(self) -> str:
        shares = [(_SIDE_EFFECTS[e.kind], f"{e.count:,}", percent(e.unchanged)) for e in self.side_effects]
        changes = [(c.prompt, c.before or "", c.after) for e in self.side_effects for c in e.changes[:CHANGES_SHOWN]]
        return paragraphs(
            table(("Other answers", "Prompts", "Unchanged"), shares, numbers=(1, 2)) if shares else "",
            table(("Some that changed", "Before", "After"), changes) if changes else "",
        )

    def _wrong(self) -> str:
        rows = [
            (fact.subject, fact.object, answer.prompt, fact.problem or answer.after)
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
    replaced: list[dict[str, str]]
    withdrawn: list[dict[str, str]]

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


@dataclass(frozen=True)
class Calibration(Evaluation):
    """A calibrated model and its verification.

    Attributes:
        model: An ordinary PeftModel, loaded back from the saved adapter.
        tokenizer: Its tokenizer.
        changes: What became of an earlier adapter's facts, if it listed any.
        warnings: Where side effects are large, or earlier facts went unchecked. They are also logged.
    """

    model: Any = field(repr=False)
    tokenizer: Any = field(repr=False)
    changes: Changes | None = None
    warnings: list[str] = field(default_factory=list)

    def _headline(self) -> str:
        calibrated = sum(bool(fact.calibrated) for fact in self.facts)
        counts: Counter[str] = Counter()
        for group in self.settings["slots"]:
            counts[group["kind"]] += group["count"]
        slots = " and ".join(counted(count, f"{kind} slot") for kind, count in counts.items()) or "no slots"
        headline = f"{super()._headline()}, {calibrated:,} calibrated, with {slots}"
        return f"{headline}\n{self.changes}" if self.changes else headline

    def _figures(self, wordings: str = "unseen") -> str:
        return super()._figures(wordings)


@dataclass(frozen=True)
class Reply(_Result):
    """A model's answer, and its answer without the adapter (`base_answer`) when it has one."""

    prompt: str
    answer: str
    base_answer: str | None

    def __str__(self) -> str:
        if self.base_answer is None:
            return printable(self.answer)
        return f"With the adapter:    {printable(self.answer)}\nWithout the adapter: {printable(self.base_answer)}"


def _notes(notes: list[str]) -> str:
    return "\n".join(f"Note: {printable(note)}" for note in notes)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else value
