"""Templates, and the prompts that they make."""

import re
from dataclasses import dataclass, field, replace

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.questions import as_question

SUBJECT = "[X]"
BLANK = "[Y]"
_OTHER_BLANK = re.compile(r"\[y\]|\[MASK\]|<mask>|<extra_id_0>|_{3,}")
_ONLY_CLOSING = re.compile(r"""[\s.!。"'”’»)]*""")


@dataclass(frozen=True)
class Prompt:
    """The text on both sides of a blank. Scorers never look for markers in it, so it can hold any text.

    Attributes:
        before: The text before the blank, with its trailing space.
        after: The text after the blank.
        question: `before` is a question, and the blank is the reply to it.
        lead: The words with which a chat model's reply to the question leads up to the answer.
        earlier: The messages before the question in a chat, each a role and a text.
        thinking: A chat model that can think before it replies does so.
        as_typed: It is a user's own message, so the chat template decides on thinking, and gives the real date.
    """

    before: str
    after: str = ""
    question: bool = False
    lead: str = field(default="", compare=False)
    earlier: tuple[tuple[str, str], ...] = ()
    thinking: bool = field(default=False, repr=False)
    as_typed: bool = field(default=False, repr=False)

    @classmethod
    def parse(cls, text: str) -> "Prompt":
        """Read a sentence with a [Y], a sentence start, or a question."""
        text = text.strip()
        if not text.replace(BLANK, "").strip():
            raise CaliNetError(f"The prompt is empty. Write a question, a sentence start, or a sentence with {BLANK}.")
        if text.count(BLANK) > 1:
            raise CaliNetError(f"{text!r} has more than one {BLANK}. Keep one blank.")
        before, blank, after = text.partition(BLANK)
        if blank:
            return cls(before, after)
        if question := as_question(text):
            return cls(f"{question} ", ".", question=True)
        if other := _OTHER_BLANK.search(text):
            raise CaliNetError(f"{text!r} has no blank. Write {BLANK} in place of {other.group()}.")
        return cls(f"{text} ", ".")

    @property
    def ends_in_blank(self) -> bool:
        """Whether a left-to-right model has read every word by the time that it reaches the blank."""
        return _ONLY_CLOSING.fullmatch(self.after) is not None

    def about(self, subject: str) -> "Prompt":
        """Fill in [X]."""
        before, after, lead = (text.replace(SUBJECT, subject) for text in (self.before, self.after, self.lead))
        return Prompt(before, after, self.question, lead, self.earlier, self.thinking, self.as_typed)

    def following(self, text: str) -> "Prompt":
        """The same prompt, after some other text."""
        return replace(self, before=f"{text} {self.before}")

    def __str__(self) -> str:
        return self.before.rstrip() if self.question else f"{self.before}{BLANK}{self.after}"


def parse_template(text: str) -> Prompt:
    """Read a template: a prompt that still has [X] in the subject's place. Only a question may omit [Y]."""
    template = Prompt.parse(text)
    if BLANK not in text and not template.question:
        raise CaliNetError(
            f"The template {text!r} has no blank. Put {BLANK} where the answer goes, or end a question with '?'."
        )
    if SUBJECT not in text:
        raise CaliNetError(f"The template {text!r} has no subject. Put {SUBJECT} where the subject goes.")
    return template


def template_of_row(prompt: str, subject: str) -> Prompt:
    """Turn a row's own prompt into a template. A subject that is spelled out in it becomes [X]."""
    if SUBJECT not in (prompt.replace(subject, "") if SUBJECT in subject else prompt):
        sides = [prompt] if BLANK in subject and subject != BLANK else prompt.split(BLANK)
        prompt = BLANK.join(_with_subject_marked(side, subject) for side in sides)
    if stray := re.search(r"\[x\]|\{\}", prompt) if SUBJECT not in prompt else None:
        raise CaliNetError(f"{prompt!r} has no subject. Write {SUBJECT} in place of {stray.group()}.")
    if BLANK not in prompt and re.search(r"[a-z]{4}\.$", prompt.strip()) and not as_question(prompt.strip()):
        raise CaliNetError(f"{prompt!r} is a whole sentence, with no blank. Put {BLANK} where the answer goes.")
    return Prompt.parse(prompt)


def _with_subject_marked(text: str, subject: str) -> str:
    marked, *pieces = text.split(subject)
    for piece in pieces:
        inside_a_word = any(char.isascii() and char.isalnum() for char in marked[-1:] + piece[:1])
        marked += (subject if inside_a_word else SUBJECT) + piece
    return marked
