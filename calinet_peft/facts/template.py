"""Templates, and the prompts that they make."""

import re
from dataclasses import dataclass, field, replace

from calinet_peft.errors import CaliNetError

SUBJECT = "[X]"
BLANK = "[Y]"
Messages = tuple[tuple[str, str], ...]  # each with its role
_OTHER_BLANK = re.compile(r"\[y\]|\[MASK\]|<mask>|<extra_id_0>|_{3,}")
_ONLY_CLOSING = re.compile(r"""[\s.!。"'”’»)]*""")


_MARK = r"""[?？؟]!*["'”’»」)*]*"""
_AUXILIARY = r"(?:is|are|was|were|do|does|did|has|have|had|can|could|will|would|should)"
_CONTRACTED = r"(?i:['’](?:s|d|re|ll|ve)|s(?! (?:and|of) ))"  # "whats", but not "whys and wherefores"
_REQUEST = (
    r"(?:[Pp]lease,? [a-z]+|Name|State|List|Give|Tell|Identify|Say|Provide|Describe|Explain|Specify|Write|Define"
    r"|Answer|Reply|Respond)"
)
_QUOTED = re.compile(r"""["“„«]\s*([^"“”«»]+?)\s*["”“»]""")
_ENDS_IN_MARK = re.compile(rf"{_MARK}$")
_ENDS_SENTENCE = re.compile(r"(?<!\.\.)[.!]$")
_LAST_MARK = re.compile(rf".*{_MARK}\s*(?P<rest>.+)", re.DOTALL)
_INSTRUCTION = re.compile(
    r"[(（\[].*[)）\]]\.?"  # in brackets
    rf"|(?:{_REQUEST}|Only|Just|Be|Keep|Use|(?:In )?[Oo]ne word)\b.*(?<![:：])"
    r"|.*\b(?:only|please)\.?"
    r"|(?!It\b|He\b|She\b|They\b|The\b|\[X\]).*[^.][.!。]",  # any sentence that is not the reply itself
    re.DOTALL,
)
_ASKS = re.compile(
    r"(?i:(?:hi|hello|hey)[,!]? )?(?i:in |on |at |to |of |by |for |from |with |under |since |until )?"
    rf"(?:(?i:who|what|how|when|where|why){_CONTRACTED} "
    r"|(?i:who|whom|whose|which|what|how) (?!the |an? )[a-z]"
    r"|(?i:which|whose|what) [A-Z]\w+ [a-z].*\[X\]"  # Which Italian city is [X] in
    rf"|(?i:when|where|why)(?: exactly| in \w+)? {_AUXILIARY} "
    r"|(?i:do|can|could) you (?:know|tell me) )"
    rf"|(?i:{_AUXILIARY}) (?:the .*)?\[X\] |¿"
)
_ORDERS = re.compile(rf"(?:^|[.!] )(?!(?:Name|State|List) of ){_REQUEST} ")
_ORDERS_PLAINLY = re.compile(rf"{_REQUEST} (?:the|an?|one|me|us|all|who|what|which|where|when|\[X\])(?!\w)")
_AWAITS_MORE = re.compile(r"(?:\b(?:is|are|was|were|the|an?)|[:：,…]|\.\.\.)$")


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
    earlier: Messages = ()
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


# Tell a question, which the answer replies to, from the start of a sentence, which the answer continues.


def as_question(text: str) -> str | None:
    """The text with the closing mark that it may lack, or None if it is no question or request.

    What is returned is recognised again as it is, also with a subject filled in or a sentence put before it.
    """
    if quoted := _QUOTED.fullmatch(text):
        text = quoted[1]
    if _ENDS_IN_MARK.search(text) or (_ENDS_SENTENCE.search(text) and _ORDERS.search(text)):
        return text
    if marked := _LAST_MARK.fullmatch(text):
        return text if _INSTRUCTION.fullmatch(marked["rest"]) else None
    if _AWAITS_MORE.search(text):
        return None
    if _ORDERS_PLAINLY.match(text):
        return f"{text}."
    return f"{text.rstrip('.! ')}?" if _ASKS.match(text) else None
