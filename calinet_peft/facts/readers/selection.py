"""Which part of a source to read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from calinet_peft.errors import CaliNetError

Columns: TypeAlias = str | Sequence[str] | Mapping[str, str]
"""Names, each of which may end in "=relation", or a mapping from names to relations."""


@dataclass(frozen=True)
class Selection:
    """The options of `read_facts`."""

    subject: str | None = None
    columns: Columns | None = None
    sheet: str | None = None
    split: str | None = None

    def __post_init__(self) -> None:
        if self.columns is not None and (not isinstance(self.columns, Sequence | Mapping) or not self.columns):
            raise CaliNetError(f"`columns` is {self.columns!r}. Give a list of column names, or leave it out.")
        single = {"subject": self.subject, "sheet": self.sheet, "split": self.split}
        given = [*((name, value) for name, value in single.items() if value is not None)]
        for name, value in given + [("columns", column) for column in self.named_columns]:
            if not isinstance(value, str) or not value.strip():
                raise CaliNetError(f"`{name}` has {value!r}, which is not a name. Give the name as text.")

    @property
    def named_columns(self) -> list[str]:
        return [self.columns] if isinstance(self.columns, str) else list(self.columns or ())

    @property
    def names_columns(self) -> bool:
        """Whether the user says what the columns mean, so that their names need not."""
        return self.subject is not None or self.columns is not None

    def refuse(self, option: str, name: str) -> None:
        """Fail if an option was given that means nothing for this source."""
        if getattr(self, option) is not None:
            raise CaliNetError(f"{name} has no {option}s. Leave out --{option}.")
