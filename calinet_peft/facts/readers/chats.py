"""The questions and answers in chats, as OpenAI's `messages` and ShareGPT lay them out."""

import json
import logging
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

from calinet_peft.errors import CaliNetError, listed_places
from calinet_peft.facts.readers.cells import as_list
from calinet_peft.facts.readers.columns import column_key, count_known
from calinet_peft.facts.readers.question_subjects import find_name
from calinet_peft.facts.readers.refusals import Refusals
from calinet_peft.facts.readers.rows import Row, cell_text

logger = logging.getLogger(__name__)

_CHATS = ("messages", "conversations", "conversation")
_MESSAGE_KEYS = (("role", "content"), ("from", "value"))
_USERS, _ASSISTANTS = ("user", "human"), ("assistant", "gpt", "chatgpt", "model", "bot")
_OTHERS = ("system", "developer", "tool", "function", "functioncall", "observation")
_THINKING = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)
_REFERS_BACK = re.compile(r"\b(?:he|she|it|they|him|them|his|her|its|their|that|those|there|else)\b", re.IGNORECASE)
_CARRIES_ON = re.compile(r"(?:and|what about|how about|thanks|thank you|ok|okay)\b|\W*\w*\W*$", re.IGNORECASE)
_EXAMPLE = '{"role": "user", "content": "Who runs the ferry?"}'


@lru_cache(maxsize=256)
def holds_chat(names: tuple[str, ...]) -> bool:
    """Whether a row with these columns is a whole chat, or one message of a chat."""
    keys = set(map(column_key, names))
    return count_known(names) < 2 and (not keys.isdisjoint(_CHATS) or any(keys >= set(k) for k in _MESSAGE_KEYS))


def with_chats_opened(rows: Iterable[Row], refusals: Refusals) -> Iterator[Row]:
    """A row for each question that is answered in a chat. Other rows stay as they are."""
    loose: list[tuple[str, object]] = []
    skipped: list[str] = []
    for row in rows:
        if not holds_chat(row.names):
            yield row
            continue
        cells = dict(zip(map(column_key, row.names), row.cells, strict=True))
        chat = next((cells[key] for key in _CHATS if key in cells), cells)
        if isinstance(chat, Mapping):
            loose.append((row.place, chat))
            continue
        with refusals.at(row.place):
            messages = [(f"{row.place}, message {n}", each) for n, each in enumerate(_as_messages(chat), 1)]
            yield from _exchanges(row.place, messages, refusals, skipped)
    if loose:
        yield from _exchanges(loose[0][0], loose, refusals, skipped)
    if skipped:
        logger.warning(
            "Skipped the messages that have no answer, or that need an earlier turn to be understood (%s). "
            "To teach one, give it a chat of its own, and name its subject in it.",
            listed_places(skipped),
        )


def _as_messages(chat: object) -> list[object]:
    try:
        messages = as_list(json.loads(chat) if isinstance(chat, str) else chat)
    except (ValueError, RecursionError):
        messages = None
    if messages is None:
        raise CaliNetError(f"The chat is {reprlib.repr(chat)}. Give a JSON list of messages such as {_EXAMPLE}.")
    return messages


def _exchanges(
    place: str, messages: Sequence[tuple[str, object]], refusals: Refusals, skipped: list[str]
) -> Iterator[Row]:
    turns = []
    for where, message in messages:
        with refusals.at(where):
            turns.append((where, *_role_and_text(message)))
    if len(turns) < len(messages):
        return
    turns = [turn for turn in turns if turn[1] not in _OTHERS and turn[2]]
    answered = 0
    for (where, role, question), (_, replier, answer) in zip(turns, [*turns[1:], ("", "", "")], strict=False):
        if role not in _USERS:
            continue
        if replier not in _ASSISTANTS or (answered and _needs_context(question)):
            skipped.append(where)
        else:
            answered += 1
            yield Row(where, ("question", "answer"), (question, answer))
    if not answered:
        refusals.add(place, "The chat has no message from the user with a reply after it. Complete it, or remove it.")


def _role_and_text(message: object) -> tuple[str, str]:
    fields = {column_key(str(key)): value for key, value in message.items()} if isinstance(message, Mapping) else {}
    if (keys := next((keys for keys in _MESSAGE_KEYS if fields.get(keys[0])), None)) is None:
        raise CaliNetError(f"{reprlib.repr(message)} is not a message. Write it as {_EXAMPLE}.")
    role, content = column_key(str(fields[keys[0]])), fields.get(keys[1])
    if role in _OTHERS:
        return role, ""
    if role not in _USERS + _ASSISTANTS:
        raise CaliNetError(f"The role {fields[keys[0]]!r} is not known. Write user, assistant or system.")
    if not isinstance(content, str) and (parts := as_list(content)) is not None:
        texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
        if not all(isinstance(text, str) for text in texts):
            raise CaliNetError("The message has a part that is not text, such as an image. Remove the chat.")
        content = " ".join(map(str, texts))
    return role, cell_text(_THINKING.sub("", content) if isinstance(content, str) else content, "message")


def _needs_context(question: str) -> bool:
    return bool(_CARRIES_ON.match(question) or (_REFERS_BACK.search(question) and not find_name(question)))
