"""How much work a run spends on leaving other answers alone."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    """What `quick` changes.

    Attributes:
        readings: The share of its sentences and near misses that a subject's key is fitted on.
        care: The share of its anchors that a subject's value takes.
        anchors: The share of their anchors that answer slots take.
        large_table: The subjects past which values get head starts, and take no term that they do not need.
        pioneers: The subjects of such a table that train from nothing.
    """

    readings: float
    care: float
    anchors: float
    large_table: int
    pioneers: int


CAREFUL = Effort(readings=1.0, care=1.0, anchors=1.0, large_table=300, pioneers=128)
QUICK = Effort(readings=0.5, care=0.3, anchors=0.25, large_table=0, pioneers=32)
