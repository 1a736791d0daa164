"""What an explanation says, in the terminal and on the page alike."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from calinet_peft.analysis.explain.findings import CODE_KINDS, Firing, Meanings, Trace, Value
from calinet_peft.errors import counted

FIRINGS_SHOWN, FIRED_SHOWN = 2, 6
_HINT = "Later layers turn the value into the answer, so its top tokens are only a hint."
_KINDS = {  # the title and the description of each, in the order of the sections
    "fact": ("Fact slots", f"Each pair fires where its subject has been named and its relation is asked. {_HINT}"),
    "repeater": (
        "Repeater slots",
        f"Each pair fires where a fact slot has added its value, and adds one more in a higher layer. {_HINT}",
    ),
    "mask": (
        "Mask slots",
        "Each pair fires from one mask of a tagged blank onwards, and adds the difference between that mask's value "
        "and the one before. The fact slot of such an answer adds only the tag, which is random.",
    ),
    "token": ("Token slots", "Each pair writes one token of an answer that no fact slot brings about."),
    "abstain": (
        "Abstain slots",
        "Each pair makes a chat model say that it does not know, wherever its subject is named. That subject's fact "
        "slots take this value off again.",
    ),
    "key": (
        "Key slots",
        "Each pair fires at the end of its subject's name, and writes that subject's code. It holds no fact.",
    ),
    "cancel": (
        "Cancel slots",
        "Each pair withdraws its subject's code where the name goes on as another, such as “Acme Bank”. "
        "The facts' own prompts should not fire it.",
    ),
    "steering": (
        "Steering slots",
        "This pair fires at a blank wherever an edited subject has been named, and makes it attend to the question.",
    ),
    "relay": (
        "Relay slots",
        "Each pair fires where attention has brought its subject's code, and swaps that for a steady copy.",
    ),
    "eraser": (
        "Eraser slots",
        "Each pair removes a code or the steering once that has been read, so that later layers do not see it.",
    ),
    "subject": ("Subject slots", f"Each pair adds one value wherever its subject is named. {_HINT}"),
    "pair": ("Paired slots", "Each pair adds one value or nothing. No report says what it is for."),
    "answer": ("Answer slots", ""),
    "inherited": ("Inherited slots", "These came with an adapter whose facts are unknown, and were kept as they were."),
    "original": (
        "Original values",
        "A neuron whose strength is negative subtracts its value, and then works against these tokens.",
    ),
    "random": ("Random directions", ""),
}
_RANKS = {kind: rank for rank, kind in enumerate(_KINDS)}
_IN_ENCODER = "No output head reads an encoder: these tokens are the nearest input embeddings."
_RAISES = (
    "“Raises” is what the first fact's answer loses when the value is switched off: nothing, if other slots or the "
    "model itself make up for it."
)


@dataclass(frozen=True)
class Section:
    """The values of one kind in one stack. Only those `shown` get a row."""

    kind: str
    stack: str
    count: int
    silent: int
    shown: list[Value]

    @property
    def has_tokens(self) -> bool:
        return self.kind not in CODE_KINDS

    @property
    def has_effects(self) -> bool:
        return any(value.effect is not None for value in self.shown)

    @property
    def about(self) -> str:
        """How to read it, and what it cannot tell."""
        in_encoder = self.has_tokens and self.stack == "encoder"
        sentences = (_KINDS[self.kind][1], _IN_ENCODER * in_encoder, _RAISES * self.has_effects)
        return " ".join(filter(None, sentences))


def sections(values: Sequence[Value], limit: int) -> list[Section]:
    """Up to `limit` slots of a kind are shown. Values that were asked for by name are all shown."""
    groups: dict[tuple[str, str], list[Value]] = {}
    for value in sorted(values, key=lambda value: _RANKS[value.kind]):
        groups.setdefault((value.kind, value.stack), []).append(value)
    return [
        Section(
            kind=kind,
            stack=stack,
            count=len(members),
            silent=sum(not value.fired_by for value in members),
            shown=members if kind == "original" else _most_telling(members)[:limit],
        )
        for (kind, stack), members in groups.items()
    ]


def _most_telling(slots: Sequence[Value]) -> list[Value]:
    """The strongest first, but copies last: many answer slots write one token, such as the full stop."""
    seen: Counter[tuple[str | None, ...]] = Counter()

    def copies_before(value: Value) -> int:
        seen[key := (value.subject, *value.tokens[:1])] += 1
        return seen[key]

    ranked = [(not v.firings, copies_before(v), v) for v in sorted(slots, key=_strength, reverse=True)]
    return [value for *_, value in sorted(ranked, key=lambda item: item[:2])]


def _strength(value: Value) -> float:
    return abs(value.firings[0].strength) if value.firings else 0.0


def fired_by_prompt(values: Sequence[Value]) -> list[Value]:
    """Pairs first, kind by kind, since there are few, and then the strongest."""
    fired = [value for value in values if value.in_prompt is not None]
    return sorted(fired, key=lambda value: (min(_RANKS[value.kind], _RANKS["answer"]), -abs(value.in_prompt or 0)))


def headline(values: Sequence[Value], fact_count: int) -> str:
    counts = Counter(value.kind for value in values for _ in value.indices)
    parts = [counted(counts[kind], _noun(kind).lower()) for kind in _KINDS if kind in counts]
    return f"{', '.join(parts)}; {counted(fact_count, 'fact')} run" if parts else "no slots"


def _noun(kind: str) -> str:
    return _KINDS[kind][0].removesuffix("s")


def title_of(group: Section | Meanings) -> str:
    return _KINDS[group.kind][0] + (f", {group.stack}" if group.stack else "")


def name_of(value: Value) -> str:
    """Its layer and its place there, such as 5:120, or 3:0+1 for a pair."""
    return f"{value.layer}:{'+'.join(map(str, value.indices))}"


def label_of(value: Value) -> str:
    """A name that is clear outside its section."""
    kind = _noun(value.kind)
    whose = f" ({value.subject})" if value.subject else ""
    return f"{kind}{'s' * (len(value.indices) > 1)} {value.stack + ':' if value.stack else ''}{name_of(value)}{whose}"


def no_tokens(value: Value) -> str:
    """What stands in for the top tokens of a value that has none."""
    if value.kind in CODE_KINDS:
        return "a subject's code" if value.subject else "a signal for other slots"
    return "zero"


def chance(probability: float) -> str:
    return "<0.1%" if probability < 0.001 else f"{probability:.1%}"


def place_of(firing: Firing) -> str:
    return f"{'writing' if firing.writing else 'reading'} “{firing.token}”"


def first_change(trace: Trace) -> int | None:
    """The first layer whose top tokens, or their probabilities, the adapter changes."""
    return next((layer.layer for layer in trace.layers if layer.before not in (None, layer.after)), None)
