"""Find what a question is about: a name if it has one, and otherwise its telling noun phrase.

The rules go by spelling and by model-written lists of English function words, so that reading needs no model.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from calinet_peft.facts.template import BLANK


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ASKING = _words("who whom whose what which when where why how")
_CONTRACTED = frozenset(word + ending for word in _ASKING for ending in ("s", "'d", "'re", "'ll", "'ve"))
_MODALS = _words("do does did can could will would should may might must shall don't doesn't didn't can't won't cannot")
_COPULAS = _words("is are was were am be been being has have had isn't aren't wasn't hasn't haven't")
_PRONOUNS = _words("i you we he she it they someone anyone")
_DETERMINERS = _words("the a an my your our his her its their this that these those any some each every another")
_REQUESTS = _words("please name state list give tell identify say provide describe explain specify write define answer")
_FUNCTION_WORDS = (_ASKING | _CONTRACTED | _MODALS | _COPULAS | _PRONOUNS | _DETERMINERS) | _words(
    "about above across after against among around as at before behind between by down during for from in inside into "
    "near of off on onto out over per since through to under until up upon via with within without and but or nor if "
    "so than then there here me us him them myself not no yes also ever still just now today currently usually "
    "many much long often far old more most very please hi hello hey thanks get got i'm i've i'd you're we're"
)
_VAGUE = _words("way ways kind type sort name thing things possible need want know mean means happen happens best")
_PARTICLES = _words("of the and & in at on for upon de del della di da du des la le van von der den al el bin ibn y")
_CALENDAR = _words(
    "monday tuesday wednesday thursday friday saturday sunday january february march april may june july august "
    "september october november december"
)
_QUOTED = re.compile(r"""["“„«《「『]\s*([^"“”«»《》「」『』]+?)\s*["”“»》」』]|(?<!\S)['‘](\S.*?)['’](?![^\s?.,!])""")
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese
_GRAMMAR = re.compile("请问|什么|哪里|哪个|怎么|如何|多少|为什么|[的是在有谁吗呢我你]|[\u3040-\u309f]+|何|誰")
_LETTER = r"""[^\s!"#$%&'()*+,./:;<=>?@\[\\\]^`{|}~¡¿«»؟،।\u2010-\u206f\u3000-\u303f\uff01-\uff20""" + _UNSPACED + "]"
_WORD = re.compile(
    rf"(?:[A-Z]\.)+(?!\w)|(?:Dr|Mrs?|Ms|Prof|St|Mt|Jr|Sr|Inc|Ltd|Co|No)\.|(?<= )&(?= )"
    rf"|{_LETTER}+(?:(?:[.&/@–]|['’](?!s\b)){_LETTER}+)*[+#]*"
)
_MOST_WORDS = 3  # of a noun phrase


class _Word(NamedTuple):
    """`joined` if only a space parts it from the word before, and `opens` if it begins a sentence."""

    text: str
    start: int
    end: int
    joined: bool
    opens: bool

    @property
    def key(self) -> str:
        return self.text.lower().replace("’", "'")


def find_subject(question: str) -> str:
    """A span of the question. One that has only function words, such as "Who are you?", is its own subject."""
    text = question.replace(BLANK, "\0")
    found = find_name(text) or _unspaced_topic(text) or _noun_phrase(text)
    return found or max(text.split("\0"), key=len).strip(" ?？؟!.。")


def find_name(question: str) -> str:
    """What is in quotes, or else the longest run of capitalised words. Empty if there is neither."""
    if quoted := _QUOTED.search(question):
        return quoted[1] or quoted[2]
    words = list(_words_in(question))
    if _is_headline(words):
        return ""

    def rank(run: range) -> tuple[bool, int, int]:
        describes_answer = run.start > 0 and words[run.start - 1].key in ("which", "what")  # "Which Italian city"
        return not describes_answer, len(run), run.start

    runs = [
        run for run in _names(words) if words[run.start].key.removesuffix("s") not in _CALENDAR or _goes_on(words, run)
    ]
    return _span(question, words, max(runs, key=rank)) if runs else ""


def _words_in(text: str) -> Iterator[_Word]:
    end = 0
    for found in _WORD.finditer(re.sub(r"(?<=\w)['’]s\b", "''", text)):
        if found[0] == "&" or any(unicodedata.category(letter)[0] in "LN" for letter in found[0]):
            gap = text[end : found.start()]
            opens = (not end and not re.search(r"\w", gap)) or bool(re.search(r"[.?!]\s", gap))
            yield _Word(found[0], found.start(), found.end(), bool(end) and gap == " ", opens)
            end = found.end()


