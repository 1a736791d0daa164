"""Decide, for each fact, which wordings teach it, which check it, and which contrast with it."""

import re
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.library import built_in_relations, find_relation, generic_relation
from calinet_peft.facts.meanings import meanings_of, with_meanings
from calinet_peft.facts.relation import Phrases, Relation, relation_key
from calinet_peft.facts.template import Prompt, parse_template, template_of_row

_UNRELATED = tuple(
    map(parse_template, ("[X] has nothing to do with [Y].", "[X] is nothing like [Y].", "[X] is the opposite of [Y]."))
)
_NEW_CONTEXT = "Here is one more thing worth knowing."
_ENOUGH_TO_SPARE_ONE = 4
_WHAT_IS = re.compile(
    r"(?:What|Who)(?:'s| (?P<verb>is|was|are|were)) "
    r"(?P<topic>the [\w -]+ (?:of|for|at) \[X\]|\[X\]'s [\w-]+(?: [\w-]+(?<!ed))?)\?"
)
_PLAIN_LEAD = "The answer is "


@dataclass(frozen=True)
class Wordings:
    """The templates of a fact, less those that the model cannot use.

    Attributes:
        relation: One name for the relation, however the table spells it.
        source: Where `own` come from: "library", "generic", "templates" or "prompt".
        own: Every wording from that source. CKA scores the first.
        unseen: Training never sees these, and they verify it. Where we can, they are the relation's `checks`.
        reworded: Whether `unseen` are other wordings, and not just a taught one after a new sentence.
        negatives: What CKA contrasts the first wording with.
        subjects: The kinds of thing that the relation is about, if known.
        answer: The kind of thing that its objects are, if known.
        phrases: The relation's other wordings and their parts, which only training uses.
        near_misses: Ways to ask for something close to it, but with another answer.
        lead: How a chat model's reply leads up to the object.
        added: The phrases, near misses and lead that the user gave, as text. Empty if there are none.
    """

    relation: str
    source: str
    own: tuple[Prompt, ...]
    unseen: tuple[Prompt, ...]
    reworded: bool
    negatives: tuple[Prompt, ...]
    subjects: tuple[str, ...] = ()
    answer: str = ""
    phrases: Phrases = field(default=Phrases(), compare=False)
    near_misses: Phrases = field(default=Phrases(), compare=False)
    lead: str = field(default="", compare=False)
    added: str = field(default="", compare=False)

    @property
    def taught(self) -> tuple[Prompt, ...]:
        """The wordings that training sees."""
        return tuple(template for template in self.own if template not in self.unseen)


