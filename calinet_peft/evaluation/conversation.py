"""Hold a conversation with a chat model, within the room that its context has."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from calinet_peft.evaluation.replies import message_to
from calinet_peft.facts.template import Prompt
from calinet_peft.scoring.answer import Answer
from calinet_peft.scoring.causal import CausalScorer
from calinet_peft.scoring.server import Server

logger = logging.getLogger(__name__)


class Speaker:
    """One side of a conversation. It remembers its own replies, so a base model never reads the adapter's."""

    def __init__(
        self,
        scorer: CausalScorer | Server,
        system: str | None,
        max_tokens: int,
        speaking: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self.scorer, self.max_tokens, self._speaking = scorer, max_tokens, speaking
        self.system = (("system", system),) if system else ()
        self.history: list[tuple[str, str]] = []
        message_to(scorer, "Hello", self.system)  # its template may take no system prompt

    def reply(self, message: str, stream: Callable[[str], None]) -> Answer:
        """`stream` gets the text as it grows. The history is left to `remember`."""
        with self._speaking():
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
