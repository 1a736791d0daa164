"""Put requests to the model that writes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from calinet_peft.facts.readers.rows import folded_text
from calinet_peft.facts.template import Prompt
from calinet_peft.scoring.causal import CausalScorer
from calinet_peft.scoring.server import Server

_BULLET = re.compile(r"^(?:[-*•]|\d{1,2}[.)]) ")
_WRAPPED = re.compile(r"""(\*\*|`|")((?:(?!\1).)+)\1|“([^“”]+)”""")
_NOT_TEXT = re.compile(r"[\x00\ud800-\udfff]")


@dataclass(frozen=True)
class Writer:
    """A chat model, here or behind a server. It decodes greedily, so the same requests give the same text."""

    name: str
    model: CausalScorer | Server

    def lines(
        self, requests: Sequence[str], examples: Sequence[tuple[str, str]], max_tokens: int, label: str
    ) -> list[list[str]]:
        """The distinct lines of each reply, without bullets, and without a last line that was cut short.

        Args:
            examples: Requests with good replies. They come first in each chat, since small models follow them better
                than they follow instructions.
        """
        earlier = tuple(turn for pair in examples for turn in zip(("user", "assistant"), pair, strict=True))
        prompts = [Prompt(request, ".", question=True, earlier=earlier) for request in requests]
        for prompt in prompts:
            self.model.check_chat(prompt)
        found = []
        for reply in self.model.reply(prompts, max_tokens, label) if prompts else ():
            lines = reply.decoded.split("\n")[: -1 if reply.cut_off else None]
            found.append(list(dict.fromkeys(filter(None, map(_bare, lines)))))
        return found


def _bare(line: str) -> str:
    line = _BULLET.sub("", folded_text(_NOT_TEXT.sub("\ufffd", line)))
    if line.startswith("```"):
        return ""
    return (wrapped[2] or wrapped[3]) if (wrapped := _WRAPPED.fullmatch(line)) else line
