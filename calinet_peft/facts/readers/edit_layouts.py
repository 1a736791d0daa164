"""What each published knowledge-editing set calls the parts of an edit."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.readers.columns import has_column
from calinet_peft.facts.readers.rows import Row

REWRITE = "requested_rewrite"  # ROME's layout of CounterFact keeps the edit under this key, and MQuAKE a list of them


class Layout(NamedTuple):
    subject: str
    prompt: str
    new: str
    old: str


ROME = Layout("subject", "prompt", "target_new", "target_true")
FLAT = Layout("subject", "prompt", "target_new", "ground_truth")  # KnowEdit, and the flat layout of CounterFact
ZSRE = Layout("subject", "src", "alt", "answers")
WIKIBIO = Layout("concept", "text", "labels", "ground_truth")


@lru_cache(maxsize=256)
def layout_of(names: tuple[str, ...]) -> Layout | None:
    """The layout that has these keys. A row with an object column is an ordinary one."""
    if has_column(names, "object"):
        return None
    if REWRITE in names:
        return ROME
    return next((layout for layout in (FLAT, ZSRE, WIKIBIO) if set(layout[:3]) <= set(names)), None)


def refuse_ripple_edits(row: Row) -> None:
    edit = row.cells[row.names.index("edit")] if "edit" in row.names else None
    if isinstance(edit, Mapping) and "subject_id" in edit:
        raise CaliNetError(
            "This is the layout of RippleEdits, which gives the subject and the new target only as Wikidata ids. "
            "Use KnowEdit's copy of it (WikiRecent or WikiData counterfact), or give rows with their names in "
            "'subject', 'prompt' and 'target_new'."
        )
