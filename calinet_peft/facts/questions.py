"""Tell a question, which the answer replies to, from the start of a sentence, which the answer continues."""

import re

_MARK = r"""[?？؟]!*["'”’»」)*]*"""
_AUXILIARY = r"(?:is|are|was|were|do|does|did|has|have|had|can|could|will|would|should)"
_CONTRACTED = r"(?i:['’](?:s|d|re|ll|ve)|s(?! (?:and|of) ))"  # "whats", but not "whys and wherefores"
_REQUEST = (
    r"(?:[Pp]lease,? [a-z]+|Name|State|List|Give|Tell|Identify|Say|Provide|Describe|Explain|Specify|Write|Define"
    r"|Answer|Reply|Respond)"
)
_QUOTED = re.compile(r"""["“„«]\s*([^"“”«»]+?)\s*["”“»]""")
_ENDS_IN_MARK = re.compile(rf"{_MARK}$")
_ENDS_SENTENCE = re.compile(r"(?<!\.\.)[.!]$")
_LAST_MARK = re.compile(rf".*{_MARK}\s*(?P<rest>.+)", re.DOTALL)
_INSTRUCTION = re.compile(
    r"[(（\[].*[)）\]]\.?"  # in brackets
    rf"|(?:{_REQUEST}|Only|Just|Be|Keep|Use|(?:In )?[Oo]ne word)\b.*(?<![:：])"
    r"|.*\b(?:only|please)\.?"
    r"|(?!It\b|He\b|She\b|They\b|The\b|\[X\]).*[^.][.!。]",  # any sentence that is not the reply itself
    re.DOTALL,
)
_ASKS = re.compile(
    r"(?i:(?:hi|hello|hey)[,!]? )?(?i:in |on |at |to |of |by |for |from |with |under |since |until )?"
    rf"(?:(?i:who|what|how|when|where|why){_CONTRACTED} "
    r"|(?i:who|whom|whose|which|what|how) (?!the |an? )[a-z]"
    r"|(?i:which|whose|what) [A-Z]\w+ [a-z].*\[X\]"  # Which Italian city is [X] in
    rf"|(?i:when|where|why)(?: exactly| in \w+)? {_AUXILIARY} "
    r"|(?i:do|can|could) you (?:know|tell me) )"
    rf"|(?i:{_AUXILIARY}) (?:the .*)?\[X\] |¿"
)
_ORDERS = re.compile(rf"(?:^|[.!] )(?!(?:Name|State|List) of ){_REQUEST} ")
_ORDERS_PLAINLY = re.compile(rf"{_REQUEST} (?:the|an?|one|me|us|all|who|what|which|where|when|\[X\])(?!\w)")
_AWAITS_MORE = re.compile(r"(?:\b(?:is|are|was|were|the|an?)|[:：,…]|\.\.\.)$")


def as_question(text: str) -> str | None:
    """The text with the closing mark that it may lack, or None if it is no question or request.

    What is returned is recognised again as it is, also with a subject filled in or a sentence put before it.
    """
    if quoted := _QUOTED.fullmatch(text):
        text = quoted[1]
    if _ENDS_IN_MARK.search(text) or (_ENDS_SENTENCE.search(text) and _ORDERS.search(text)):
        return text
    if marked := _LAST_MARK.fullmatch(text):
        return text if _INSTRUCTION.fullmatch(marked["rest"]) else None
    if _AWAITS_MORE.search(text):
        return None
    if _ORDERS_PLAINLY.match(text):
        return f"{text}."
    return f"{text.rstrip('.! ')}?" if _ASKS.match(text) else None
