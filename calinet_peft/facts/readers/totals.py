"""The rows in which a wide table adds up its other rows."""

import logging
import re
from collections.abc import Callable, Sequence

from calinet_peft.errors import listed_places
from calinet_peft.facts.readers.columns import column_key
from calinet_peft.facts.readers.placeholders import is_placeholder
from calinet_peft.facts.readers.rows import Row
from calinet_peft.facts.readers.values import KEEP_AS_TYPED, is_verbatim

logger = logging.getLogger(__name__)

_TOTAL = re.compile(r"(?:grand|sub)?totals?|sum|average")
_FIGURE = re.compile(r"[-+(]?[$€£¥]? ?\d[\d,.' ]*[%$€£)]?")
_YEAR = re.compile(r"1[5-9]\d\d|20[0-4]\d")


def without_totals(rows: Sequence[Row], subject_of: Callable[[Row], object]) -> list[Row]:
    """Leave out each row that is called Total and holds only figures. A firm of that name has words or a year too."""
    kept, skipped = [], []
    for row in rows:
        subject = subject_of(row)
        if isinstance(subject, str) and _TOTAL.fullmatch(column_key(subject)) and _holds_sums(row, subject):
            skipped.append(row.place)
        else:
            kept.append(row)
    if skipped:
        logger.warning("Skipped the totals (%s). %s", listed_places(skipped), KEEP_AS_TYPED)
    return kept


def _holds_sums(row: Row, subject: str) -> bool:
    texts = (str(cell).strip() for cell in row.cells if cell is not None and cell != subject)
    figures = [text for text in texts if text and not is_placeholder(text)]
    return not is_verbatim(row) and all(map(_FIGURE.fullmatch, figures)) and not all(map(_YEAR.fullmatch, figures))
