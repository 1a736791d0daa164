"""Find answers in a text, by whole words and whole numbers."""

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # each sign is a word
_LETTER = rf"(?:[^\W\d_{_UNSPACED}]|[\u0900-\u0963\u0970-\u0dff])"  # with the vowel signs of Indian scripts
_WORD = re.compile(
    r"(?P<number>(?:(?<![\w.-])-)?\d+(?:[.,:/-]\d+)*)(?:(?:st|nd|rd|th)\b)?"  # 4.2.1.1 does not hold 4.2.1
    rf"|{_LETTER}+(?:\+\+|#)?|[{_UNSPACED}$€£¥₹%]"
)
_THOUSANDS = re.compile(r"-?\d{1,3}(?:,\d{3})+(?:\.\d+)?")
_ACCENTS = re.compile(r"[\u0300-\u036f]")
SHORT = 3  # letters. "US" is not "us", nor "May" "may"
TELLING = 4  # characters. A shorter number opens many others by chance


class Word(NamedTuple):
    """A word as it is written, the `key` by which it is compared, and its place in the text."""

    text: str
    key: str
    start: int
    end: int


class Mention(NamedTuple):
    """An answer, and its place in a text."""

    answer: str
    start: int
    end: int


def words_of(text: str) -> list[Word]:
    """Their keys have no case, accents or thousands separators."""

    def key(word: str) -> str:
        word = word if word.isascii() else _ACCENTS.sub("", unicodedata.normalize("NFKD", word))
        return word.replace(",", "") if _THOUSANDS.fullmatch(word) else word.casefold()

    return [Word(found[0], key(found["number"] or found[0]), *found.span()) for found in _WORD.finditer(text)]


def keys_of(text: str) -> tuple[str, ...]:
    return tuple(word.key for word in words_of(text))


class Lexicon:
    """Some answers, indexed so that the time of a search does not grow with their number."""

    def __init__(self, answers: Iterable[str]) -> None:
        self._answers: dict[tuple[str, ...], str] = {}
        for answer in answers:
            self._answers.setdefault(keys_of(answer) or (answer.strip(),), answer)
        self._wordless = [answer.strip() for answer in self._answers.values() if answer.strip() and not keys_of(answer)]
        self._lengths = sorted(set(map(len, self._answers)), reverse=True)

    def find(self, text: str) -> list[Mention]:
        """From left to right. Of two answers that overlap, the earlier or else the longer counts."""
        words, place = words_of(text), 0
        found = [Mention(each, start, start + len(each)) for each in self._wordless if (start := text.find(each)) >= 0]
        while place < len(words):
            span = words[place : place + 1]
            for candidate in (words[place : place + length] for length in self._lengths):
                answer = self._answers.get(tuple(word.key for word in candidate))
                if answer is not None and (text.islower() or _same_case(answer, candidate[0].text)):
                    span = candidate
                    found.append(Mention(answer, span[0].start, span[-1].end))
                    break
            place += len(span)
        return sorted(found, key=lambda mention: mention.start)

    def run_on(self, text: str) -> list[str]:
        """The numbers that `find` misses because a model got stuck on them, as in 4.2.1.1.1, 2019-2019 or 20142014."""
        whole = self.find(text)
        others = (word.key for word in words_of(text) if not any(m.start <= word.start < m.end for m in whole))
        starts = (
            key[:end]
            for key in others
            for end in range(TELLING, len(key))
            if key[end - 1].isdigit() and (key[end] in "./-" or key[end:].startswith(key[:end]))
        )
        return [self._answers[start,] for start in starts if (start,) in self._answers]

    def held_by(self, text: str) -> list[str]:
        """Each answer that the text holds, whole or run on. This is the test for one that must not be said."""
        return list(dict.fromkeys([*(mention.answer for mention in self.find(text)), *self.run_on(text)]))

    def volunteered(self, text: str, prompt: str) -> list[Mention]:
        """Less those that only repeat part of a name in the prompt, as "Paris" does of "Paris Hilton"."""
        return [mention for mention in self.find(text) if not _echoes(text, mention, prompt)]


def _same_case(answer: str, written: str) -> bool:
    if len(answer) > SHORT or not answer.isalpha():
        return True
    return written.isupper() if answer.isupper() else written[0].isupper() or not answer[0].isupper()


def _echoes(text: str, mention: Mention, prompt: str) -> bool:
    before = re.search(r"\w+ $", text[: mention.start])
    after = re.match(r" \w+", text[mention.end :])
    own = text[mention.start : mention.end]
    if after and after[0][1].isupper() and (own + after[0]).casefold() in prompt.casefold():
        return True
    return bool(before and before[0][0].isupper() and before[0] + own in prompt[1:])  # any first word has a capital
