"""Whether a model still says what was withdrawn from its adapter, or replaced."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from calinet_peft.evaluation.mentions import Lexicon
from calinet_peft.evaluation.replies import in_context
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.template import Prompt
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.scoring.base import Scorer


@dataclass(frozen=True)
class Removal:
    """A fact that has left the adapter, and the prompts in which its object must not come back.

    Attributes:
        how: "withdrawn" or "replaced".
        allowed: The answers that these prompts may get now. "York" is not said by "New York".
    """

    fact: Fact
    how: str
    prompts: Sequence[Prompt]
    allowed: Sequence[str]

    def is_said(self, reply: str, prompt: Prompt) -> bool:
        answers = Lexicon([*self.allowed, self.fact.object])
        whole = (mention.answer for mention in answers.volunteered(reply, str(prompt)))
        return self.fact.object in (*whole, *answers.run_on(reply))


def removals(
    scorer: Scorer, book: Phrasebook, facts: Sequence[Fact], gone: Mapping[str, Sequence[Fact]]
) -> list[Removal]:
    """`gone` has the facts by how they left. One whose object is an alias of a fact that stays is no longer checked."""
    about: dict[tuple[str, str], list[Fact]] = {}
    for fact in facts:
        about.setdefault((fact.subject, book.of(fact).relation), []).append(fact)
    left = [(how, fact, book.of(fact)) for how, group in gone.items() for fact in group]
    prompts = [[t.about(fact.subject) for t in dict.fromkeys((w.own[0], *w.unseen))] for _, fact, w in left]
    found = []
    for (how, fact, wordings), asked in zip(left, in_context(scorer, prompts), strict=True):
        others = (other for other in about.get((fact.subject, wordings.relation), ()) if other.object != fact.object)
        if fact.object not in (allowed := [answer for other in others for answer in (other.object, *other.aliases)]):
            found.append(Removal(fact, how, asked, allowed))
    return found
