"""What `test` returns: for the terminal, as a page, and as JUnit XML."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

from calinet_peft.errors import counted
from calinet_peft.evaluation.suite import CaseResult
from calinet_peft.report.base import Loadable
from calinet_peft.report.html import render
from calinet_peft.report.text import noted, paragraphs, printable, spoken
from calinet_peft.storage import PathLike, write_bytes, write_text

NOTEBOOK_CASES = 10


@dataclass(frozen=True, repr=False)
class TestRun(Loadable):
    """The outcome of a user's own tests. `cases` keeps the input's order."""

    __test__ = False  # or pytest would collect it wherever it is imported

    model_name: str
    passed: bool
    cases: list[CaseResult]
    settings: dict[str, Any]
    notes: list[str]

    @property
    def failures(self) -> list[CaseResult]:
        """The cases that failed."""
        return [case for case in self.cases if not case.passed]

    @property
    def headline(self) -> str:
        return f"{len(self.failures) or len(self.cases):,} of {counted(len(self.cases), 'test')} " + (
            "passed." if self.passed else "failed."
        )

    def save_html(
        self, path: PathLike, overwrite: bool = False, *, command: str | None = None, reading: Sequence[str] = ()
    ) -> None:
        """Write one page that loads nothing. It quotes the `command`, and the warnings from `reading` the table."""
        write_text(path, render("tests.html", run=self, most=None, command=command, reading=reading), overwrite)

    def save_junit(self, path: PathLike, overwrite: bool = False) -> None:
        """Write JUnit XML, which CI services show."""
        counts = {"tests": str(len(self.cases)), "failures": str(len(self.failures)), "errors": "0"}
        root = ElementTree.Element("testsuites", counts)
        suite = ElementTree.SubElement(root, "testsuite", counts, name="calinet")
        for case in self.cases:
            name = f"{printable(case.name or case.prompt)} ({printable(case.origin)})"
            element = ElementTree.SubElement(suite, "testcase", classname="calinet", name=name)
            if not case.passed:
                failure = ElementTree.SubElement(element, "failure", message=printable(" ".join(case.failures)))
                failure.text = _transcript(case)
        ElementTree.indent(root)
        write_bytes(path, ElementTree.tostring(root, "utf-8", xml_declaration=True) + b"\n", overwrite)

    def __bool__(self) -> bool:
        """So that `assert test(...)` can fail."""
        return self.passed

    def __str__(self) -> str:
        failed = (
            f"Failed: {printable(', '.join(filter(None, (case.name, case.origin))))}\n{_transcript(case)}\n"
            + "\n".join(f"  {printable(failure)}" for failure in case.failures)
            for case in self.failures
        )
        return paragraphs(self.headline, *failed, noted(self.notes))

    def __repr__(self) -> str:
        return f"<TestRun of {printable(self.model_name)}: {self.headline}>"

    def _repr_html_(self) -> str:
        return render("tests.html", notebook=True, run=self, most=NOTEBOOK_CASES, command=None, reading=())


def _transcript(case: CaseResult) -> str:
    lines = [(message["role"].capitalize(), message["content"]) for message in case.earlier]
    lines += [("Prompt", case.prompt), ("Reply", case.reply)]
    lines += [("Base model", case.base_reply)] if case.base_reply is not None else []
    return "\n".join(f"  {label + ':':<12}{spoken(text)}" for label, text in lines)
