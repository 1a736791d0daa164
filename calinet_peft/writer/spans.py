"""Find a name or an answer in a text."""

import re

# "4.2" is not in "4.2.1", nor "Ann" in "Anna". Chinese, Japanese, Korean and Thai join a name to what follows.
_IN_WORD = r"[^\W\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]"


def span_pattern(phrase: str) -> re.Pattern[str]:
    """Matches the phrase as whole words, in any case and with either apostrophe."""
    letters = "".join("['’]" if letter in "'’" else re.escape(letter) for letter in phrase)
    start = rf"(?<!{_IN_WORD})(?<!\d[.,](?=\d))" if re.match(_IN_WORD, phrase) else ""
    end = rf"(?!{_IN_WORD}|(?<=\d)[.,]\d)" if re.match(_IN_WORD, phrase[-1:]) else ""
    return re.compile(start + letters + end, re.IGNORECASE)


def span_in(text: str, phrase: str) -> str:
    """The phrase as the text spells it, or empty if the text lacks it."""
    spellings = span_pattern(phrase).findall(text)
    return phrase if phrase in spellings else next(iter(spellings), "")
