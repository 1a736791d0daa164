"""Say when an adapter's side effects are large."""

from collections.abc import Sequence

from calinet_peft.report.comparison import SideEffect
from calinet_peft.report.text import percent

# The least share unchanged that passes without a warning. Most prompts count a changed guess too, and related
# questions have no limit, since some of them mean the fact itself.
_LIMITS = {
    "other_subjects": (0.9, "answers about other subjects"),
    "unrelated_questions": (0.6, "answers to unrelated questions about the edited subjects"),
    "ordinary_text": (0.9, "words predicted in ordinary text"),
    "known_facts": (0.98, "the facts to keep"),
}


def warnings_on(side_effects: Sequence[SideEffect]) -> list[str]:
    """One warning for each kind of prompt that changed too often."""
    return [
        f"Side effects are large: {percent(1 - effect.unchanged)} of {_LIMITS[effect.kind][1]} changed "
        f"({len(effect.changes):,} of {effect.count:,}). The result lists them."
        + ("" if effect.kind == "known_facts" else " Name those that matter with --keep.")
        for effect in side_effects
        if effect.kind in _LIMITS and effect.unchanged < _LIMITS[effect.kind][0]
    ]
