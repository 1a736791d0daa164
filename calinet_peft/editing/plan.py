"""What a run teaches beyond its table's rows: other names, other ways of asking, and where to abstain."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from calinet_peft.editing.config import EditingConfig
from calinet_peft.editing.familiarity import rare_words, unknown_names
from calinet_peft.editing.recipe import SelectedFacts
from calinet_peft.editing.requests import Edit, derived_edits, edits_of
from calinet_peft.facts.derivation import OTHER_NAMES, Check, Derived, derive, named_objects
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.revision import other_names
from calinet_peft.facts.short_names import short_names
from calinet_peft.facts.template import SUBJECT
from calinet_peft.facts.wordings import Phrasebook, Wordings
from calinet_peft.scoring.base import Scorer


@dataclass(frozen=True)
class Plan:
    """The rows to teach, and what goes with them.

    Attributes:
        aliases: Other names, by subject.
        abstaining: The subjects about which a chat model is to answer no other question.
    """

    taught: Mapping[Fact, Wordings]
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    derived: Sequence[Derived] = ()
    abstaining: frozenset[str] = frozenset()

    @classmethod
    def of(
        cls,
        scorer: Scorer,
        book: Phrasebook,
        facts: SelectedFacts,
        config: EditingConfig,
        derives: bool,
        abstains: bool,
    ) -> "Plan":
        named = {fact: wordings for fact, wordings in facts.taught.items() if SUBJECT in str(wordings.own[0])}
        aliases, derived = other_names(list(named)), list[Derived]()
        new = unknown_names(scorer, facts.strangers, config) if scorer.chats and (derives or abstains) else set()
        if derives:
            short = short_names(named, [*facts.kept, *facts.taught])
            rare = rare_words(scorer, set(short.values()), config)
            aliases |= {s: (*aliases.get(s, ()), name) for s, name in short.items() if name in rare}
        if derives and scorer.chats:
            objects = named_objects(named) - facts.known
            derived = derive(named, book, new | unknown_names(scorer, objects, config), aliases)
        return cls(facts.taught, aliases, derived, frozenset(new if abstains else ()))

    def edits(self) -> list[Edit]:
        found = [*(rows := edits_of(self.taught)), *derived_edits(self.derived, rows)]
        return [replace(edit, aliases=self.aliases.get(edit.subject, ())) for edit in found]

    def checks(self, chats: bool) -> list[Check]:
        """Each fact is asked under one of its subject's other names, and each derived question in a new wording."""
        facts = [fact for fact in self.taught if fact.subject in self.aliases]
        checks = []
        for turn, fact in enumerate(facts):
            names, unseen = self.aliases[fact.subject], self.taught[fact].unseen
            asked = [template for template in unseen if template.question == chats] or unseen
            prompt = asked[turn % len(asked)].about(names[turn % len(names)])
            checks.append(Check(OTHER_NAMES, prompt, (fact.object,)))
        return [*checks, *(check for each in self.derived for check in each.checks)]
