"""Read the tables that one run is given: its facts, its templates and the facts to keep."""

import os
from dataclasses import dataclass
from typing import Any

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.meanings import rows_to_store
from calinet_peft.facts.readers.reading import FactSource, read_facts
from calinet_peft.facts.readers.template_files import TemplateSource, read_templates
from calinet_peft.facts.relation import Relation
from calinet_peft.facts.review import folded
from calinet_peft.facts.revision import other_names


@dataclass(frozen=True)
class Inputs:
    """The user's tables. They are read before any model is, so that a mistake in one shows at once."""

    facts: list[Fact]
    templates: dict[str, Relation]
    keep: list[Fact]

    @classmethod
    def read(
        cls,
        facts: FactSource | None,
        templates: TemplateSource | None,
        keep: FactSource | None = None,
        needed: bool = True,
    ) -> "Inputs":
        """`facts` may be None only when they are not `needed`."""
        if facts is None and needed:
            raise CaliNetError("No facts were given. Give a table of them, or one to withdraw from an adapter.")
        given = {} if templates is None else read_templates(templates)
        taught, kept = ([] if source is None else _facts_of(source, given) for source in (facts, keep))
        other_names(taught, kept)  # refuses a name that is ambiguous
        return cls(taught, given, kept)

    def tables(self) -> dict[str, Any]:
        """The tables beside the facts, as plain data."""
        return {
            "templates": [relation.to_dict() for relation in rows_to_store(self.templates, self.facts, self.keep)],
            "keep": [fact.to_dict() for fact in self.keep],
        }


def _facts_of(source: FactSource, templates: dict[str, Relation]) -> list[Fact]:
    """A file's duplicates are folded. Rows given in Python each keep their result, so that the two can be zipped."""
    facts = read_facts(source, templates=templates)
    return folded(facts) if isinstance(source, str | os.PathLike) else facts
