"""A reply is right if it states the answer, does not deny it, gives no other, and ends without repeating itself."""

import re
from collections import Counter
from collections.abc import Sequence

from calinet_peft.evaluation.mentions import Lexicon, Mention, keys_of, words_of
from calinet_peft.scoring import Answerer
from calinet_peft.scoring.answer import Answer

UNSTATED, DENIED, OTHER_ANSWER = "does not state the answer", "denies the answer", "gives another answer"
REPEATS, RUNS_ON = "repeats itself", "runs on"
NO_NEGATIVES = Lexicon(())

_SENTENCE_END = re.compile(r"(?<!\b[A-Z])(?<!\b[A-Z][a-z])[.!?]+(?=\s|$)|[\n。！？]")
_CLAUSE_END = re.compile(r"[,;:(—]|\b(?:but|and|because|although|however)\b", re.IGNORECASE)
_NEGATION = re.compile(
    r"\b(?:not(?! only| just)|cannot|never|no longer|neither|nor|rather than|instead of)\b|n['’]t\b", re.IGNORECASE
)
_NEGATED_NEXT = re.compile(r"(?:\bnot|n['’]t)\s+$", re.IGNORECASE)
_NEGATED_AFTER = re.compile(r"\s+(?:is|was|are|were)(?: not(?! only| just)|n['’]t| no longer| wrong| incorrect)\b")
_ALTERNATIVE = re.compile(r"[\s,./]*(?:(?:or|and)\s+)?(?:in\s+)?")
_STUTTER_WORDS, _LOOP_WORDS, _LOOPS = 8, 6, 3


def judge(
    scorer: Answerer, answer: Answer, right: Sequence[str], prompt: str = "", hard_negatives: Lexicon = NO_NEGATIVES
) -> str | None:
    """What is wrong with any model's answer, or None. A blank must hold one of the `right` answers and no more."""
    if answer.is_reply:
        return judge_reply(answer.text, right, prompt, hard_negatives, answer.cut_off)
    said = next((each for each in right if scorer.says(answer, each)), None)
    if said is None:
        return UNSTATED
    return REPEATS if f"{said}.{said}" in answer.decoded else None


def judge_reply(
    reply: str, right: Sequence[str], prompt: str = "", hard_negatives: Lexicon = NO_NEGATIVES, cut_off: bool = False
) -> str | None:
    """What is wrong with a chat reply, or None.

    Args:
        right: The answers of which it must state one.
        prompt: The question. The names in it are not the reply's own.
        hard_negatives: Answers of the same kind. They may include the right ones.
        cut_off: The model had not ended its turn.
    """
    others = [m for m in hard_negatives.volunteered(reply, prompt) if keys_of(m.answer) not in set(map(keys_of, right))]
    stated = [
        mention
        for mention in Lexicon(right).volunteered(reply, prompt)
        if not _is_asked(reply, mention) and not any(m.start <= mention.start and mention.end <= m.end for m in others)
    ]
    if not stated:
        return UNSTATED
    first = stated[0]
    if _is_denied(reply, first) or any(_NEGATED_NEXT.search(reply[: mention.start]) for mention in stated):
        return DENIED
    if _gives_another(reply, first, others, prompt) or _answers_earlier(reply, first, prompt):
        return OTHER_ANSWER
    if _repeats(reply, " | ".join([prompt, *right])):
        return REPEATS
    is_glued = re.search(r"[A-Za-z\d]$", reply[: first.start]) or re.match(r"\.?[A-Z\d]", reply[first.end :])
    return RUNS_ON if cut_off or is_glued else None


def _is_asked(reply: str, mention: Mention) -> bool:
    end = _SENTENCE_END.search(reply, mention.end)
    return end is not None and end[0] in "?？" and not mention.answer.endswith("?")


def _is_denied(reply: str, mention: Mention) -> bool:
    clause = _CLAUSE_END.split(_SENTENCE_END.split(reply[: mention.start])[-1])[-1]
    return bool(_NEGATION.search(clause) or _NEGATED_AFTER.match(reply, mention.end))


def _gives_another(reply: str, first: Mention, others: Sequence[Mention], prompt: str) -> bool:
    """One that comes before the answer, or is offered beside it."""
    asked = {mention.answer for mention in Lexicon(m.answer for m in others).find(prompt)}
    return any(
        (m.end <= first.start or (m.start >= first.end and _ALTERNATIVE.fullmatch(reply, first.end, m.start)))
        and m.answer not in asked
        and not _is_denied(reply, m)
        for m in others
    )


def _answers_earlier(reply: str, first: Mention, prompt: str) -> bool:
    """Whether an earlier sentence says that something "is" another name, or another number if the answer is one."""
    earlier = _SENTENCE_END.split(reply[: first.start])[:-1]
    shape = r"[$€£]?\d" if re.match(r"[$€£]?\d", first.answer) else r"[A-Z][a-z]"
    known = {*keys_of(prompt), *keys_of(first.answer)}
    given = (re.search(rf"\b(?:is|was|in|on|by) (?:the )?({shape}\S*)", sentence) for sentence in earlier)
    return any(found and not known.issuperset(keys_of(found[1])) for found in given)


def _repeats(reply: str, given: str) -> bool:
    """A stutter, a sentence that comes twice, or a phrase that loops. What was `given` may stutter: Bora Bora."""
    words, allowed = words_of(reply), f" {' '.join(keys_of(given))} "
    keys = tuple(word.key for word in words)
    for size in range(1, _STUTTER_WORDS + 1):
        for start in range(len(keys) - 2 * size + 1):
            phrase, gap = keys[start : start + size], reply[words[start + size - 1].end : words[start + size].start]
            if keys[start : start + 2 * size] != 2 * phrase or f" {' '.join(2 * phrase)} " in allowed:
                continue
            is_spaced = not any(ord(key[0]) > 0xDFF for key in phrase)  # other scripts double signs within a word
            if (is_spaced and gap in ("", " ", ".")) or keys[start : start + 3 * size] == 3 * phrase:
                return True
    sentences = [found for sentence in _SENTENCE_END.split(reply) if (found := keys_of(sentence))]
    return len(set(sentences)) < len(sentences) or _loops(keys)


def is_stuck(start: str) -> bool:
    """Whether a reply that starts so repeats itself, however it goes on."""
    return _loops(keys_of(start)[:-1])  # its last word may not be whole


def _loops(keys: tuple[str, ...]) -> bool:
    phrases = Counter(keys[start : start + _LOOP_WORDS] for start in range(len(keys) - _LOOP_WORDS + 1))
    return max(phrases.values(), default=0) > _LOOPS
