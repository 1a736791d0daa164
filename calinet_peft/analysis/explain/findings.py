"""What an explanation holds."""

from dataclasses import dataclass

CLASSES = ("person", "place", "organisation", "date", "other")
# These kinds of slot write or erase a code. That stands for no word, so they have no top tokens.
CODE_KINDS = ("key", "cancel", "steering", "relay", "eraser")


@dataclass(frozen=True)
class Token:
    """An entry of the vocabulary, with its probability, or with what that gained."""

    id: int
    text: str
    probability: float


@dataclass(frozen=True)
class Firing:
    """Where in a fact's prompt a value is added most strongly.

    Attributes:
        token: The token that the model is `writing` there, or else the one that it reads.
        strength: The length of what is added, over that of the layer's input. Negative if the value is subtracted.
    """

    subject: str
    relation: str
    object: str
    prompt: str
    token: str
    writing: bool
    strength: float


@dataclass(frozen=True)
class Value:
    """The value of a slot, of a pair of slots, or of one of the model's own neurons.

    Attributes:
        kind: As the adapter's report lists it. Slots that none lists are a "pair" or else "answer" slots, and the
            model's own values are "original".
        indices: Its place among its FFN's slots or neurons. A pair has two.
        subject: Whom a pair was made for, if the adapter says.
        tokens: Its top tokens. A value of zero has none, and nor has one of `CODE_KINDS`.
        fired_by: How many of the facts fire it.
        firings: The strongest of those.
        effect: The tokens that it makes likelier in the strongest one's answer. Not measured in the last FFN.
        in_prompt: Its strength in the prompt that was traced, if that fires it.
        meaning: Its model-labelled class, if it was labelled.
    """

    kind: str
    stack: str
    layer: int
    indices: list[int]
    subject: str | None
    tokens: list[str]
    fired_by: int
    firings: list[Firing]
    effect: list[Token] | None
    in_prompt: float | None
    meaning: str | None


@dataclass(frozen=True)
class Meanings:
    """Of `count` values of one `kind`, which may also be "random" directions, the share in each class."""

    kind: str
    stack: str
    count: int
    shares: dict[str, float]


@dataclass(frozen=True)
class Layer:
    """The top tokens after one layer, without the adapter (None if there is no adapter) and with it."""

    layer: int
    before: list[Token] | None
    after: list[Token]


@dataclass(frozen=True)
class Trace:
    """How the first token of a prompt's answer forms, in the stack that writes it."""

    prompt: str
    answer: str
    base_answer: str | None
    layers: list[Layer]
