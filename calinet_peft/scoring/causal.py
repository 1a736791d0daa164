"""Causal models, such as GPT-2 and Llama: the answer continues the prompt, or stands in a chat reply."""

import copy
import inspect
import random
import re
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel, PreTrainedTokenizerBase

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.template import Messages, Prompt
from calinet_peft.runtime.memory import Parked
from calinet_peft.runtime.processes import shared
from calinet_peft.scoring.answer import Answer
from calinet_peft.scoring.base import Example, stopping_at
from calinet_peft.scoring.chat_template import (
    CLOSES,
    PLACEHOLDER,
    THINKING_TOKENS,
    ChatTemplate,
    after_thinking,
    is_thinking,
    with_thought,
)
from calinet_peft.scoring.decoding import CACHE, DecodingScorer, common_start, is_plain

REPLY_TOKENS = 20  # room for the words of a reply around its answer
_SPELLED = "CALINETMESSAGE"
_SENTENCE = re.compile(r"(?:\S+\s+){3,}\S*(?<!\b[A-Z])(?<!\b(?:Co|Jr|Sr))(?<!\b(?:Inc|Ltd))[.!?]")


def is_sentence(answer: str) -> bool:
    """Whether an answer is a whole reply, which needs no words to lead up to it."""
    return _SENTENCE.fullmatch(answer) is not None


