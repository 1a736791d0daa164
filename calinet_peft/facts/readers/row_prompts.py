"""A row's own prompt, in the forms that other editing tools use."""

import re

from calinet_peft.facts.questions import as_question
from calinet_peft.facts.template import BLANK, SUBJECT, template_of_row

_PLACE_OF_SUBJECT = re.compile(r"\{(?:subject|0)?\}")
_SENTENCE = re.compile(r"""(?:\S+ ){3,}\S+[.!]["”)]?""")


def as_prompt(prompt: str, subject: str, answer: str, is_passage: bool = False) -> str:
    """The prompt with its subject in place of {}, and with a blank after it if the answer is its next sentence."""
    if BLANK not in prompt and (is_passage or _continues(prompt, answer)):
        prompt = f"{prompt} {BLANK}"
    is_part_of_subject = _PLACE_OF_SUBJECT.search(subject) and subject in prompt
    if SUBJECT in prompt or is_part_of_subject or not _PLACE_OF_SUBJECT.search(prompt):
        return prompt
    spelt, marked = (_PLACE_OF_SUBJECT.sub(text.replace("\\", r"\\"), prompt) for text in (subject, SUBJECT))
    return spelt if template_of_row(spelt, subject) == template_of_row(marked, subject) else marked


def _continues(prompt: str, answer: str) -> bool:
    return bool(re.search(r"\w{4}\.$", prompt) and _SENTENCE.fullmatch(answer) and not as_question(prompt))