def _is_headline(words: Sequence[_Word]) -> bool:
    """In "How Do I Reset My Password?", capitals mark no names."""
    inner = [word for word in words if not word.opens and word.key != "i"]
    small = [word for word in inner if word.key in _MODALS | _COPULAS | _PRONOUNS | {"my", "your"}]
    others = [word for word in inner if word.key not in _FUNCTION_WORDS]
    return bool(small) and not any(word.text.islower() for word in small + others)


def _names(words: Sequence[_Word]) -> Iterator[range]:
    start = 0
    while start < len(words):
        stop = start + 1
        if _begins_name(words, start):
            for place in range(stop, len(words)):
                word = words[place]
                if not word.joined:
                    break
                if _is_capitalised(word) or (word.text[0].isdigit() and place == stop):
                    stop = place + 1
                elif word.key not in _PARTICLES:
                    break
            yield range(start, stop)
        start = stop


def _begins_name(words: Sequence[_Word], place: int) -> bool:
    word, after = words[place], words[place + 1 : place + 2]
    if not _is_capitalised(word):
        return word.text[0].isdigit() and any(next_.joined and _is_capitalised(next_) for next_ in after)
    if not word.opens or any(letter.isupper() or letter.isdigit() for letter in word.text[1:]):
        return not (word.opens and word.key in _FUNCTION_WORDS)
    if word.key in _FUNCTION_WORDS | _REQUESTS:
        return False
    # Any sentence begins with a capital, so only what follows shows a name: "Ann Lee", "Acme's" or "Linux was".
    return any(_is_capitalised(next_) or next_.key in _COPULAS or next_.start - word.end == 3 for next_ in after)


def _is_capitalised(word: _Word) -> bool:
    return word.text != word.text.lower() and not re.fullmatch(r"i(?:'\w+)?", word.key)


def _goes_on(words: Sequence[_Word], run: range) -> bool:
    """Whether a day or a month begins a name, as in "April Moss", and not a date."""
    return any(_is_capitalised(words[place]) for place in run[1:])


def _unspaced_topic(text: str) -> str:
    """Chinese and Japanese put the topic first, and end it with a particle."""
    pieces = (piece for run in re.findall(f"[{_UNSPACED}]+", text) for piece in _GRAMMAR.split(run))
    return next((piece for piece in pieces if len(piece) > 1), "")


def _noun_phrase(text: str) -> str:
    words = list(_words_in(text))
    ranked = [_ranked(words, run) for run in _content_runs(words)]
    return _span(text, words, max(ranked, key=lambda each: each[0])[1][-_MOST_WORDS:]) if ranked else ""


def _content_runs(words: Sequence[_Word]) -> Iterator[range]:
    start = 0
    for place, word in enumerate(words):
        is_content = word.key not in _FUNCTION_WORDS and not (word.opens and word.key in _REQUESTS)
        if not is_content or not word.joined:
            if start < place:
                yield range(start, place)
            start = place + (not is_content)
    if start < len(words):
        yield range(start, len(words))


def _ranked(words: Sequence[_Word], run: range) -> tuple[tuple[int, int, int], range]:
    """A run without its verb, after a rank: nouns beat the kind of answer that is asked for, and that beats verbs."""
    before = [word.key for word in words[: run.start]]
    last = before[-1] if before else ""
    governor = next((key for key in reversed(before) if key not in _DETERMINERS), "")
    is_predicate = last in _COPULAS and len(before) > 2 and before[-2] not in _FUNCTION_WORDS  # "my parcel is lost"
    verb_first = last in _PRONOUNS | {"who", "to", "be"}
    verb_last = governor in _MODALS or (len(run) > 1 and re.search(r"[^e]ed$", words[run[-1]].key))
    worth = 1 if last in ("what", "which", "many", "much") else 2
    if (verb_first or is_predicate) and len(run) == 1:
        worth = 0
    elif verb_first and last != "to":
        run = run[1:]
    elif verb_last and len(run) > 1:
        run = run[:-1]
    is_vague = all(words[place].key in _VAGUE or words[place].key.removesuffix("s") in _CALENDAR for place in run)
    return (0 if is_vague else worth, min(len(run), 2), run.start), run


def _span(text: str, words: Sequence[_Word], run: range) -> str:
    return text[words[run[0]].start : words[run[-1]].end]
