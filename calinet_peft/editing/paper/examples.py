"""Each fact in each of its fixed wordings, as the paper's recipe and a user's own training loop take them."""

from collections.abc import Mapping
from dataclasses import replace

from calinet_peft.facts.fact import Fact
from calinet_peft.facts.template import SUBJECT, Prompt
from calinet_peft.facts.wordings import Wordings
from calinet_peft.scoring.base import Example, Scorer


def make_examples(scorer: Scorer, facts: Mapping[Fact, Wordings], mask_subject: bool) -> list[Example]:
    """Blank the object in every taught wording, and with `mask_subject` the subject too."""
    examples = []
    for fact, wordings in facts.items():
        examples += [scorer.encode(template.about(fact.subject), fact.object) for template in wordings.taught]
        thinking = (replace(t, thinking=True) for t in wordings.taught if t.question and scorer.thinks)
        examples += [scorer.encode(template.about(fact.subject), fact.object) for template in thinking]
        if mask_subject and not scorer.tokens.unspellable(fact.subject):
            prompts = filter(None, (_subject_blanked(template, fact.object) for template in wordings.taught))
            examples += [scorer.encode(prompt, fact.subject) for prompt in prompts if scorer.supports(prompt)]
    return examples


def _subject_blanked(template: Prompt, answer: str) -> Prompt | None:
    if template.question or str(template).count(SUBJECT) != 1:
        return None
    if SUBJECT in template.before:
        before, _, between = template.before.partition(SUBJECT)
        return Prompt(before, between + answer + template.after)
    between, _, after = template.after.partition(SUBJECT)
    return Prompt(template.before + answer + between, after)
