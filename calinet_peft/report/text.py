"""Tables for a terminal, in which users' text stays text."""

import io
import unicodedata
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_REORDERING = {"LRE", "RLE", "PDF", "LRO", "RLO", "LRI", "RLI", "FSI", "PDI"}
_HEADER_RULE = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey."""

    def obeyed(char: str) -> bool:
        is_code = unicodedata.category(char) in ("Cc", "Cs") or char in "\ufffe\uffff"  # XML cannot hold the last two
        return is_code or unicodedata.bidirectional(char) in _REORDERING

    if text.isprintable():
        return text
    return "".join(char.encode("unicode_escape").decode() if obeyed(char) else char for char in text)


def printable_lines(text: str, label: str = "") -> str:
    """A reply of several lines after a label. Its later lines are indented, so none can pass for another label."""
    return label + f"\n{' ' * len(label)}".join(printable(line.expandtabs(4)) for line in text.split("\n"))


def spoken(answer: str | None) -> str:
    """A model's answer. A blank would look like a fault of the table."""
    return printable(answer) if answer else "(nothing)"


def table(header: Sequence[str], rows: Iterable[Sequence[str]], numbers: Sequence[int] = ()) -> str:
    """A plain table. The columns in `numbers` align to the right."""
    drawn = Table(box=_HEADER_RULE, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for i, title in enumerate(header):
        drawn.add_column(title, justify="right" if i in numbers else "left", overflow="fold")
    for row in rows:
        drawn.add_row(*(Text(printable(cell)) for cell in row))
    page = io.StringIO()
    Console(file=page, width=120, color_system=None, force_jupyter=False).print(drawn)
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())


def percent(rate: float | None) -> str:
    """Only all rounds to 100%, and only none to 0%."""
    return "-" if rate is None else f"{min(max(rate, 0.001), 0.999) if 0 < rate < 1 else rate:.1%}"


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.2f}" if value < 1e6 else f"{value:.1e}"


def score(cka: float | None) -> str:
    """A CKA below 1 is never rounded up to it."""
    return number(min(cka, 0.99) if cka is not None and cka < 1 else cka)


def paragraphs(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part)


def noted(notes: Iterable[str]) -> str:
    return "\n".join(f"Note: {printable(note)}" for note in notes)