class CausalScorer(DecodingScorer):
    """Uses only wordings that end in the blank. Questions go through the chat template when there is one."""

    first_ordinary_position = 1  # the very first holds much the same state whatever its token
    reads_ahead = False

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(model, tokenizer)
        self.chats = bool(tokenizer.chat_template)
        self.template = ChatTemplate(tokenizer)

    @property
    def thinks(self) -> bool:
        return self.chats and self.template.thinks

    def supports(self, prompt: Prompt) -> bool:
        return prompt.ends_in_blank and bool(prompt.before.strip())

    def blank(self, example: Example) -> range:
        return range(example.start, example.start + 1)

    def _encode(self, prompt: Prompt, answer: str) -> Example:
        (context, earlier), lead = self._context(prompt, thought=True), []
        if not self._is_chat(prompt):
            ids = self.tokens.after(prompt.before, answer)
            stop = self.tokens.following("\n" if answer.endswith(".") else prompt.after.strip()[:1] or ".")[:1]
            if answer[-1:].isdigit() and self.tokens.text(stop) in (".", ","):  # which a number may go on after
                stop = stop + self.tokens.following("\n")[:1]
        elif prompt.lead and not is_sentence(answer):
            lead, ids = self.tokens.of(prompt.lead.rstrip()), self.tokens.after(prompt.lead, answer)
            stop = ([] if answer.endswith((".", "!", "?")) else self.tokens.following(".")) + self.end_of_turn
        else:
            ids, stop = self.tokens.of(answer), self.end_of_turn
        labels, own = lead + ids + stop, range(len(lead), len(lead) + len(ids))
        return Example(context + labels[:-1], len(context) - 1, labels, own, context=earlier)

    def opening(self, prompt: Prompt) -> Example:
        return self.encode(prompt, "a").until(1)

    def passage(self, ids: list[int], rng: random.Random) -> Example:
        return Example(self.tokens.opening + ids, 0, ids[:1], range(1))

    def _answer(self, prompts: Sequence[Prompt], max_tokens: int, label: str) -> list[Answer]:
        answers: dict[int, Answer] = {}
        if thinking := [i for i, prompt in enumerate(prompts) if self._is_chat(prompt) and self._may_think(prompt)]:
            replies = self.reply([prompts[i] for i in thinking], REPLY_TOKENS + max_tokens, label)
            answers.update(zip(thinking, replies, strict=True))
        others = [i for i in range(len(prompts)) if i not in answers]
        for chat in {self._is_chat(prompts[i]) for i in others}:
            places = [i for i in others if self._is_chat(prompts[i]) == chat]
            contexts = [self._context(prompts[i])[0] for i in places]
            for i, context in zip(places, contexts, strict=True):
                self._check_length(prompts[i], len(context) + max_tokens)
            lead = max(REPLY_TOKENS, *(len(self.tokens.of(prompts[i].lead)) for i in places)) if chat else 0
            room = min(self._limit(prompts[i]) - len(context) for i, context in zip(places, contexts, strict=True))
            steps = min(lead + max_tokens, room) + 1
            for i, ids in zip(places, self._decode(contexts, steps, self._ends, label), strict=True):
                text, cut_off = self._run_on_text(ids), chat and not self._ends(ids)
                answers[i] = Answer(after_thinking(text) if chat else text, not chat, is_reply=chat, cut_off=cut_off)
        return [answers[i] for i in range(len(prompts))]

    def room(self, prompt: Prompt) -> int:
        """How many tokens a chat reply can have before the model's context is full."""
        return (self.positions or sys.maxsize) - len(self._context(prompt)[0])

    def check_chat(self, prompt: Prompt) -> None:
        """Refuse a user's conversation that the model cannot take as it is."""
        try:
            self.template.render((*prompt.earlier, ("user", prompt.before)))
        except TemplateError as error:
            raise CaliNetError(
                f"The model's chat template refuses this conversation ({error}). Leave out the system prompt, or let "
                "the user and the assistant take turns."
            ) from None
        if self.room(prompt) < 1:
            longest = max((str(prompt), *(said for _, said in prompt.earlier)), key=len)
            raise CaliNetError(f"The conversation with {longest[:60]!r}… fills the model's whole context. Shorten it.")

    @torch.no_grad()
    def reply(
        self,
        prompts: Sequence[Prompt],
        max_tokens: int,
        label: str = "",
        stream: Callable[[str], None] | None = None,
        give_up: Callable[[str], bool] | None = None,
    ) -> list[Answer]:
        """A chat model's replies, each to the end of its turn, and without the thinking before it.

        `stream` gets one prompt's text as it grows. A reply is cut off once `give_up` is true of its text.
        """

        def text(prompt: Prompt, ids: list[int]) -> str:
            return after_thinking(self.tokens.text(ids), is_thinking(self._frame(prompt)[1]))

        def finished(ids: list[int]) -> bool:
            if stream is not None:
                stream(text(prompts[0], ids))
            return self._ends(ids) or (give_up is not None and give_up(self.tokens.text(ids)))

        def replies(share: Sequence[Prompt]) -> list[Answer]:
            limits = [min(max_tokens + THINKING_TOKENS * self._may_think(p), self.room(p)) for p in share]
            written: dict[int, list[int]] = {}
            for limit in dict.fromkeys(limits):
                places = [i for i, own in enumerate(limits) if own == limit]
                contexts = [self._context(share[i])[0] for i in places]
                written.update(zip(places, self._decode(contexts, limit, finished, label), strict=True))
            rows = ((prompt, written[i]) for i, prompt in enumerate(share))
            return [Answer(text(prompt, ids), is_reply=True, cut_off=not self._ends(ids)) for prompt, ids in rows]

        return shared(replies, prompts)

    def prefill(
        self, examples: Sequence[Example], counts: Sequence[int], until: nn.Module | None = None
    ) -> tuple[Callable[[], Tensor], list[int]]:
        """What several inputs open with, such as a system prompt, is read once."""
        if not any(counts) or not self._has_plain_cache:
            return super().prefill(examples, counts)
        heads = [example.input_ids[:count] for example, count in zip(examples, counts, strict=True)]
        common, distinct = common_start(heads), list(dict.fromkeys(map(tuple, heads)))
        cache = DynamicCache(config=self.model.config)
        seen = torch.ones(len(distinct), len(common), dtype=torch.bool, device=self.device)

        def inputs(rows: Sequence[list[int]], seen: Tensor, left: bool) -> dict[str, Any]:
            ids, fresh = self._pad(rows, left)
            mask = torch.cat([seen, fresh], dim=1)
            places = (mask.cumsum(1) - 1).clamp(min=0)[:, seen.shape[1] :]
            return {"input_ids": ids, "attention_mask": mask, "position_ids": places, "use_cache": True}

        def read(given: dict[str, Any]) -> None:
            unread = torch.zeros_like(given["input_ids"], dtype=torch.bool)
            unread[0, -1] = True  # the head needs some position
            with torch.no_grad(), stopping_at(until, before=True):
                self._forward(given | {CACHE: cache}, unread)

        if common:
            read(inputs([common], seen[:1, :0], False))
            cache.batch_repeat_interleave(len(distinct))
        if len(distinct) > 1:
            read(given := inputs([list(head[len(common) :]) for head in distinct], seen, True))
            seen = given["attention_mask"]
        rows = torch.tensor([distinct.index(tuple(head)) for head in heads])
        cache.batch_select_indices(rows)
        seen = seen[rows]

        given = inputs(
            [example.input_ids[len(head) :] for example, head in zip(examples, heads, strict=True)], seen, False
        )
        blanks = self._blanks(examples, given["attention_mask"][:, seen.shape[1] :], list(map(len, heads)))

        parked = {
            i: (Parked(each.keys), Parked(each.values)) for i, each in enumerate(cache.layers) if each.is_initialized
        }
        for layer in cache.layers:
            layer.keys = layer.values = None

        def logits() -> Tensor:
            spare = copy.copy(cache)  # a pass replaces its layers' tensors with longer ones
            spare.layers = list(map(copy.copy, cache.layers))
            for i, (keys, values) in parked.items():
                spare.layers[i].keys, spare.layers[i].values = keys.fetch(), values.fetch()
            return self._forward(given | {CACHE: spare}, blanks)[0]

        return logits, list(counts)

    @cached_property
    def _has_plain_cache(self) -> bool:
        if "position_ids" not in inspect.signature(self.model.forward).parameters:
            return False
        with torch.no_grad():
            return is_plain(self.model(input_ids=self._pad([self.tokens.of("a b")])[0], use_cache=True).get(CACHE))

    def _is_chat(self, prompt: Prompt) -> bool:
        return prompt.question and self.chats

    def _context(self, prompt: Prompt, thought: bool = False) -> tuple[list[int], int]:
        """The tokens before the answer, and how many of them come before the prompt's own text.

        With `thought`, a stock thought stands where the model would write its own.
        """
        text = prompt.before.rstrip()
        if not self._is_chat(prompt):
            return self.tokens.opening + self.tokens.of(text), 0
        # A message that looks like special tokens is spelled out, and the template gets a placeholder for it.
        spelled = [said for _, said in prompt.earlier if self.tokens.has_markup(said)]
        head, tail = self._frame(
            prompt, tuple((r, _SPELLED if said in spelled else said) for r, said in prompt.earlier)
        )
        if thought and self._may_think(prompt):
            tail = with_thought(tail, text)
        first, *others = head.split(_SPELLED)
        earlier = self.tokens.of_markup(first)
        for said, markup in zip(spelled, others, strict=False):
            earlier += self.tokens.of(said) + self.tokens.of_markup(markup)
        if spelled or self.tokens.has_markup(text):
            ids = earlier + self.tokens.of(text) + self.tokens.of_markup(tail)
        else:
            ids = self.tokens.of_markup(head + text + tail)
        return ids, len(common_start([ids, earlier]))

    def _frame(self, prompt: Prompt, earlier: Messages | None = None) -> tuple[str, str]:
        """The template's text on both sides of the question."""
        thinking = None if prompt.as_typed else prompt.thinking
        return self.template.frame(prompt.earlier if earlier is None else earlier, thinking)

    def _may_think(self, prompt: Prompt) -> bool:
        return self.thinks and (prompt.thinking or prompt.as_typed) and CLOSES not in self._frame(prompt)[1]

    def _limit(self, prompt: Prompt) -> int:
        """The template's own text, such as a long system prompt, does not count against ours."""
        if not self._is_chat(prompt):
            return self.max_length
        own = len(self.tokens.of_markup("".join(self._frame(prompt, ()))))
        return min(self.max_length + own, (self.positions or sys.maxsize) - 2)

    @cached_property
    def end_of_turn(self) -> list[int]:
        """The template's own closing token, which is not always the tokenizer's end of text."""
        reply = self.template.render((("user", "?"), ("assistant", PLACEHOLDER)))
        closing = self.tokens.of_markup(reply.rpartition(PLACEHOLDER)[2])
        return [token for token in closing if token in self.tokens.special][:1] or self.tokens.following("\n")[:1]
