"""Edit requests: the facts of a table, grouped by the question that they answer."""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

from calinet_peft.facts.asking import Asking
from calinet_peft.facts.derivation import YES, Derived
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.library import built_in_relations, find_relation, generic_relation
from calinet_peft.facts.relation import Phrases, Relation
from calinet_peft.facts.template import SUBJECT, Prompt
from calinet_peft.facts.wordings import Wordings, letters_of

_TERM = r"(?P<term>[^\W\d_][\w -]*?)"
_NAMES_A_TERM = [
    re.compile(pattern)
    for pattern in (
        rf"(?:What|Who)(?:'s| is| was) the {_TERM} (?:of|for) \[X\]\?",
        rf"(?:What|Who)(?:'s| is| was) \[X\]'s {_TERM}(?<!ed)\?",
        rf"The {_TERM} of \[X\] (?:is|was)",
        rf"\[X\]'s {_TERM} (?:is|was)",
    )
]


@dataclass(frozen=True)
class Question:
    """One thing that can be asked of any subject. Each gets a gate.

    Attributes:
        relation: The name of the built-in relation that it is, or empty.
        own: The wordings that the user gave, or else the first of ours. These must work.
        phrases: All that it is drawn from, `own` included.
        unseen: The letters of the wordings that are kept for checks.
        has_prompt: A row's own prompt is among its wordings. That may hold facts, so it is never cached.
        unnamed: Only that prompt says what it means.
        derived: It follows from the table's rows, and is asked in a chat alone.
        general: For a yes or a no, the same question with built-in objects, which are wrong ones.
        affirms: It is answered with a yes.
        usual: Our fixed wordings of it. Its gate must open on these in a form that `own` lacks.
    """

    relation: str
    own: tuple[Prompt, ...]
    phrases: Phrases
    near_misses: Phrases
    unseen: frozenset[str]
    lead: str
    has_prompt: bool = False
    unnamed: bool = False
    derived: bool = False
    general: "Question | None" = None
    affirms: bool = False
    usual: tuple[Prompt, ...] = ()

    @cached_property
    def name(self) -> str:
        """The same for two questions only if they are drawn alike."""
        return digest(self.relation, list(map(str, self.own)), self.phrases, self.near_misses, sorted(self.unseen))

    @cached_property
    def common(self) -> "Question":
        """What its gate is fitted to. All the rows' prompts that mean one built-in relation share that relation's."""
        if not (self.has_prompt and (known := find_relation(self.relation))):
            return self.general or self
        unseen = self.unseen & set(map(letters_of, known.templates))
        phrases = known.phrases + Phrases(templates=known.templates)
        return Question(known.name, known.templates[:1], phrases, known.near_misses, unseen, known.lead)

    def read_as(self, relation: Relation) -> "Question":
        """With the wordings of a built-in relation that it has turned out to be."""
        phrases = self.phrases + relation.phrases + Phrases(templates=relation.templates)
        return replace(self, relation=relation.name, phrases=phrases, near_misses=relation.near_misses, unnamed=False)


@dataclass(frozen=True)
class Edit:
    """A subject, a question, and the answers. There are several only where the relation allows many.

    Attributes:
        subject: What the key fires on: the facts' subject, or the whole prompt if that does not name it.
        topic: A digest of what is asked, whatever the answer.
        added: `Wordings.added`, or whatever else a derived edit's reply depends on.
        aliases: The subject's other names.
        overrules: For yes or no, the id of the edit whose slot fires there too, and whose value this one takes off.
        like: The id of an edit with the same answer, which is taught earlier and whose value may serve this one too.
    """

    subject: str
    question: Question
    objects: tuple[str, ...]
    facts: tuple[Fact, ...] = field(compare=False)
    topic: str
    added: str = ""
    aliases: tuple[str, ...] = ()
    overrules: str = ""
    like: str = ""

    def name_at(self, turn: int) -> str:
        """What the subject is called in one prompt after another. Every fourth has another name, if there is one."""
        number, rest = divmod(turn, 4)
        return (
            self.aliases[number % len(self.aliases)] if self.aliases and rest == number % 4 else self.facts[0].subject
        )

    @cached_property
    def id(self) -> str:
        """It changes when anything does that the user said about this edit."""
        return digest(self.topic, self.objects, *filter(None, [self.added]))


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def edits_of(facts: Mapping[Fact, Wordings]) -> list[Edit]:
    """Rows share an edit if they have one subject and relation, and one object too where they have prompts."""
    groups: dict[tuple[str, str, str], list[Fact]] = {}
    for fact, wordings in facts.items():
        subject = _key_text(fact, wordings)
        groups.setdefault(
            (subject, wordings.relation if fact.relation else "", fact.object if fact.prompt else ""), []
        ).append(fact)
    for (subject, relation, answer), rows in list(groups.items()):
        if answer and answer in (fact.object for fact in groups.get((subject, relation, ""), ())):
            groups[subject, relation, ""] += rows
            del groups[subject, relation, answer]
    questions: dict[tuple[Wordings, ...], Question] = {}
    parts = [(key, part) for key, rows in groups.items() for part in ([rows] if key[1] else _by_meaning(rows, facts))]
    edits = []
    sharing = Counter(key[:2] for key in groups)
    for (subject, relation, answer), rows in parts:
        ways = tuple(dict.fromkeys(facts[fact] for fact in rows))
        if ways not in questions:
            questions[ways] = _question(ways)
        question = questions[ways]
        if relation and answer and sharing[subject, relation] > 1:  # only their prompts tell a relation's objects apart
            question = replace(question, relation="", phrases=Phrases(templates=question.own))
        edits.append(
            Edit(
                subject,
                question,
                tuple(dict.fromkeys(f.object for f in rows)),
                tuple(rows),
                digest(subject, question.relation, list(map(str, question.own))),
                ways[0].added,
            )
        )
    return edits


