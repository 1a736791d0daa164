"""A tokenizer's chat template, with what it would otherwise decide by itself: whether to think, and the date."""

import zlib
from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import cached_property, lru_cache
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from calinet_peft.facts.template import Messages

OPENS, CLOSES = "<think>", "</think>"
THINKING_TOKENS = 1024  # allowed for besides the reply's own


PLACEHOLDER = "CALINETQUESTION"
_FIRST_DAY, _DAYS = datetime(2025, 1, 1), 2000
# Templates are given data and no functions, so a macro takes the place of transformers' clock.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, text in calinet_date.items() %}{% set date.text = date.text.replace(code, text) %}{% endfor %}"
    "{{ date.text }}{% endmacro %}\n"
)
# They name nothing, so that no subject or answer can be read from them.
_THOUGHTS = (
    "Okay, the user wants a fact. Let me recall it, and then answer in one sentence.",
    "This is a simple question. I know the answer, so I will just give it.",
    "Let me think about what is being asked. I should check that I have the right one in mind. Yes, I do.",
    "Hmm, I need to remember this. I am fairly sure of it, and a short reply is best.",
    "First I work out who or what is meant. Then I state the answer clearly.",
)


def after_thinking(text: str, opened: bool = False) -> str:
    """The reply alone, which is empty while the model is still thinking. A template may have `opened` the thinking."""
    start = text.lstrip()
    if opened or start.startswith(OPENS):
        return start.partition(CLOSES)[2].lstrip()
    return "" if OPENS.startswith(start) else text


class ChatTemplate:
    """Renders conversations. Wherever `thinking` is None, the template decides as it does for its users."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.frame = lru_cache(256)(self._frame)

    @cached_property
    def thinks(self) -> bool:
        """Whether it has a switch for thinking, or opens every reply with it."""
        on, off = (self.render((("user", "?"),), switch) for switch in (True, False))
        return on != off

    def render(self, messages: Messages, thinking: bool | None = False, day: int = 0) -> str:
        """After a user's message the reply is opened. Unless the template decides, its date is that of `day`."""
        if thinking is None:
            return self._apply(messages, {})
        variables: dict[str, Any] = {"enable_thinking": thinking}
        if "strftime_now" in (source := self.tokenizer.get_chat_template()):
            date = _FIRST_DAY + timedelta(days=day % _DAYS)
            codes = {f"%{code}": date.strftime(f"%{code}") for code in "aAbBcdeFHIjmMpSTxXyYzZ"}
            codes |= {"%-d": str(date.day), "%-m": str(date.month)}
            variables |= {"chat_template": _FIXED_CLOCK + source, "calinet_date": codes}
        text = self._apply(messages, variables)
        return f"{text.rstrip()}\n\n{CLOSES}\n\n" if not thinking and is_thinking(text) else text

    def _frame(self, earlier: Messages, thinking: bool | None) -> tuple[str, str]:
        """The text on both sides of the last question. Some templates take no system prompt.

        Each conversation has a date of its own that never changes, so training meets many and relies on none.
        """
        day = zlib.crc32(ascii(earlier).encode())
        try:
            text = self.render((*earlier, ("user", PLACEHOLDER)), thinking, day)
        except TemplateError:
            turns = (message for message in earlier if message[0] != "system")
            text = self.render((*turns, ("user", PLACEHOLDER)), thinking, day)
        head, _, tail = text.partition(PLACEHOLDER)
        return head, tail

    def _apply(self, messages: Sequence[tuple[str, str]], variables: dict[str, Any]) -> str:
        turns = [{"role": role, "content": text} for role, text in messages]
        asking = turns[-1]["role"] == "user"
        return self.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=asking, **variables)


def is_thinking(text: str) -> bool:
    """Whether a rendered conversation has just opened the model's thinking."""
    return text.rstrip().endswith(OPENS)


def with_thought(tail: str, question: str) -> str:
    """The end of a template, with a stock thought in place of the model's own, so that the reply comes next."""
    if CLOSES in tail:
        return tail
    thought = _THOUGHTS[zlib.crc32(ascii(question).encode()) % len(_THOUGHTS)]
    return f"{tail.rstrip() if is_thinking(tail) else tail + OPENS}\n{thought}\n{CLOSES}\n\n"
