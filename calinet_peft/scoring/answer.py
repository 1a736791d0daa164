"""What a model said, and whether that is the expected answer."""

import re
from dataclasses import dataclass

_CLAUSE_END = re.compile(r"""[^\S\n]*(?:['’](?!\w)|[.,;:!?\n"”»)。，])""")
# "4.2" is not stated by "4.2.1". Scripts without spaces have no ends of words.
_STARTS_WORD, _ENDS_WORD = r"(?<![0-9A-Za-zÀ-ɏ])(?<!\d[.,])", r"(?![0-9A-Za-zÀ-ɏ]|[.,]\d)"
# For display only: a full stop after an initial or a short title, as in "St. Louis", does not end the answer.
_SENTENCE_END = re.compile(r"""(?<!\b[A-Z])(?<!\b[A-Z][a-z])\.(?!\w)|[;!?\n。]""")


@dataclass(frozen=True)
class Answer:
    """A decoded answer.

    Attributes:
        decoded: All that the model wrote in the blank.
        runs_on: The model carries on with the sentence, so `decoded` may hold more than the answer.
        next_word: The word that follows the blank in the prompt, where a model that runs on would repeat it.
        is_reply: `decoded` is a chat model's whole reply, and the answer may stand anywhere in it.
        cut_off: The reply had not ended when its tokens ran out.
    """

    decoded: str
    runs_on: bool = False
    next_word: str = ""
    is_reply: bool = False
    cut_off: bool = False

    @property
    def text(self) -> str:
        """The answer alone, or the whole reply, for people to read."""
        text = self.decoded.strip()
        if self.runs_on:
            text = _SENTENCE_END.split(text, maxsplit=1)[0]
            if self.next_word:
                text = re.split(rf"(?<=\S)\s*(?<!\w){re.escape(self.next_word)}(?!\w)", text, maxsplit=1)[0]
        return text.strip()

    def equals(self, expected: str) -> bool:
        """Whether the model said exactly this and stopped, or its reply states it.

        Spaces and a final full stop do not count.
        """
        wanted = "".join(expected.split()).removesuffix(".")
        spaced_anyhow = r"[^\S\n]*".join(map(re.escape, wanted))  # tokenizers lose and invent spaces: "AT & T"
        if self.is_reply:
            return bool(wanted and re.search(rf"{_STARTS_WORD}{spaced_anyhow}{_ENDS_WORD}", self.decoded))
        said = re.match(spaced_anyhow, self.decoded.lstrip())
        if not wanted or said is None:
            return False
        rest = said.string[said.end() :]
        if not self.runs_on:
            return rest.strip() in ("", ".")
        if wanted[-1].isdigit() and re.match(r"[.,]\d", rest):
            return False
        return _CLAUSE_END.match(rest) is not None or bool(self.next_word and rest.lstrip().startswith(self.next_word))
