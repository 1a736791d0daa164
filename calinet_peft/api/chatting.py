"""A conversation with a chat model, for `calinet chat`."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from calinet_peft.errors import CaliNetError
from calinet_peft.evaluation.replies import chats, message_to
from calinet_peft.facts.template import Prompt
from calinet_peft.loading import Loaded, load
from calinet_peft.scoring import make_scorer
from calinet_peft.scoring.answer import Answer

logger = logging.getLogger(__name__)


class Speaker:
    """One side of a conversation. It remembers its own replies, so a base model never reads the adapter's."""

    def __init__(self, loaded: Loaded, system: str | None, max_tokens: int, without_adapter: bool = False) -> None:
        scorer = make_scorer(loaded.base, loaded.tokenizer)
        if not chats(scorer):
            raise CaliNetError(f"{loaded.name} has no chat template, so it holds no conversation. Use `calinet ask`.")
        self.loaded, self.scorer, self.max_tokens, self.without_adapter = loaded, scorer, max_tokens, without_adapter
        self.system = (("system", system),) if system else ()
        self.history: list[tuple[str, str]] = []
        message_to(scorer, "Hello", self.system)  # its template may take no system prompt

    def reply(self, message: str, stream: Callable[[str], None]) -> Answer:
        """`stream` gets the text as it grows. The history is left to `remember`."""
        adapted: Any = self.loaded.adapted
        with self.loaded.at_rest(), adapted.disable_adapter() if self.without_adapter else nullcontext():
            return self.scorer.reply([self._prompt(message)], self.max_tokens, stream=stream)[0]

    def remember(self, message: str, reply: Answer) -> None:
        self.history += [("user", message), ("assistant", reply.text)]

    def _prompt(self, message: str) -> Prompt:
        """With as many of the latest turns as leave room for a reply."""
        alone = message_to(self.scorer, message, self.system)
        wanted, kept = min(self.max_tokens, (self.scorer.room(alone) + 1) // 2), self.history
        while self.scorer.room(prompt := replace(alone, earlier=(*self.system, *kept))) < wanted:
            kept = kept[2:]
        if len(kept) < len(self.history):
            logger.warning("The model's context is full, so it has forgotten the start of the conversation.")
        self.history = kept
        return prompt


def speakers(
    model: str,
    base: str | None,
    compare: bool,
    system: str | None,
    max_tokens: int,
    device: str | None = None,
    dtype: str | None = None,
) -> list[Speaker]:
    """The model, and then its base model if it is named or is to be compared."""
    loaded = load(model, None, device, dtype)
    own = Speaker(loaded, system, max_tokens)
    if base is not None:
        return [own, Speaker(load(base, None, device, dtype), system, max_tokens)]
    if compare and loaded.adapted is None:
        raise CaliNetError(f"{loaded.name} has no adapter to switch off. Name the model to compare it with in --base.")
    return [own, Speaker(loaded, system, max_tokens, without_adapter=True)] if compare else [own]
