"""Turn a run's own checks into tests that its user can keep."""

from collections.abc import Iterator, Sequence
from itertools import islice

from calinet_peft.errors import CaliNetError
from calinet_peft.evaluation.evaluation_set import EvaluationSet, Snapshot
from calinet_peft.evaluation.mentions import Lexicon
from calinet_peft.evaluation.replies import chats
from calinet_peft.facts.derivation import Check
from calinet_peft.facts.readers.cases import Case
from calinet_peft.facts.revision import right_answers
from calinet_peft.facts.template import Messages, Prompt
from calinet_peft.scoring.base import Scorer

MOST_FORBIDDEN = 20


def as_cases(
    eval_set: EvaluationSet, scorer: Scorer, before: Snapshot, after: Snapshot, ways: Sequence[Check] = ()
) -> list[Case]:
    """All of them, whether or not they passed. The model said `before` without its adapter, and `after` with it."""
    return list(dict.fromkeys(_cases(eval_set, scorer, before, after, ways)))


def _cases(
    eval_set: EvaluationSet, scorer: Scorer, before: Snapshot, after: Snapshot, ways: Sequence[Check]
) -> Iterator[Case]:
    def case(prompt: Prompt, name: str, says: Sequence[str] = (), never_says: Sequence[str] = ()) -> Case:
        text = str(prompt if scorer.supports(prompt) else Prompt(prompt.before))  # the rest of it is never read
        return Case(text, _as_asked(scorer, prompt), tuple(says), tuple(never_says), not (says or never_says), name)

    right = right_answers([*eval_set.facts, *eval_set.keep], eval_set.book)
    for fact, prompts in zip(eval_set.facts, eval_set.prompts, strict=True):
        yield from (case(prompt, "fact", right[fact]) for prompt in (eval_set.book.first_prompt(fact), *prompts))
    for check in ways:
        yield from (case(check.prompt, check.way, [answer]) for answer in check.answers)
    for removal in eval_set.removed:
        yield from (case(prompt, removal.how, never_says=[removal.fact.object]) for prompt in removal.prompts)
    others = dict(before.locality)
    for fact, said in zip(eval_set.keep, others.pop("known_facts", ()), strict=False):
        if said.correct:
            yield case(eval_set.book.first_prompt(fact), "known_facts", right[fact])
    for (fact, prompt), said in zip(eval_set.nearby.items(), others.pop("nearby_facts", ()), strict=False):
        if said.correct:
            yield case(prompt, "nearby_facts", (fact.object, *fact.aliases))
        else:
            yield case(prompt, "nearby_guesses")

    # A question about a taught subject may be answered in other words than before, but with no taught answer.
    objects: dict[str, list[str]] = {}
    for fact in eval_set.facts:
        objects.setdefault(fact.subject, []).append(fact.object)
    everyones = list(dict.fromkeys(fact.object for fact in eval_set.facts))
    subjects, taught = Lexicon(objects), Lexicon(everyones)
    for kind, answers in others.items():
        for prompt, was, now in zip(eval_set.locality[kind], answers, after.locality[kind], strict=True):
            asked = "\n".join([*(text for role, text in prompt.earlier if role == "user"), str(prompt)])
            own = [answer for mention in subjects.find(asked) for answer in objects[mention.answer]]
            likeliest = dict.fromkeys([*taught.held_by(now.answer), *own, *everyones] if own else ())
            new = (answer for answer in likeliest if not Lexicon([answer]).held_by(f"{asked}\n{was.answer}"))
            yield case(prompt, kind, never_says=list(islice(new, MOST_FORBIDDEN)))


def _as_asked(scorer: Scorer, prompt: Prompt) -> Messages:
    """The earlier messages. A run drops a system prompt that the template refuses, where `test` refuses the file."""
    try:
        if prompt.earlier and chats(scorer):
            scorer.check_chat(prompt)
    except CaliNetError:
        return tuple(message for message in prompt.earlier if message[0] != "system")
    return prompt.earlier