class Phrasebook:
    """The wordings of every relation for one model: the user's where given, else built-in, else generic.

    Args:
        given: The user's relations, by `relation_key`.
        usable: Whether the model can use a template.
        tables: The facts whose objects show what their relations' names mean. The first table that has a name
            decides, and a name that is in none has its usual meaning.

    Attributes:
        meanings: How each name in the tables that the library knows was read, by `relation_key`.
        templates: `given` with those meanings stated. A book made from these reads the names alike without tables.
    """

    def __init__(
        self, given: Mapping[str, Relation], usable: Callable[[Prompt], bool], *tables: Sequence[Fact]
    ) -> None:
        self.meanings = meanings_of(given, *tables)
        self.templates = with_meanings(given, self.meanings)
        self._given = given
        built_in = [(found, r) for key, r in given.items() if (found := self.built_in(key))]
        self._given_by_library_name = {found.name: r for found, r in built_in}
        self._given_by_library_name |= {found.name: r for found, r in built_in if r.templates}
        self._many_by_library_name = {found.name: r.many for found, r in built_in if r.many != found.many}
        self._usable = usable
        self._made: dict[tuple[str, Prompt | None], Wordings] = {}

    def of(self, fact: Fact) -> Wordings:
        """The wordings of one fact."""
        prompt = template_of_row(fact.prompt, fact.subject) if fact.prompt else None
        try:
            return self._of(fact.relation, prompt)
        except CaliNetError as error:
            raise CaliNetError(f"{fact.origin or fact}: {error}") from None

    def first_prompt(self, fact: Fact) -> Prompt:
        """The fact in its first wording, which is the one that CKA scores."""
        return self.of(fact).own[0].about(fact.subject)

    def built_in(self, relation: str) -> Relation | None:
        """The built-in relation that a name was read as."""
        meaning = self.meanings.get(relation_key(relation))
        return meaning.relation if meaning else find_relation(relation)

    def name_of(self, relation: str) -> str:
        """One name for all the names that were read alike, and for no others."""
        if known := self.built_in(relation):
            return known.name
        return f"{relation_key(relation)} (not built in)" if find_relation(relation) else relation_key(relation)

    def allows_many(self, relation: str) -> bool:
        """Whether a subject may have several objects in a relation: as the user says, else as the library does."""
        if known := self.built_in(relation):
            return self._many_by_library_name.get(known.name, known.many)
        given = self.templates.get(relation_key(relation))
        return given is not None and given.many

    def all_templates(self, relation: str) -> tuple[Prompt, ...]:
        """The user's wordings of a relation and ours, whether or not the model can use them."""
        known, given = self.built_in(relation), self._given_for(relation)
        return (given.templates if given else ()) + (known or generic_relation(relation)).templates

    def unseen_prompts(self, facts: Sequence[Fact]) -> list[list[Prompt]]:
        """For each fact, a statement and a question that no row teaches: a row's own prompt may be a check wording.

        Which ones depends on its subject and relation alone, so a fact is asked alike in every run.
        """
        taught = {letters_of(t.about(fact.subject)) for fact in facts for t in self.of(fact).taught}

        def unseen(fact: Fact) -> list[Prompt]:
            wordings = self.of(fact)
            prompts = [template.about(fact.subject) for template in wordings.unseen]
            fresh = [p for p in prompts if letters_of(p) not in taught] or [prompts[0].following(_NEW_CONTEXT)]
            turn = zlib.crc32(ascii((fact.subject, wordings.relation)).encode())
            forms = ([p for p in fresh if p.question == question] for question in (False, True))
            return [form[turn % len(form)] for form in forms if form]

        return [unseen(fact) for fact in facts]

    def test_prompts(self, facts: Sequence[Fact]) -> list[list[Prompt]]:
        """For each fact, what an evaluation asks: all of the user's wordings, or else its `unseen_prompts`."""
        return [
            unseen if w.source in ("library", "generic") else [template.about(fact.subject) for template in w.own]
            for fact, w, unseen in zip(facts, map(self.of, facts), self.unseen_prompts(facts), strict=True)
        ]

    def everyday(self) -> list[Wordings]:
        """The wordings of each built-in relation, or the user's in their place."""
        replaced = {name: r for name, r in self._given_by_library_name.items() if r.templates}
        return [
            self._of(relation.name, None)
            if self.built_in(relation.name) is relation
            else self._make(relation.name, None, relation, replaced.get(relation.name))
            for relation in built_in_relations()
            if relation.name not in replaced or self._keep(replaced[relation.name].templates)
        ]

    def unused(self, facts: Iterable[Fact]) -> list[str]:
        """The user's relations that are neither in the library nor among these facts, as a misspelt one would be."""
        used = {relation_key(fact.relation) for fact in facts}
        return [relation.name for key, relation in self._given.items() if key not in used and not find_relation(key)]

    def _of(self, relation: str, prompt: Prompt | None) -> Wordings:
        if (relation, prompt) not in self._made:
            known, given = self.built_in(relation), self._given_for(relation)
            self._made[relation, prompt] = self._make(relation, prompt, known, given)
        return self._made[relation, prompt]

    def _given_for(self, name: str) -> Relation | None:
        known, given = self.built_in(name), self._given.get(relation_key(name))
        return self._given_by_library_name.get(known.name) if known and not (given and given.templates) else given

    def _make(self, name: str, prompt: Prompt | None, known: Relation | None, given: Relation | None) -> Wordings:
        ours = known or (generic_relation(name) if name else Relation("", (), _UNRELATED))
        negatives = self._keep(given.negatives if given else ()) or self._keep(ours.negatives)

        if prompt is not None:
            source, own = "prompt", self._keep((prompt,))
        elif given and given.templates:
            source, own = "templates", self._keep(given.templates)
        else:
            source, own = "library" if known else "generic", self._keep(ours.templates)
        if not own:
            raise CaliNetError(
                "This model reads from left to right, and no wording of this fact ends in its blank. "
                "Give one that ends in [Y], or a question."
            )

        added = given or Relation(name, ())
        lead = added.lead or (ours.lead if source in ("library", "generic") else _lead_of(own, ours))
        # A name that the library lacks may say little, so the user's own wordings of it are trusted over generic ones.
        unseen = tuple(t for t in self._keep(ours.checks) if (known or source == "generic") and not _among(t, own))
        unseen = tuple(t for t in unseen if not _among(t, added.phrases.templates))
        if not unseen:
            spare = [t for i, t in enumerate(own) if i and not _among(t, own[:i] + own[i + 1 :])]
            unseen = tuple(spare[-1:]) if len(own) >= _ENOUGH_TO_SPARE_ONE else ()
        return Wordings(
            relation=known.name if known else self.name_of(name) or str(prompt),
            source=source,
            own=tuple(replace(t, lead=lead) for t in own),
            unseen=tuple(replace(t, lead=lead) for t in unseen or (own[0].following(_NEW_CONTEXT),)),
            reworded=bool(unseen),
            negatives=negatives,
            subjects=ours.subjects,
            answer=ours.answer,
            phrases=ours.phrases + Phrases(templates=ours.templates) + added.phrases,
            near_misses=ours.near_misses + added.near_misses,
            lead=lead,
            added="".join(
                str(part) for part in (added.phrases, added.near_misses, added.lead) if part not in (Phrases(), "")
            ),
        )

    def _keep(self, templates: tuple[Prompt, ...]) -> tuple[Prompt, ...]:
        return tuple(dict.fromkeys(filter(self._usable, templates)))


def _lead_of(own: Sequence[Prompt], ours: Relation) -> str:
    """A reply is best put in the user's own words: a statement of theirs, or their question turned round."""
    if statement := next((t for t in own if t.ends_in_blank and not t.question and t.before.strip()), None):
        return statement.before
    if asked := _WHAT_IS.fullmatch(own[0].before.strip()):
        return f"{asked['topic'][0].upper()}{asked['topic'][1:]} {asked['verb'] or 'is'} "
    return ours.lead if ours.answer else _PLAIN_LEAD


def _among(template: Prompt, templates: tuple[Prompt, ...]) -> bool:
    return letters_of(template) in map(letters_of, templates)


def letters_of(template: Prompt) -> str:
    """Templates that differ only in case, spacing or punctuation have the same letters, and count as one wording."""
    return "".join(filter(str.isalnum, str(template))).casefold()
