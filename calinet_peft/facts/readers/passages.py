"""From text or Markdown to its sentences, each with its line and what leads up to it."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from calinet_peft.errors import CaliNetError, at
from calinet_peft.facts.readers.columns import count_known
from calinet_peft.facts.readers.faqs import faq_columns
from calinet_peft.facts.readers.hub_datasets import is_address
from calinet_peft.facts.readers.rows import check_text, folded_text
from calinet_peft.facts.readers.text import as_text, read_file

if TYPE_CHECKING:
    from markdown_it.token import Token

_SUFFIX = re.compile(r"\.(?:md|markdown|txt|text)(?:\.gz)?$", re.IGNORECASE)
_FRONT_MATTER = re.compile(r"\A---\n(?:[\w-]+:.*\n)(?:.*\n)*?---\n")
_STOP = re.compile(r"""[.!?]+["'”’»)]*\s+|[。！？।]+[」』”]*\s*""")
_ABBREVIATION = re.compile(r"(?:\b[A-Z]|\b(?:Dr|Mrs?|Ms|Prof|St|Mt|No|Nr|vs|approx|ext|Tel|e\.g|i\.e))\.\s+$")
_EARLIER_SENTENCES = 2


class Sentence(NamedTuple):
    """A sentence, an item of a list or a row of a table.

    Attributes:
        place: Such as "notes.md, line 3".
        context: The headings above it and the last sentences before it, which may name its subject.
    """

    text: str
    place: str
    context: tuple[str, ...]


def is_prose(location: str) -> bool:
    """Whether a file is named like text, and does not begin with the header of a table of facts."""
    if not _SUFFIX.search(location) or os.path.isdir(os.path.expanduser(location)) or is_address(location):
        return False
    first = read_file(location).data.decode(errors="ignore").strip().partition("\n")[0]
    names = tuple(re.split(r"[,;\t|]", first))
    return count_known(names) < 2 and not faq_columns(names)


def read_sentences(path: str | os.PathLike[str]) -> list[Sentence]:
    """The sentences of a file in order, without its markup, code blocks and front matter. "-" is standard input."""
    from markdown_it import MarkdownIt

    file = as_text(read_file(path))
    with at(file.name):
        check_text(file.text, "text")
    text = _FRONT_MATTER.sub(lambda found: "\n" * found[0].count("\n"), file.text)
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).disable("code").parse(text)
    found, headings, earlier = [], dict[str, str](), list[str]()
    for tag, line, block in _blocks(tokens):
        if re.fullmatch(r"h\d", tag):
            headings = {level: title for level, title in headings.items() if level < tag} | {tag: folded_text(block)}
            earlier = []
            continue
        for start, sentence in [(0, block)] if tag == "tr" else _split(block):
            if any(map(str.isalnum, sentence := folded_text(sentence))):
                context = (*filter(None, headings.values()), *earlier[-_EARLIER_SENTENCES:])
                found.append(Sentence(sentence, file.place(line + block.count("\n", 0, start)), context))
                earlier += [sentence] * (tag != "tr")
    if not found:
        raise CaliNetError(f"{file.name} has no sentences, apart from any headings and code. Give a page of text.")
    return found


def _blocks(tokens: Sequence["Token"]) -> Iterator[tuple[str, int, str]]:
    """Each block's tag, first line and text. A table's row has the names of its columns put into it."""
    header: list[str] = []
    cells: list[str] = []
    line = 1
    for opening, token in zip([*tokens[:1], *tokens], tokens, strict=False):
        line = token.map[0] + 1 if token.map else line
        if token.type == "thead_open":
            header = []
        elif token.type == "html_block":
            yield (
                "p",
                line,
                re.sub(r"<!--.*?-->|<[^<>]*>", lambda m: "\n" * m[0].count("\n"), token.content, flags=re.S),
            )
        elif token.type == "inline" and opening.tag in ("th", "td"):
            (header if opening.tag == "th" else cells).append(_plain(token))
        elif token.type == "inline":
            yield opening.tag, line, _plain(token)
        elif token.type == "tr_close" and cells:
            yield "tr", line, "; ".join(f"{name}: {cell}" for name, cell in zip(header, cells, strict=False) if cell)
            cells = []


def _plain(inline: "Token") -> str:
    """Struck-out text is no longer true, and is left out."""
    parts, struck = [], False
    for token in inline.children or ():
        struck = token.type == "s_open" or (struck and token.type != "s_close")
        if token.type in ("softbreak", "hardbreak"):
            parts.append("\n")
        elif token.type in ("text", "code_inline", "html_inline") and not struck:
            parts.append("" if token.content.startswith("<!--") else token.content)
    return "".join(parts)


def _split(block: str) -> Iterator[tuple[int, str]]:
    start = 0
    for stop in _STOP.finditer(block):
        runs_on = block[stop.end() : stop.end() + 1].islower()
        if not runs_on and not _ABBREVIATION.search(block, max(start, stop.start() - 8), stop.end()):
            yield start, block[start : stop.end()]
            start = stop.end()
    yield start, block[start:]