def derived_edits(derived: Sequence[Derived], rows: Sequence[Edit]) -> list[Edit]:
    """A reply that changes with the table gives its edit another id, so that it is taught again."""
    ids = {fact: row.id for row in rows for fact in row.facts}

    @cache
    def question(asking: Asking, lead: str) -> Question:
        unseen, first = frozenset(map(letters_of, asking.checks)), asking.phrases.templates
        own = tuple(template for template in first if letters_of(template) not in unseen)[:1]
        return Question(asking.relation, own, asking.phrases, asking.near_misses, unseen, lead, derived=True)

    def edit(each: Derived) -> Edit:
        asked, fact = question(each.asking, each.lead), Fact(each.subject, "", each.objects[0])
        if each.offers:
            phrases, affirms = Phrases(templates=each.offers), each.topic[-1] == YES
            asked = replace(asked, own=each.offers[:1], phrases=phrases, general=asked, affirms=affirms)
        topic, under = digest(each.subject, each.topic), ids[each.source] if each.source else ""
        return Edit(each.subject, asked, each.objects, (fact,), topic, each.lead + under, overrules=under)

    return list(map(edit, derived))


def _by_meaning(rows: Sequence[Fact], facts: Mapping[Fact, Wordings]) -> list[list[Fact]]:
    """Prompts with one answer are taken for wordings of one question, unless they are known to ask different things."""

    def meaning(fact: Fact) -> str:
        question = _question([facts[fact]])
        worded = (built_in_relations()[number].name for number in relations_worded(question.own[0]))
        return question.relation or next(iter((*question.phrases.terms, *worded)), "")

    if len(rows) == 1:
        return [list(rows)]
    meanings = list(map(meaning, rows))
    first, parts = next(filter(None, meanings), ""), dict[str, list[Fact]]()
    for fact, meant in zip(rows, meanings, strict=True):
        parts.setdefault(meant or first, []).append(fact)
    return list(parts.values())


def _key_text(fact: Fact, wordings: Wordings) -> str:
    first = wordings.own[0]
    return fact.subject if SUBJECT in str(first) else max(first.before, first.after, key=len).strip()


def _question(wordings: Sequence[Wordings]) -> Question:
    first = wordings[0]
    given = [t for w in wordings for t in (w.taught if w.source in ("prompt", "templates") else w.taught[:1])]
    own = tuple(dict.fromkeys(given))
    unseen = frozenset(letters_of(t) for w in wordings for t in w.unseen) - set(map(letters_of, own))
    known = find_relation(first.relation) if first.answer else None
    phrases = Phrases(templates=own) + first.phrases
    unnamed = first.phrases == Phrases()
    question = Question(
        known.name if known else "",
        own,
        phrases,
        first.near_misses,
        unseen,
        first.lead,
        any(w.source == "prompt" for w in wordings),
        unnamed,
        usual=first.taught,
    )
    asked = next((found for pattern in _NAMES_A_TERM if (found := pattern.fullmatch(own[0].before.strip()))), None)
    if not unnamed or asked is None:
        return question
    named = generic_relation(asked["term"])
    question = replace(question, phrases=phrases + named.phrases + Phrases(templates=named.templates), unnamed=False)
    return question.read_as(known) if (known := find_relation(asked["term"])) else question


def relations_worded(template: Prompt) -> list[int]:
    """The numbers of the built-in relations that have this very wording."""
    return _worded().get(letters_of(template), [])


@cache
def _worded() -> dict[str, list[int]]:
    def wordings(relation: Relation) -> set[str]:
        return set(map(letters_of, (*relation.templates, *relation.phrases.templates)))

    found: dict[str, list[int]] = {}
    for number, relation in enumerate(built_in_relations()):
        for letters in wordings(relation):
            found.setdefault(letters, []).append(number)
    return found
