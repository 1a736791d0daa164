"""The counts that decide a verdict. They hold no fact, so a model card can show them."""

from dataclasses import dataclass

from calinet_peft.errors import counted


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
    """

    facts: int
    holding: int
    still_said: int = 0
    leaks: int = 0
    losses: int = 0
    over_limit: int = 0
    failed_tests: int = 0
    nearby_losses: int = 0

    @property
    def passed(self) -> bool:
        return self.holding == self.facts and not self._harms()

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
            "side effects are large": self.over_limit,
            f"{self.failed_tests:,} of your tests failed": self.failed_tests,
        }
        return [text for text, count in harms.items() if count]


def _are(count: int, noun: str) -> str:
    return f"{counted(count, noun)} {'is' if count == 1 else 'are'}"
