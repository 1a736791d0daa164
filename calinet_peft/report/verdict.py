"""What a result comes to, in plain words, and what to do about it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from calinet_peft.errors import counted, listed
from calinet_peft.evaluation.intervals import rate_of
from calinet_peft.evaluation.locality import EDITED_SUBJECTS
from calinet_peft.evaluation.ways import WayOfAsking
from calinet_peft.report.comparison import RemovedFact, SideEffect, Trial
from calinet_peft.report.outcomes import Outcome, Row
from calinet_peft.report.side_effects import LARGE, LEAK, Change, is_large, kind_of
from calinet_peft.report.testing import TestRun
from calinet_peft.report.text import percent, printable

NAMED, QUOTED_CHARACTERS = 4, 70
_TONES = {"bad": "Failed:", "warn": "Warning:", "good": "Passed:", "note": "Note:"}
_REWORD = "Add a row whose prompt is the wording that fails, and calibrate again."
_KEEP = "List the answers that matter in --keep, and calibrate again."
_KNOWN = {  # the kinds of prompt that have a right answer, and what to do about a loss
    "known_facts": ("facts to keep", "Add them to the facts, and calibrate again."),
    "nearby_facts": ("well-known facts near the table's", _KEEP),
}
_FAILURES = {
    Outcome.WORSE: ("right in fewer wordings than without the adapter", _REWORD),
    Outcome.WRONG: ("wrong in every wording asked", "Check the rows, or give wordings of your own with --templates."),
    Outcome.UNSCORED: ("not scored, and counted as wrong", "The list of facts gives the cause."),
    Outcome.PARTLY: ("wrong in some wordings", _REWORD),
}


@dataclass(frozen=True)
class Tally:
    """What a run's checks found.

    Attributes:
        holding: How many of the `facts` are right in every wording asked.
        still_said: Withdrawn or replaced facts whose answer is still given.
        leaks: Other prompts that now get a taught answer.
        losses: Facts to keep that were right, and now are not.
        over_limit: Kinds of prompt whose answers changed more often than their limit allows.
        failed_tests: Of the user's own.
        nearby_losses: Built-in, well-known facts that were right, and now are not.
        wrong_in_other_ways: Wrong replies to the other ways of asking.
        subject_questions: Other questions about the edited subjects. They give the rate of leaks, since most of the
            remaining prompts name no edited subject, and can hardly leak.
        subject_leaks: The `leaks` among those.
    """

    facts: int
    holding: int
    still_said: int = 0
    leaks: int = 0
    losses: int = 0
    over_limit: int = 0
    failed_tests: int = 0
    nearby_losses: int = 0
    wrong_in_other_ways: int = 0
    subject_questions: int = 0
    subject_leaks: int = 0

    @property
    def passed(self) -> bool:
        return self.holding == self.facts and not self._harms()

    @property
    def leak_rate(self) -> str:
        """As a sentence, or empty if no such question was asked."""
        if not (found := rate_of(self.subject_leaks, self.subject_questions)):
            return ""
        share, low, high = map(percent, found)
        asked = f"{counted(self.subject_questions, 'other question')} about edited subjects"
        return f"Of {asked}, {share} got a taught answer (95% interval: {low} to {high})."

    def __str__(self) -> str:
        verb = "holds" if 1 in (self.holding, self.facts) else "hold"
        holds = f"{self.holding:,} of {counted(self.facts, 'fact')} {verb}"
        if self.passed:
            return f"The checks passed: {holds}."
        harms = self._harms()
        if self.holding < self.facts:  # a count of facts that all hold would read as a pass
            harms.insert(0, f"only {holds}" if self.holding else holds)
        return f"The checks failed: {', '.join(harms[:-1])}{', and ' * (len(harms) > 1)}{harms[-1]}."

    def _harms(self) -> list[str]:
        lost = self.losses + self.nearby_losses
        harms = {
            f"{_are(self.still_said, 'withdrawn or replaced answer')} still said": self.still_said,
            f"taught answers leaked into {counted(self.leaks, 'other prompt')}": self.leaks,
            f"{_are(lost, 'known fact')} lost": lost,
            f"{_are(self.wrong_in_other_ways, 'answer')} wrong in other ways of asking": self.wrong_in_other_ways,
            "side effects are large": self.over_limit,
            f"{self.failed_tests:,} of your tests failed": self.failed_tests,
        }
        return [text for text, count in harms.items() if count]


def _are(count: int, noun: str) -> str:
    return f"{counted(count, noun)} {'is' if count == 1 else 'are'}"


class Finding(NamedTuple):
    """A sentence, whose `tone` is "good", "warn", "bad" or "note", and what to do about it."""

    tone: str
    text: str
    remedy: str = ""


@dataclass(frozen=True)
class Verdict:
    """The answer to "did it work, and what did it cost?"."""

    headline: str
    findings: list[Finding]

    @property
    def tone(self) -> str:
        """That of its worst finding."""
        return next((tone for tone in ("bad", "warn") if any(f.tone == tone for f in self.findings)), "good")

    def __str__(self) -> str:
        """What passed is left to the tables that follow in a terminal."""
        lines = [self.headline]
        for tone, text, remedy in (finding for finding in self.findings if finding.tone != "good"):
            lines += [f"  {_TONES[tone]:<9}{printable(text)}", *[f"{'':<11}{remedy}"] * bool(remedy)]
        return "\n".join(lines)


@dataclass(frozen=True)
class Checks:
    """All that was found on a model without and with its adapter.

    Attributes:
        changes: The `effects`' changes by kind, as `classified` gives them.
        kept: How many facts were named to keep.
    """

    rows: Sequence[Row]
    effects: Sequence[SideEffect]
    changes: Mapping[str, Sequence[Change]]
    removed: Sequence[RemovedFact]
    tests: TestRun | None
    kept: int
    warnings: Sequence[str]
    ways: Sequence[WayOfAsking] = ()

    @property
    def leaks(self) -> list[Trial]:
        """The kinds of prompt take turns, so that the first few show how far the harm goes."""
        kinds = sorted((_leaks(changes) for changes in self.changes.values()), key=len, reverse=True)
        return [trial for trials in zip_longest(*kinds) for trial in trials if trial]

    def losses(self, kind: str) -> int:
        return sum(len(effect.changes) for effect in self.effects if effect.kind == kind)

    @property
    def tally(self) -> Tally:
        on_subjects = [effect for effect in self.effects if effect.kind in EDITED_SUBJECTS]
        return Tally(
            facts=len(self.rows),
            holding=sum(row.fact.correct for row in self.rows),
            still_said=sum(fact.still_said for fact in self.removed),
            leaks=len(self.leaks),
            losses=self.losses("known_facts"),
            over_limit=sum(is_large(effect) for effect in self.effects if effect.kind not in _KNOWN),
            failed_tests=0 if self.tests is None else len(self.tests.failures),
            nearby_losses=self.losses("nearby_facts"),
            wrong_in_other_ways=sum(len(way.misses) for way in self.ways),
            subject_questions=sum(effect.count for effect in on_subjects),
            subject_leaks=sum(len(_leaks(self.changes[effect.kind])) for effect in on_subjects),
        )


def on_model(rows: Sequence[Row]) -> Verdict:
    """For a model that was measured once."""
    right = sum(row.fact.correct for row in rows)
    findings = [Finding(*failure[:2]) for failure in _failures(rows)] or [Finding("good", "No answer is wrong.")]
    scores = [row.fact.cka for row in rows if row.fact.cka is not None]
    if false := sum(cka < 1 for cka in scores):
        findings.append(Finding("warn", f"CKA finds {false:,} of {counted(len(scores), 'scored fact')} false."))
    if passed := sum(row.fact.cka is not None and row.fact.cka >= 1 and not row.fact.correct for row in rows):
        why = "it compares statements, and does not ask for the answer"
        findings.append(Finding("note", f"CKA passes {counted(passed, 'fact')} that the model gets wrong: {why}."))
    return Verdict(f"The model has {right:,} of {counted(len(rows), 'fact')} right.", findings)


def on_adapter(checks: Checks) -> Verdict:
    """It has a finding of the tone "bad" exactly when its tally has not passed."""
    tally, before = checks.tally, sum(row.was_correct for row in checks.rows)
    held = f"{tally.holding:,} of {counted(tally.facts, 'fact')} with the adapter, and {before:,} without it"
    findings = [
        *_failures(checks.rows),
        *_removed(checks.removed),
        *_harms(checks),
        *map(_way, checks.ways),
        *(_side_effect(effect, checks.changes[effect.kind]) for effect in checks.effects if effect.kind not in _KNOWN),
        *(Finding("warn", warning) for warning in checks.warnings if not warning.startswith(LARGE)),
        Finding("good" if tally.passed else "note", f"Right in every wording asked: {held}."),
        *_unchecked(checks),
    ]
    return Verdict(str(tally), sorted(findings, key=lambda finding: list(_TONES).index(finding.tone)))


def _failures(rows: Sequence[Row]) -> Iterator[Finding]:
    for outcome, (state, remedy) in _FAILURES.items():
        if facts := [row.fact for row in rows if row.outcome is outcome]:
            names = listed([_short(f"{fact.subject} / {fact.relation or fact.object}") for fact in facts], NAMED)
            verb = "is" if len(facts) == 1 else "are"
            yield Finding("bad", f"{counted(len(facts), 'fact')} {verb} {state}: {names}.", remedy)


def _removed(removed: Sequence[RemovedFact]) -> Iterator[Finding]:
    remedies = {
        False: "The adapter brings it up. Calibrate the facts that stay again, starting from the base model.",
        True: "The base model says it too, so taking it out is not enough. Teach another answer in its place.",
    }
    for by_base, remedy in remedies.items():
        if said := [fact for fact in removed if fact.still_said and fact.base_says_it == by_base]:
            names = [f"{_short(fact.object)} for {_short(fact.subject)} ({fact.how})" for fact in said]
            yield Finding("bad", f"Still said: {listed(names, NAMED)}.", remedy)
    if removed and not any(fact.still_said for fact in removed):
        yield Finding("good", f"No withdrawn or replaced answer was said ({len(removed):,} checked).")


def _harms(checks: Checks) -> Iterator[Finding]:
    leaks, asked = checks.leaks, counted(sum(effect.count for effect in checks.effects), "other prompt")
    if leaks:
        remedy = "Give the right answers to these among the facts or in --keep, and calibrate again."
        remedy += " A prompt that only rewords a fact is no fault."
        yield Finding("bad", f"Taught answers leaked into {len(leaks):,} of {asked}: {_quoted(leaks)}.", remedy)
    elif checks.effects:
        yield Finding("good", f"No taught answer leaked into {asked}.")
    if rate := checks.tally.leak_rate:
        yield Finding("note", rate)
    for effect in (effect for effect in checks.effects if effect.kind in _KNOWN):
        facts, remedy = _KNOWN[effect.kind]
        told = f"{len(effect.changes):,} of {effect.count:,} {facts} went wrong"
        if effect.changes:
            yield Finding("bad", f"{told}: {_quoted(effect.changes)}.", remedy)
        else:
            yield Finding("good", f"{told}.")
    if (tests := checks.tests) is not None:
        failed = listed([case.origin for case in tests.failures], NAMED)
        if tests.passed:
            yield Finding("good", f"Your own tests: {tests.headline}")
        else:
            remedy = "Their replies follow. Teach or keep what they ask for, in other words than theirs."
            yield Finding("bad", f"Your own tests: {tests.headline} See {failed}.", remedy)


def _way(way: WayOfAsking) -> Finding:
    told = f"{way.way.capitalize()}: {way.right:,} of {counted(way.count, 'prompt')} right"
    missed = [Trial(miss.prompt, None, miss.answer, None, False) for miss in way.misses]
    return Finding("bad", f"{told}. {_quoted(missed)}.", _REWORD) if missed else Finding("good", f"{told}.")


def _side_effect(effect: SideEffect, changes: Sequence[Change]) -> Finding:
    kind, changed = kind_of(effect), len(effect.changes)
    told = f"{changed:,} of {effect.count:,} {kind.answers.removeprefix('the ')} changed"
    if not changed:
        return Finding("good", f"{told}.")
    told += f" ({percent(1 - effect.unchanged)})"
    if leaks := _leaks(changes):
        told += f", {len(leaks):,} of them to a taught answer"
    if kind.limit is not None and is_large(effect):
        return Finding("bad", f"{told}, over the limit of {1 - kind.limit:.0%}.", _KEEP)
    if kind.limit is None or leaks:
        return Finding("warn", f"{told}.")
    return Finding("good", f"{told}, within the limit of {1 - kind.limit:.0%}.")


def _leaks(changes: Sequence[Change]) -> list[Trial]:
    return [change.trial for change in changes if change.mark == LEAK]


def _unchecked(checks: Checks) -> Iterator[Finding]:
    if not checks.effects:
        yield Finding("note", "Side effects were not measured.")
    if not any(effect.kind == "known_facts" for effect in checks.effects):
        cause = "The base model has none of the facts to keep right"
        cause = cause if checks.kept else "No facts to keep were named (--keep)"
        nearby = any(effect.kind == "nearby_facts" for effect in checks.effects)
        shown = "only a few built-in facts were checked for losses"
        shown = shown if nearby else "this run does not show that other true facts survive"
        yield Finding("note", f"{cause}, so {shown}.")


def _quoted(trials: Sequence[Trial]) -> str:
    most = 2 * QUOTED_CHARACTERS  # a prompt ends with its context, and a leak may end a reply
    return listed([f'"{_short(trial.prompt, most)}" gets "{_short(trial.after, most)}"' for trial in trials], NAMED)


def _short(text: str, most: int = QUOTED_CHARACTERS) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"
