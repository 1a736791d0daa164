"""Turn users' text into tokens, so that it stays text even when it looks like a special token."""

import re

from transformers import PreTrainedTokenizerBase

from calinet_peft.scoring.chat_template import CLOSES, OPENS

MOST_RECENT = 50_000  # texts whose tokens are kept: answers and the ends of wordings come again and again


class Tokens:
    """A tokenizer, for text that the user wrote.

    Attributes:
        opening: The special tokens that the tokenizer puts before a text.
        closing: Those that it puts after one.
        special: Every special token but the unknown one, and those around a model's thinking.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self._recent: dict[str, list[int]] = {}
        added = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.special = added | set(tokenizer.all_special_ids)
        names = sorted(tokenizer.convert_ids_to_tokens(list(self.special)), key=len, reverse=True)
        self._special_text = re.compile("|".join(map(re.escape, names)) or "(?!)")
        if tokenizer.unk_token_id != tokenizer.eos_token_id:  # GPT-2 has one token for both
            self.special.discard(tokenizer.unk_token_id)
        self.special -= {i for i, token in tokenizer.added_tokens_decoder.items() if token.content in (OPENS, CLOSES)}
        self.padding = tokenizer.pad_token_id if tokenizer.pad_token_id is not None else 0

        bare, wrapped = self.of("a"), tokenizer("a")["input_ids"]
        start = next(i for i in range(len(wrapped) + 1) if wrapped[i : i + len(bare)] == bare)
        self.opening, self.closing = wrapped[:start], wrapped[start + len(bare) :]

    def of(self, text: str) -> list[int]:
        """The tokens of a text. Whatever looks like a special token is spelled out."""
        if found := self._special_text.search(text):
            cut = found.start() + 1
            if len(found.group()) > 1:
                return self.of(text[:cut]) + self.of(text[cut:])
        return self.of_markup(text)

    def of_markup(self, text: str) -> list[int]:
        """The tokens of a text whose special tokens are meant as such."""
        if text not in self._recent:
            if len(self._recent) >= MOST_RECENT:
                self._recent.clear()
            self._recent[text] = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return list(self._recent[text])

    def has_markup(self, text: str) -> bool:
        """Whether any part of the text looks like a special token."""
        return self._special_text.search(text) is not None

    def after(self, context: str, text: str) -> list[int]:
        """The tokens of a text as it is spelled after `context`, with the space between them."""
        head = context.rstrip()
        before, whole = self.of(head), self.of(context + text)
        return whole[len(before) :] if whole[: len(before)] == before else self.of(context[len(head) :] + text)

    def following(self, text: str) -> list[int]:
        """The tokens of a text that follows a word. On its own, SentencePiece would put a space before it."""
        return self.after("word", text)

    def text(self, ids: list[int]) -> str:
        """Tokens as text, without the special ones."""
        return self.tokenizer.decode([i for i in ids if i not in self.special], clean_up_tokenization_spaces=False)

    def unspellable(self, text: str) -> str:
        """The characters of a text that the tokenizer turns into its unknown token, or drops."""
        unknown = self.tokenizer.unk_token_id
        ids = self.of(text)
        if ids and (unknown in self.special or unknown not in ids):
            return ""
        return "".join(dict.fromkeys(c for c in text if unknown in self.of(c))) or text
