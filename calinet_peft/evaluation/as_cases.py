"""A run's own checks as test cases, for its user to start from."""

from collections.abc import Iterator, Sequence

from calinet_peft.evaluation.evaluation_set import Exam, Snapshot
from calinet_peft.evaluation.mentions import Lexicon
from calinet_peft.facts.readers.cases import Case
from calinet_peft.facts.revision import right_answers
from calinet_peft.facts.template import Prompt
from calinet_peft.scoring.base import Scorer

MOST_FORBIDDEN = 20


def as_cases(exam: Exam, scorer: Scorer, before: Snapshot) -> list[Case]:
    """All of them, whether or not they passed. `before` is what the base model said."""
    return list(dict.fromkeys(_cases(exam, scorer, before)))


def _cases(exam: Exam, scorer: Scorer, before: Snapshot) -> Iterator[Case]:
    def case(prompt: Prompt, name: str, says: Sequence[str] = (), never_says: Sequence[str] = ()) -> Case:
        text = str(prompt if scorer.supports(prompt) else Prompt(prompt.before))  # the rest of it is never read
        return Case(text, prompt.earlier, tuple(says), tuple(never_says), not (says or never_says), name)

    right = right_answers([*exam.facts, *exam.keep], exam.book)
    for fact, prompts in zip(exam.facts, exam.prompts, strict=True):
        yield from (case(prompt, "fact", right[fact]) for prompt in (exam.first_prompt(fact), *prompts))
    for removal in exam.removed:
        yield from (case(prompt, removal.how, never_says=[removal.fact.object]) for prompt in removal.prompts)
    others = dict(before.bystanders)
    for fact, said in zip(exam.keep, others.pop("known_facts", ()), strict=False):
        if said.correct:
            yield case(exam.first_prompt(fact), "known_facts", right[fact])
    for (fact, prompt), said in zip(exam.nearby.items(), others.pop("nearby_facts", ()), strict=False):
        if said.correct:
            yield case(prompt, "nearby_facts", (fact.object, *fact.aliases))

    # A question about a taught subject may be answered in other words than before, but not with its taught answers.
    objects: dict[str, list[str]] = {}
    for fact in exam.facts:
        objects.setdefault(fact.subject, []).append(fact.object)
    subjects = Lexicon(objects)
    for kind, answers in others.items():
        for prompt, said in zip(exam.bystanders[kind], answers, strict=True):
            taught = [answer for mention in subjects.find(str(prompt)) for answer in objects[mention.answer]]
            known = {mention.answer for mention in Lexicon(taught).find(f"{prompt}\n{said.answer}")}
            yield case(prompt, kind, never_says=[a for a in dict.fromkeys(taught) if a not in known][:MOST_FORBIDDEN])
