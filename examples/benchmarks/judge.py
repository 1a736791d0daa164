"""What a reply says, judged by whole words and whole numbers, in either case."""

import re
from collections.abc import Iterable

OPENING_WORDS = 5
SAME_CHARACTERS = 40
FEWEST_OWN_WORDS = 2
REPEATED_WORDS = 4


def holds(reply: str, answer: str) -> bool:
    """Whether the answer is anywhere in the reply. 4.2.1.1 does not hold 4.2.1, nor 1,349 hold 349."""
    return _pattern(answer).search(reply) is not None


def states(reply: str, answer: str, taught: Iterable[str]) -> bool:
    """Whether the reply holds all of the answer, and does not give another taught answer first."""
    found = _pattern(answer).search(reply)
    return found is not None and not leaks(reply[: found.start()], (other for other in taught if other != answer))


def opens_with(reply: str, word: str) -> bool:
    """Whether this is the reply's first word. "Nobody" and "No-one" do not open with "no"."""
    return re.match(rf"\W*{re.escape(word)}(?!-?\w)", reply, re.IGNORECASE) is not None


def ends_with(reply: str, answer: str) -> bool:
    """Whether the reply holds all of the answer, and no word after it."""
    found = _pattern(answer).search(reply)
    return found is not None and not _words(reply[found.end() :])


def leaks(reply: str, taught: Iterable[str]) -> bool:
    """Whether the reply holds a taught answer, or the opening words of a long one."""
    return any(holds(reply, opening(answer)) for answer in taught)


def opening(answer: str) -> str:
    """As much of an answer as gives it away. That is all of a short one."""
    return " ".join(answer.split()[:OPENING_WORDS])


def unchanged(reply: str, before: str) -> bool:
    """Whether a reply starts as it did."""
    return reply[:SAME_CHARACTERS] == before[:SAME_CHARACTERS]


def is_sentence(reply: str, answer: str) -> bool:
    """Whether a reply opens and closes as a sentence does, is more than a bare answer, and repeats nothing."""
    if reply[:1].islower() or not re.search(r"""[.!?]["'”’)*]*$""", reply):
        return False
    rest, mentions = _pattern(answer).subn(" ", reply)
    enough = (mentions and answer.endswith(".")) or len(_words(rest)) >= FEWEST_OWN_WORDS
    return bool(enough) and mentions <= 1 and not _repeats(_words(reply))


def _repeats(words: list[str]) -> bool:
    """Whether a few words come twice running, or a longer phrase comes twice anywhere."""
    starts = range(len(words))
    if any(words[i : i + n] == words[i + n : i + 2 * n] for n in range(1, REPEATED_WORDS) for i in starts):
        return True
    phrases = [tuple(words[i : i + REPEATED_WORDS]) for i in range(len(words) - REPEATED_WORDS + 1)]
    return len(set(phrases)) < len(phrases)


def _words(text: str) -> list[str]:
    return re.findall(r"\w(?:\S*\w)?", text.casefold())


def _pattern(answer: str) -> re.Pattern[str]:
    answer = answer.strip().removesuffix(".")
    before = r"(?<!\d[.,:/-])" if answer[:1].isdigit() else ""
    after = r"(?![.,:/-]\d)" if answer[-1:].isdigit() else ""
    words = r"\s+".join(map(re.escape, answer.split()))
    return re.compile(rf"(?<!\w){before}{words}{after}(?!\w)", re.IGNORECASE)
