"""The thinking that some chat models write before their reply."""

OPENS, CLOSES = "<think>", "</think>"
THINKING_TOKENS = 1024  # allowed for besides the reply's own


def after_thinking(text: str, opened: bool = False) -> str:
    """The reply alone, which is empty while the model is still thinking. A template may have `opened` the thinking."""
    start = text.lstrip()
    if opened or start.startswith(OPENS):
        return start.partition(CLOSES)[2].lstrip()
    return "" if OPENS.startswith(start) else text
