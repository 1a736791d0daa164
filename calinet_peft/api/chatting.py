"""A conversation with a chat model, for `calinet chat`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from calinet_peft.errors import CaliNetError
from calinet_peft.evaluation.replies import chats, message_to
from calinet_peft.facts.template import Prompt
from calinet_peft.models.endpoints import base_address, check_apart, connect
from calinet_peft.models.loading import Loaded, load
from calinet_peft.scoring import make_scorer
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


def speakers(
    model: str,
    base: str | None,
    compare: bool,
    system: str | None,
    max_tokens: int,
    device: str | None = None,
    dtype: str | None = None,
    endpoint: str | None = None,
    base_endpoint: str | None = None,
) -> list[Speaker]:
    """The model, and then its base model if it is named or is to be compared."""

    def speaker(loaded: Loaded, without_adapter: bool = False) -> Speaker:
        scorer = make_scorer(loaded.base, loaded.tokenizer)
        if not chats(scorer):
            raise CaliNetError(f"{loaded.name} has no chat template, so it holds no conversation. Use `calinet ask`.")
        return Speaker(scorer, system, max_tokens, partial(_speaking, loaded, without_adapter))

    address = base_address(base, endpoint, base_endpoint)
    if endpoint is not None and address is not None:
        if compare and base is None:
            raise _nothing_to_compare("A served model")
        servers = [connect(model, endpoint, device=device, dtype=dtype)]
        if base is not None:
            servers.append(connect(base, address))
            check_apart(*servers)
        return [Speaker(server, system, max_tokens) for server in servers]
    own = speaker(loaded := load(model, None, device, dtype))
    if base is not None:
        return [own, speaker(load(base, None, device, dtype))]
    if compare and loaded.adapted is None:
        raise _nothing_to_compare(loaded.name)
    return [own, speaker(loaded, without_adapter=True)] if compare else [own]


@contextmanager
def _speaking(loaded: Loaded, without_adapter: bool) -> Iterator[None]:
    adapted: Any = loaded.adapted
    with loaded.at_rest(), adapted.disable_adapter() if without_adapter else nullcontext():
        yield


def _nothing_to_compare(name: str) -> CaliNetError:
    return CaliNetError(f"{name} has no adapter to switch off. Name the model to compare it with in --base.")
